"""A worker's copy of a job's weights, in the variables of its model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd._adapter.weight_files import ModelNames
from paramd._arrays import Floats
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.keras._caches import Caches
from paramd.keras._handle import table_of
from paramd.keras._names import names_of
from paramd.keras._table import Table

_UNSIGNED = {1: tf.uint8, 2: tf.uint16, 4: tf.uint32, 8: tf.uint64}


def _plain(variable: keras.Variable) -> tf.Variable:
    return variable if isinstance(variable, tf.Variable) else variable.value


def _bits(variable: tf.Variable) -> tf.Tensor:
    """So that a NaN equals itself, and the two zeros differ."""
    value, dtype = variable.read_value(), variable.dtype
    return tf.bitcast(value, _UNSIGNED[dtype.size]) if dtype.is_floating else value


def _new_mark(variable: tf.Variable) -> tf.Variable:
    with tf.init_scope(), tf.device(variable.device):
        return tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)


class Replica:
    """The variables that an optimizer trains, and as buffers the model's non-trainable weights.

    Each has a mark, which is the value that it last had in common with the job. The two share
    their memory until the variable is written. Embeddings' `tables`, frozen ones too, are apart.
    """

    def __init__(self, variables: Sequence[keras.Variable], model: keras.Layer | None) -> None:
        known = set(map(id, variables))
        others = [
            weight
            for weight in ([] if model is None else model.non_trainable_weights)
            if id(weight) not in known and _plain(weight).dtype != tf.string
        ]
        names = names_of([*variables, *others], model)
        self.places = names[: len(variables)]
        """The names of all of the optimizer's variables, in its order."""
        self.given = list(variables)
        self.tables: dict[str, Table] = {}
        self._variables: dict[str, tf.Variable] = {}
        for name, variable in zip(names, [*variables, *others], strict=True):
            if (table := table_of(variable)) is None:
                self._variables[name] = _plain(variable)
            else:
                self.tables[name] = table
        self.names = list(self._variables)
        self.trained = [name for name in self.places if name not in self.tables]
        self.buffers = self.names[len(self.trained) :]
        known.update(map(id, others))
        rest = [] if model is None else [w for w in model.weights if id(w) not in known]
        rest = [weight for weight in rest if table_of(weight) is None]
        rest_names = names_of([*variables, *others, *rest], model)[len(names) :]
        self._outside = dict(zip(rest_names, map(_plain, rest), strict=True))
        self.constraints = {}
        for name, variable in zip(self.places, variables, strict=True):
            if getattr(variable, "overwrite_with_gradient", False):
                raise InvalidArgumentError(
                    f"{name!r} is overwritten with its gradient, as in float8 training, which a "
                    "server cannot do"
                )
            if not _plain(variable).dtype.is_floating:
                raise InvalidArgumentError(
                    f"{name!r} is {variable.dtype}, but must be a real float"
                )
            if name in self.tables and variable.constraint is not None:
                raise InvalidArgumentError(f"{name!r} is a table, which cannot have a constraint")
            if variable.constraint is not None:
                self.constraints[name] = variable.constraint
        self.shapes = [
            (table.bound, table.dim) if (table := table_of(variable)) else tuple(variable.shape)
            for variable in variables
        ]
        buffers = zip(map(id, others), names[len(variables) :], strict=True)
        self.caches = Caches(model, {key: n for key, n in buffers if n not in self.tables})
        self._marks = {name: _new_mark(variable) for name, variable in self._variables.items()}

    def model_names(self) -> ModelNames:
        return ModelNames(
            tensors={name: tuple(variable.shape) for name, variable in self._variables.items()},
            tables={name: (table.bound, table.dim) for name, table in self.tables.items()},
            outside={name: tuple(variable.shape) for name, variable in self._outside.items()},
        )

    def load_outside(self, values: Mapping[str, Floats]) -> None:
        """For the model's trainable weights that the optimizer was not given."""
        for name, value in values.items():
            variable = self._outside[name]
            variable.assign(value.astype(variable.dtype.as_numpy_dtype))

    def has_values(self) -> bool:
        """False in the trace that creates the variables."""
        return all(variable.is_initialized() for variable in self._variables.values())

    def trains_any_of(self, variables: Iterable[keras.Variable]) -> bool:
        own = {id(_plain(variable)) for variable in self.given}
        return any(id(_plain(variable)) in own for variable in variables)

    def weights(self, names: Iterable[str] | None = None) -> dict[str, Floats]:
        chosen = self.trained if names is None else names
        return {name: np.asarray(self._read(name), np.float32) for name in chosen}

    def marked_weight(self, name: str) -> Floats:
        return np.asarray(self._marks[name].read_value(), np.float32)

    def exact(self, names: Iterable[str]) -> dict[str, NDArray[Any]]:
        return {name: self._read(name) for name in names}

    def load(self, values: Mapping[str, NDArray[Any]]) -> set[str]:
        """Assigns and marks. Returns the names of those that had other values."""
        differing = set()
        for name, value in values.items():
            own = self._read(name)
            if (typed := value.astype(own.dtype, copy=False)).tobytes() != own.tobytes():
                differing.add(name)
                self._variables[name].assign(typed)
        self.mark(values)
        self.caches.refresh(differing)
        return differing

    def assign(self, values: Mapping[str, tf.Tensor], *, marks: bool = False) -> list[tf.Operation]:
        operations = []
        for name, value in values.items():
            typed = tf.cast(value, self._variables[name].dtype)
            operations.append(self._variables[name].assign(typed, read_value=False))
            if marks:
                operations.append(self._marks[name].assign(typed, read_value=False))
        return operations

    def mark(self, names: Iterable[str]) -> None:
        """Notes that the job has these as they are now."""
        for name in names:
            self._marks[name].assign(self._variables[name].read_value(), read_value=False)

    def changes(self) -> tf.Tensor:
        """For each of `names`, whether it differs from its mark. No weight leaves its device."""
        if not self.names or (tf.executing_eagerly() and self._is_on_host()):
            return np.array([self._differs(name) for name in self.names], np.bool_)
        return tf.stack(
            [
                tf.reduce_any(tf.not_equal(_bits(variable), _bits(self._marks[name])))
                for name, variable in self._variables.items()
            ]
        )

    def changed(self, flags: Iterable[Any] | None = None) -> list[str]:
        """The names for what `changes` gave, or gives now."""
        flags = np.asarray(self.changes()) if flags is None else flags
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]

    def _is_on_host(self) -> bool:
        return all("CPU" in variable.device for variable in self._variables.values())

    def _differs(self, name: str) -> bool:
        # Views, without the cost of eager operations. The same memory needs no comparison.
        own, mark = (v.value()._numpy() for v in (self._variables[name], self._marks[name]))
        return not np.may_share_memory(own, mark) and own.tobytes() != mark.tobytes()

    def _read(self, name: str) -> NDArray[Any]:
        return np.asarray(self._variables[name].read_value())


