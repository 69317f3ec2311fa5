"""Finds the model and the wrappers of an optimizer, of which Keras tells it nothing."""

import gc
import inspect
from collections.abc import Iterator, Sequence

import keras


def _models() -> list[keras.Model]:
    # Not isinstance, which would wake every lazy proxy in the process.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), keras.Model)]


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


def is_fitting(model: keras.Layer | None) -> bool:
    """Whether this call is inside the model's own training loop."""
    return any(caller is model for caller, _ in _calls("fit", "train_on_batch"))
