"""An embedding whose rows live in a table on the server."""

from typing import Any

import keras
import tensorflow as tf

from paramd._adapter.table_form import TableKeys, table_spec
from paramd._arguments import integer
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.keras._handle import Handle, refuse_export
from paramd.keras._table import Table

_EXACT_INTEGERS = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}
_ALL_ROWS = "it works on all rows in every step"
_REFUSED = {
    "embeddings_regularizer": f"{_ALL_ROWS}; use activity_regularizer",
    "embeddings_constraint": _ALL_ROWS,
    "lora_rank": "a step already updates only the batch's rows",
    "lora_alpha": "a step already updates only the batch's rows",
    "quantization_config": "use storage_dtype",
}


def _size(name: str, value: Any) -> int:
    if (size := integer(name, value)) < 1:
        raise InvalidArgumentError(f"{name} must be positive, but is {size}")
    return size


def _init_for(initializer: Any) -> dict[str, Any] | None:
    """The server's init of the same distribution, if it has one."""
    kind, stock = type(initializer), keras.initializers
    if kind is stock.RandomUniform:
        return {"type": "uniform", "low": initializer.minval, "high": initializer.maxval}
    if kind is stock.RandomNormal:
        return {"type": "normal", "mean": initializer.mean, "std": initializer.stddev}
    if kind is stock.Constant and isinstance(initializer.value, int | float):
        return {"type": "normal", "mean": initializer.value, "std": 0}
    if kind is stock.Ones:
        return {"type": "normal", "mean": 1, "std": 0}
    return {"type": "zeros"} if kind is stock.Zeros else None


def _key_for(initializer: Any) -> int:
    """From the seed that it has drawn already, so that later layers get the seeds of Keras."""
    seed = getattr(initializer, "seed", None) or 0
    if isinstance(seed, int):
        return seed % 2**64
    with tf.init_scope():
        return int(keras.random.randint((), 0, 2**31 - 1, seed=seed))


