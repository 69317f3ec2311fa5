"""Finds the model and the wrappers of an optimizer, of which Keras tells it nothing."""

import inspect
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from paramd._registry import WeakRegistry

_noted: WeakRegistry[keras.Model] = WeakRegistry()
note = _noted.add


def _models() -> list[keras.Model]:
    # One whose constructor has failed, or is still running, may have no weights.
    return [model for model in _noted.alive() if hasattr(model, "weights")]


def layers_of(model: keras.Layer | None) -> list[keras.Layer]:
    """At any depth, and with the model itself."""
    return [] if model is None else list(model._flatten_layers())


def models_with(layers: Sequence[keras.Layer]) -> list[keras.Model]:
    wanted = set(map(id, layers))
    return [model for model in _models() if not wanted.isdisjoint(map(id, layers_of(model)))]


def compiled_optimizer(model: keras.Layer) -> keras.Optimizer | None:
    outer = getattr(model, "optimizer", None)
    return getattr(outer, "inner_optimizer", outer)


def model_of(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> keras.Model | None:
    """Of the models that have all the variables, the one compiled with it, or else the smallest."""
    wanted = set(map(id, variables))
    holders = [model for model in _models() if wanted <= set(map(id, model.weights))]
    compiled = [model for model in holders if compiled_optimizer(model) is optimizer]
    return min(
        compiled if compiled or not variables else holders,
        key=lambda model: (len(model.weights), len(layers_of(model))),
        default=None,
    )


def _calls(*methods: str) -> Iterator[tuple[object, str]]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in methods:
            yield frame.f_locals.get("self"), frame.f_code.co_name
        frame = frame.f_back


def calling_optimizers() -> list[tuple[keras.Optimizer, str]]:
    """The optimizers whose `apply` or `build` this call is inside, each with which."""
    return [call for call in _calls("apply", "build") if isinstance(call[0], keras.Optimizer)]


def is_in_first_trace() -> bool:
    """Whether this call is inside the one trace in which a `tf.function` may create variables."""
    function = tf.types.experimental.PolymorphicFunction
    return any(isinstance(caller, function) for caller, _ in _calls("_initialize"))
