"""A worker's copy of a job's weights, in the variables of its model."""

from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from paramd._arrays import Floats
from paramd._model_weights import ModelNames
from paramd.errors import InvalidArgumentError
from paramd.keras import _graphs, _owners
from paramd.keras._caches import Caches
from paramd.keras._names import names_of

# Above the rounding that SwapEMAWeights leaves behind, which swaps by adding and subtracting.
_CHANGE_THRESHOLD = 1e-5


def _plain(variable: keras.Variable) -> tf.Variable:
    return variable if isinstance(variable, tf.Variable) else variable.value


class Replica:
    """The variables that an optimizer trains, and as buffers the model's non-trainable weights."""

    def __init__(self, variables: Sequence[keras.Variable], model: keras.Layer | None) -> None:
        known = set(map(id, variables))
        others = [
            weight
            for weight in ([] if model is None else model.non_trainable_weights)
            if id(weight) not in known and _plain(weight).dtype.is_floating
        ]
        names = names_of([*variables, *others], model)
        self.trained = names[: len(variables)]
        self.buffers = names[len(variables) :]
        self._variables = dict(zip(names, map(_plain, [*variables, *others]), strict=True))
        known.update(map(id, others))
        rest = [] if model is None else [w for w in model.weights if id(w) not in known]
        rest_names = names_of([*variables, *others, *rest], model)[len(names) :]
        self._outside = dict(zip(rest_names, map(_plain, rest), strict=True))
        self._constraints = {}
        for name, variable in zip(self.trained, variables, strict=True):
            if getattr(variable, "overwrite_with_gradient", False):
                raise InvalidArgumentError(
                    f"{name!r} is overwritten with its gradient, as in float8 training, which a "
                    "server cannot do"
                )
            if not _plain(variable).dtype.is_floating:
                raise InvalidArgumentError(
                    f"{name!r} is {variable.dtype}, but must be a real float"
                )
            if variable.constraint is not None:
                self._constraints[name] = variable.constraint
        # Known by its type, since an eager loop has no graph in which to see what it assigns.
        kernels = {
            id(layer.kernel)
            for layer in _owners.layers_of(model)
            if isinstance(layer, keras.layers.SpectralNormalization) and layer.built
        }
        self.rewritten = {
            name for name, v in zip(self.trained, variables, strict=True) if id(v) in kernels
        }
        """Trained variables that the training loop itself assigns, so that its changes count."""
        self.caches = Caches(model, dict(zip(map(id, others), self.buffers, strict=True)))
        with tf.init_scope():
            self._norms = tf.Variable(tf.zeros(len(self.trained)), trainable=False)
            self._checksums = tf.Variable(tf.zeros(len(self.buffers), tf.int64), trainable=False)

    def model_names(self) -> ModelNames:
        return ModelNames(
            tensors={name: tuple(variable.shape) for name, variable in self._variables.items()},
            outside={name: tuple(variable.shape) for name, variable in self._outside.items()},
        )

    def load_outside(self, values: Mapping[str, Floats]) -> None:
        """For the model's other weights: integers, and those that the optimizer was not given."""
        for name, value in values.items():
            variable = self._outside[name]
            variable.assign(value.astype(variable.dtype.as_numpy_dtype))

    def find_rewritten(self) -> None:
        """Adds those that the graph under way assigns."""
        self.rewritten |= _graphs.written({name: self._variables[name] for name in self.trained})

    def has_values(self) -> bool:
        """False in the trace that creates the variables."""
        return all(variable.is_initialized() for variable in self._variables.values())

    def read(self, names: Iterable[str]) -> dict[str, Floats]:
        return {name: np.asarray(self._floats(name)) for name in names}

    def load(self, values: Mapping[str, Floats]) -> set[str]:
        """Returns the names of those that had other values."""
        differing = {
            name
            for name, value in values.items()
            if not np.array_equal(value, self._floats(name), equal_nan=True)
        }
        self.assign({name: values[name] for name in differing})
        self.caches.refresh(differing)
        return differing

    def assign(self, values: Mapping[str, tf.Tensor]) -> None:
        for name, value in values.items():
            variable = self._variables[name]
            variable.assign(tf.cast(tf.reshape(value, variable.shape), variable.dtype))

    def constrained(self, values: Mapping[str, Floats]) -> dict[str, Floats]:
        """The values that their constraints change."""
        projected = {
            name: np.asarray(constraint(tf.constant(values[name])), np.float32)
            for name, constraint in self._constraints.items()
        }
        return {k: value for k, value in projected.items() if not np.array_equal(value, values[k])}

    def mark(self) -> None:
        """Notes that the variables are now as the server has them."""
        norms, checksums = self._summaries()
        self._norms.assign(norms)
        self._checksums.assign(checksums)

    def changes(self) -> tf.Tensor:
        """For the trained variables and then the buffers, whether each has changed since `mark`.

        It compares summaries, so that no weight has to leave its device.
        """
        marks, (norms, checksums) = self._norms.read_value(), self._summaries()
        is_near = tf.equal(norms, marks) | (tf.abs(norms - marks) <= marks * _CHANGE_THRESHOLD)
        return tf.concat([~is_near, tf.not_equal(checksums, self._checksums.read_value())], 0)

    def _summaries(self) -> tuple[tf.Tensor, tf.Tensor]:
        """A buffer's is the sum of its bits, since a norm would miss a unit vector's turning."""
        norms = [tf.nn.l2_loss(self._floats(name)) for name in self.trained]
        checksums = [
            tf.reduce_sum(tf.cast(tf.bitcast(self._floats(name), tf.int32), tf.int64))
            for name in self.buffers
        ]
        return tf.convert_to_tensor(norms, tf.float32), tf.convert_to_tensor(checksums, tf.int64)

    def _floats(self, name: str) -> tf.Tensor:
        return tf.cast(self._variables[name].read_value(), tf.float32)