@keras.saving.register_keras_serializable("paramd")
class Embedding(keras.layers.Layer):  # type: ignore[misc]
    """`keras.layers.Embedding` for tables that outgrow a worker or keep growing.

    An optimizer of `paramd.keras` trains it, and a step updates only the rows of its batch. Where
    Keras would move the others too, as with momentum or weight decay, that needs `sparse=True`.

    Args:
        input_dim: Bounds the ids. With None, any 64-bit id is a row.
        sparse: Any rule may train it, on the batch's rows alone, with the gradients of a repeated
            id added up. Without it, the result is Keras's, or the optimizer is refused.
        options: Those of a layer, and the keys of `paramd.torch.Embedding`: `init`, which takes the
            place of `embeddings_initializer`, `admit_after`, `max_idle_steps`, `max_rows`,
            `max_bytes`, `cache_bytes`, `storage_dtype` and `max_carried_bytes`.
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: None = None,
        embeddings_constraint: None = None,
        mask_zero: bool = False,
        weights: Any = None,
        *,
        sparse: bool = False,
        **options: Any,
    ) -> None:
        options["embeddings_regularizer"] = embeddings_regularizer
        options["embeddings_constraint"] = embeddings_constraint
        for name, reason in _REFUSED.items():
            if options.pop(name, None) is not None:
                raise InvalidArgumentError(f"a paramd embedding cannot take {name}: {reason}")
        options.pop("input_length", None)  # Keras ignores it too.
        keys = {key: options.pop(key, None) for key in sorted(TableKeys.__optional_keys__)}
        if keys["init"] is not None and embeddings_initializer != "uniform":
            raise InvalidArgumentError("give init or embeddings_initializer, not both")
        super().__init__(**options)
        if self.quantization_mode is not None:
            raise InvalidArgumentError("a paramd embedding cannot be quantized: use storage_dtype")
        self.input_dim = None if input_dim is None else _size("input_dim", input_dim)
        self.output_dim = _size("output_dim", output_dim)
        self.embeddings_initializer = initializer = keras.initializers.get(embeddings_initializer)
        self.mask_zero = self.supports_masking = mask_zero
        self.autocast = self.supports_jit = False

        init = _init_for(initializer)
        spec, limit = table_spec(self.input_dim, self.output_dim, keys)
        self._table = table = Table(
            spec, limit, init or "zeros", _key_for(initializer), is_sparse=bool(sparse)
        )
        if init is None and not table.is_matrix:
            raise InvalidArgumentError(
                "an embedding without input_dim or beyond max_carried_bytes takes RandomUniform, "
                "RandomNormal or a constant as embeddings_initializer, not "
                + type(initializer).__name__
            )
        # Where that costs no more than in Keras, the rows start as they do there.
        self._draws_matrix = init is None or (table.is_saved_as_matrix and "init" not in spec)
        if weights is not None:
            self._draws_matrix = False
            self.build()
            is_listed = isinstance(weights, list) and len(weights) == 1
            self.set_weights(weights if is_listed else [weights])
            table.is_new = True

    @property
    def embeddings(self) -> keras.Variable:
        """It stands for the rows, which it does not hold."""
        if not self.built:
            raise AttributeError("the layer has no embeddings before it is built")
        return self._embeddings

    @property
    def sparse(self) -> bool:
        return self._table.is_sparse

    @property
    def table_name(self) -> str:
        """The name on the server, for `job.scan_rows` and the like, once it has one."""
        return self._table.name

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        if self._draws_matrix:
            with tf.init_scope():
                shape = self.input_dim, self.output_dim
                self._table.hold_matrix(
                    self.embeddings_initializer(shape, dtype=self.variable_dtype)
                )
            self._table.is_new = True
        self._embeddings = Handle(self._table)
        self._embeddings.trainable = self.trainable

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(Embedding.call(self, inputs.flat_values))
        if isinstance(inputs, tf.SparseTensor):
            raise InvalidArgumentError("a paramd embedding takes dense or ragged ids, not sparse")
        inputs = tf.convert_to_tensor(inputs)
        self._check_id_type(inputs.dtype)
        ids = tf.cast(tf.reshape(inputs, [-1]), tf.int64)
        if self.input_dim is not None and not inputs.dtype.is_unsigned:
            # As in Keras, these count from the end.
            ids = tf.where((ids < 0) & (ids >= -self.input_dim), ids + self.input_dim, ids)
        shape = tf.concat([tf.shape(inputs), [self.output_dim]], 0)
        rows = tf.reshape(self._embeddings.rows(ids), shape)
        rows.set_shape(inputs.shape.concatenate([self.output_dim]))
        return tf.cast(rows, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not self.mask_zero:
            return None
        # Keras would compare uint64 in fewer bits.
        is_unsigned = tf.as_dtype(inputs.dtype).is_unsigned
        return keras.ops.not_equal(keras.ops.cast(inputs, "int64") if is_unsigned else inputs, 0)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape, self.output_dim)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        self._check_id_type(inputs.dtype)
        shape, is_ragged = self.compute_output_shape(inputs.shape), getattr(inputs, "ragged", False)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=is_ragged)

    def set_weights(self, weights: Any) -> None:
        """A table of any size takes a matrix, whose rows get the ids from 0."""
        if self.built and len(self.weights) == len(weights) == 1:
            self._embeddings.assign(weights[0])
        else:
            super().set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            self._table.save(store)

    def load_own_variables(self, store: Any) -> None:
        if self.built:
            self._table.load(store)
        elif len(store.keys()):
            raise FailedPreconditionError(f"build layer {self.name!r} before loading its rows")

    def get_config(self) -> dict[str, Any]:
        spec = self._table.spec
        keys = {key: spec.get(key) for key in sorted(TableKeys.__optional_keys__)}
        keys["storage_dtype"], keys["sparse"] = spec.get("dtype"), self.sparse
        keys["max_carried_bytes"] = self._table.max_carried_bytes
        if "init" not in spec:
            initializer = keras.initializers.serialize(self.embeddings_initializer)
            keys["embeddings_initializer"] = initializer
        sizes = {"input_dim": self.input_dim, "output_dim": self.output_dim}
        given = {key: value for key, value in keys.items() if value is not None}
        return {**super().get_config(), **sizes, "mask_zero": self.mask_zero, **given}

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> dict[str, Any]:
        if save_type == "savedmodel":
            refuse_export()
        return dict(super()._trackable_children(save_type, **options))

    def _check_id_type(self, dtype: Any) -> None:
        """Keras casts a model's inputs to the type of its `Input` without a word."""
        kind, bound = tf.as_dtype(dtype), self.input_dim or 2**64
        if kind.is_floating:
            is_wide = bound <= _EXACT_INTEGERS.get(kind.name, 0)
        else:
            is_wide = kind.is_integer and (kind.size == 8 or bound <= kind.max + 1)
        if not is_wide:
            raise InvalidArgumentError(
                f"layer {self.name!r} was given ids as {kind.name}, which cannot hold all ids of "
                f"input_dim={self.input_dim}; give it int64, as with keras.Input(shape, "
                "dtype='int64') at the start of the model"
            )
