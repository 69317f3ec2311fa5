"""Extends `keras.Model`, which has no hooks. Models with other optimizers work as before."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from paramd.errors import FailedPreconditionError
from paramd.keras import _owners
from paramd.keras._handle import table_of
from paramd.keras._run import Run
from paramd.keras.optimizer import Optimizer


def install() -> None:
    # Every new model sets attributes. One from before this import is seen once it is compiled, or
    # asked for its variables.
    keras.Model.__setattr__ = _noting(lambda m, *pair: super(keras.Model, m).__setattr__(*pair))
    for name in ("weights", "variables"):
        inherited = getattr(keras.Model, name)
        setattr(keras.Model, name, inherited.getter(_noting(inherited.fget)))
    keras.Model.make_train_function = _without_xla(keras.Model.make_train_function)
    keras.Model.fit = _sending_edits(keras.Model.fit)
    # Only Keras's own optimizers come here.
    update = keras.Optimizer._backend_apply_gradients
    keras.Optimizer._backend_apply_gradients = _refusing_tables(update)


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noting(model: keras.Model, *arguments: Any) -> Any:
        _owners.note(model)
        return method(model, *arguments)

    return noting


def _refusing_tables(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def refusing(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any) -> Any:
        if any(map(table_of, trainable_variables)):
            raise FailedPreconditionError(
                f"Keras's {type(optimizer).__name__} cannot train a paramd embedding; use an "
                "optimizer of paramd.keras, or freeze the layer"
            )
        return update(optimizer, grads, trainable_variables)

    return refusing


def _ours_among(things: Iterable[Any]) -> Iterator[Optimizer]:
    for thing in things:
        if isinstance(thing, Optimizer):
            yield thing
        elif isinstance(thing, keras.Optimizer):
            wrapped = [getattr(thing, "inner_optimizer", None), *getattr(thing, "optimizers", ())]
            yield from _ours_among(wrapped)


def _sending_edits(inherited: Callable[..., Any]) -> Callable[..., Any]:
    """Callbacks such as EarlyStopping edit the weights after the last step."""

    @functools.wraps(inherited)
    def fit(model: keras.Model, *arguments: Any, **options: Any) -> Any:
        Run.supersede(model.trainable_weights)
        history = inherited(model, *arguments, **options)
        for optimizer in _ours_among(vars(model).values()):
            if optimizer._run.has_stepped and not optimizer._run.is_superseded:
                optimizer._run.send_edits()
        return history

    return fit


def _without_xla(make: Callable[..., Any]) -> Callable[..., Any]:
    """XLA cannot compile a call to a server, and Keras turns it on where there is a GPU."""

    @functools.wraps(make)
    def make_train_function(model: keras.Model, force: bool = False) -> Any:
        is_made = model.train_function is not None and not force
        if is_made or not any(_ours_among(vars(model).values())):
            return make(model, force)
        wanted, model.jit_compile = model.jit_compile, False
        try:
            make(model, force)
        finally:
            model.jit_compile = wanted
        if model.run_eagerly:
            model.train_function = functools.partial(_open_and_train, model, model.train_function)
        return model.train_function

    return make_train_function


def _open_and_train(model: keras.Model, train: Callable[[Any], Any], batches: Any) -> Any:
    """No trace opens the job here, so the first forward pass would not see the job's weights."""
    optimizer = _owners.compiled_optimizer(model)
    # Another `train_step` may train only some of the variables.
    is_stock = type(model).train_step is keras.Model.train_step
    if isinstance(optimizer, Optimizer) and optimizer._run.must_open:
        if is_stock and model.built and model.trainable_weights and not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        if optimizer.built and optimizer._run.must_open:
            optimizer._open()
    return train(batches)
