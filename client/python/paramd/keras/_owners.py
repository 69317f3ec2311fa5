"""Finds the model and the wrappers of an optimizer, of which Keras tells it nothing."""

import gc
import inspect
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf


def _models() -> list[keras.Model]:
    kinds = [keras.Model]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    # An object refers to its class. Listing all objects would hold the tuples that other threads
    # are building, which then fail. Not isinstance, which would wake lazy proxies.
    return [thing for thing in gc.get_referrers(*kinds) if issubclass(type(thing), keras.Model)]


def layers_of(model: keras.Layer | None) -> list[keras.Layer]:
    """At any depth, and with the model itself."""
    return [] if model is None else list(model._flatten_layers())


def models_with(layers: Sequence[keras.Layer]) -> list[keras.Model]:
    wanted = set(map(id, layers))
    models = (model for model in _models() if hasattr(model, "_layers"))
    return [model for model in models if not wanted.isdisjoint(map(id, layers_of(model)))]


def is_compiled_with(model: keras.Layer | None, optimizer: keras.Optimizer) -> bool:
    outer = getattr(model, "optimizer", None)
    return getattr(outer, "inner_optimizer", outer) is optimizer


def model_of(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> keras.Model | None:
    """Of the models that have all the variables, the one compiled with it, or else the smallest."""
    wanted = set(map(id, variables))
    # One whose constructor has failed, or is still running on another thread, has no weights.
    holders = [m for m in _models() if wanted <= set(map(id, getattr(m, "weights", ())))]
    compiled = [model for model in holders if is_compiled_with(model, optimizer)]
    if compiled or not variables:
        return min(compiled, key=lambda model: len(model.weights), default=None)
    return min(holders, key=lambda model: len(model.weights), default=None)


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


def is_fitting(model: keras.Layer | None) -> bool:
    """Whether this call is inside the model's own training loop."""
    return any(caller is model for caller, _ in _calls("fit", "train_on_batch"))
