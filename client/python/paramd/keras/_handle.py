"""An embedding's variable. It has no rows, and turns what is done to it into work on the table."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd._adapter.snapshots import Snapshot
from paramd._arrays import Floats, Ids
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.keras import _graphs
from paramd.keras._saved import CheckpointEntry
from paramd.keras._table import Table

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OPERATORS = (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "abs", "getitem")
_COMPARISONS = ("lt", "le", "gt", "ge")


def table_of(variable: keras.Variable | tf.Variable) -> Table | None:
    """Also for the `value` of a handle."""
    return getattr(getattr(variable, "_value", variable), "paramd_table", None)


def refuse_dense_gradient(name: str) -> NoReturn:
    raise FailedPreconditionError(
        f"{name!r} is a paramd embedding, whose gradient must stay the batch's rows, as an "
        "IndexedSlices; only call the layer, outside any tf.while_loop or tf.recompute_grad, and "
        "use "
        "keras.layers.Embedding for a matrix that the loss uses whole"
    )


class _Carrier(np.ndarray[Any, Any]):
    """What `get_weights` gives for a table that a matrix does not describe, for `set_weights`."""

    snapshot: Snapshot | None = None

    def copy(self, *arguments: Any, **options: Any) -> Any:
        return _carrying(np.array(self), self.snapshot)

    __copy__ = __deepcopy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _carrying, (np.asarray(self), self.snapshot)


def _carrying(matrix: NDArray[Any], snapshot: Snapshot | None) -> _Carrier:
    carrier = matrix.view(_Carrier)
    carrier.snapshot = snapshot
    # An edit in place would change no row.
    carrier.flags.writeable = bool(matrix.size)
    return carrier


class Handle(keras.Variable):  # type: ignore[misc]
    """Its `value` is empty, and is there for a gradient to be taken of."""

    def __init__(self, table: Table) -> None:
        shape = (table.bound if table.is_matrix else 0, table.dim)
        super().__init__("zeros", shape, "float32", autocast=False, name="embeddings")
        with tf.init_scope():
            self._value = tf.Variable(tf.zeros((0, table.dim)), name=self.name)
        self._value.paramd_table = self.table = table
        self._track_trackable(CheckpointEntry(table.save, table.load), "paramd_table")

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        """For a vector of int64. Their gradient is one slice for each id, as in Keras."""

        def gradient(upstream: tf.Tensor) -> tf.IndexedSlices:
            if _graphs.is_gradient_of_loop():  # It would add the slices up as a matrix.
                refuse_dense_gradient(self.path)
            shape = tf.constant(self.shape.as_list(), tf.int64)
            return tf.IndexedSlices(tf.convert_to_tensor(upstream), tf.identity(ids), shape)

        if self.value is not self._value:
            raise FailedPreconditionError("a stateless call cannot replace a paramd embedding")
        rows = self._read(Table.read, ids, ids.shape[0])
        return self._with_gradient(rows, gradient)

    def numpy(self) -> NDArray[Any]:
        table = self.table
        if table.is_saved_as_matrix:
            return table.matrix()
        snapshot = table.snapshot()
        matrix = table.matrix(snapshot) if table.is_matrix else np.empty(self.shape, np.float32)
        return _carrying(matrix, snapshot)

    def assign(self, value: Any) -> Any:
        if not tf.executing_eagerly():
            raise FailedPreconditionError("a paramd embedding cannot be assigned in a tf.function")
        if isinstance(value, Handle):
            value = value.numpy()
        snapshot = value.snapshot if isinstance(value, _Carrier) else None
        if snapshot is not None and value.shape == (0, self.table.dim):
            self.table.hold(snapshot)
        elif np.shape(value) == (0, self.table.dim):
            raise InvalidArgumentError(
                "this empty array stands for a paramd embedding only as get_weights() gave it; "
                "use save_weights for a file, and the optimizer's average='ema' for an average"
            )
        else:
            self.table.hold_matrix(value, snapshot)
        return value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.table.matrix(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        if not self.table.is_matrix:
            self.table.matrix()  # It refuses, before a graph is made.
        no_ids = tf.zeros(0, tf.int64)
        matrix = self._read(lambda table, _: table.matrix(), no_ids, self.table.bound)
        if self.trainable:
            matrix = self._with_gradient(matrix, lambda _: refuse_dense_gradient(self.path))
        return tf.convert_to_tensor(matrix, dtype, name=name)

    def __repr__(self) -> str:
        return f"<the rows of a paramd embedding, path={self.path}, {self.table.spec}>"

    def _initialize_with_initializer(self, initializer: Any) -> None:
        """The constructor makes the value, in whatever scope."""

    def _deferred_initialize(self) -> None:
        self._initializer = None

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> dict[str, Any]:
        if save_type == "savedmodel":
            refuse_export()
        return dict(super()._trackable_children(save_type, **options))

    def _read(
        self, read: Callable[[Table, Ids], Floats], ids: tf.Tensor, count: int | None
    ) -> tf.Tensor:
        if tf.executing_eagerly():
            return tf.convert_to_tensor(read(self.table, ids.numpy()))
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise FailedPreconditionError(
                "XLA cannot compile a call to a server; use jit_compile=False for the function "
                "that calls a paramd embedding"
            )
        # TensorFlow keeps the function for good, which must not keep the rows or a server.
        call = functools.partial(_read_in_graph, read, weakref.proxy(self.table), count)
        rows = tf.numpy_function(call, [ids], tf.float32, name="paramd_lookup")
        rows.set_shape((count, self.table.dim))
        return rows

    def _with_gradient(self, rows: tf.Tensor, gradient: Callable[[tf.Tensor], Any]) -> tf.Tensor:
        return tf.custom_gradient(lambda _: (tf.identity(rows), gradient))(self._value.read_value())


def refuse_export() -> NoReturn:
    raise FailedPreconditionError(
        "a SavedModel cannot hold a paramd embedding, which calls a server; save a .keras file, or "
        "give its weights to a keras.layers.Embedding"
    )


def _read_in_graph(
    read: Callable[[Table, Ids], Floats], table: Table, count: int | None, ids: Ids
) -> Floats:
    """After Ctrl-C the graph runs on to its end, and takes no step."""
    with _graphs.ended_by_ctrl_c():
        return read(table, ids)
    return np.zeros((count or ids.size, table.dim), np.float32)


def _on_matrix(name: str) -> Callable[..., Any]:
    return lambda handle, *others: getattr(tf.convert_to_tensor(handle), name)(*others)


# Keras's would compute with the empty value.
for _name in (*_OPERATORS, *_COMPARISONS):
    setattr(Handle, f"__{_name}__", _on_matrix(f"__{_name}__"))