class Counter:
    """Keras's count of batches, with a mark that shows whether the program has assigned it."""

    def __init__(self, variable: tf.Variable) -> None:
        self._variable = variable
        self._mark = _new_mark(variable)
        with tf.init_scope():
            self.placeholder = keras.Variable(
                1, dtype="int64", trainable=False, name="paramd_state"
            )
        """For the state among the optimizer's `variables`. It is one more than the mark."""
        self.expected: int | None = None
        """What the latest step will assign, once it has assigned the weights."""

    def is_up_to_date(self) -> bool:
        return self.expected in (None, self.marked())

    def read(self) -> list[tf.Tensor]:
        return [v.read_value() for v in (self._variable, self._mark, self.placeholder.value)]

    @staticmethod
    def was_assigned(count: Any, mark: Any, placeholder: Any) -> bool:
        """For what `read` gave."""
        if int(placeholder) != int(mark) + 1:
            raise FailedPreconditionError(
                "optimizer.variables were assigned, but the state of a paramd optimizer is not in "
                "them; restore it with save_weights and load_weights, or make a new optimizer"
            )
        return int(count) != int(mark)

    def marked(self) -> int:
        return int(self._mark)

    def assign(self, count: Any) -> None:
        typed = tf.cast(count, self._variable.dtype)
        self._variable.assign(typed, read_value=False)
        self._mark.assign(typed, read_value=False)
        self.placeholder.value.assign(tf.cast(typed + 1, tf.int64), read_value=False)
        if tf.executing_eagerly():
            self.expected = None
