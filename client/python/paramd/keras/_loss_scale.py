"""Fits a `LossScaleOptimizer` to the optimizer of ours that it wraps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from paramd.keras import _loading

if TYPE_CHECKING:
    from paramd.keras.optimizer import Optimizer


def adapt(
    wrapper: keras.optimizers.LossScaleOptimizer, inner: "Optimizer", skip: Callable[[], None]
) -> None:
    """`skip` stands in for a step that overflows, for which sync peers would wait."""
    lower_scale = wrapper._stateful_handle_non_finite_grads
    if getattr(lower_scale, "optimizer", None) is inner:  # It is being built again.
        return

    def skip_and_lower_scale() -> None:
        skip()
        lower_scale()

    skip_and_lower_scale.optimizer = inner  # type: ignore[attr-defined]
    wrapper._stateful_handle_non_finite_grads = skip_and_lower_scale
    # Keras would make a matrix of an embedding's slices to check them.
    check_finite = wrapper.check_finite
    wrapper.check_finite = lambda grads: check_finite(
        [one.values if isinstance(one, tf.IndexedSlices) else one for one in grads]
    )
    if wrapper.inner_optimizer is inner:
        _load_together(wrapper, inner)


def _load_together(wrapper: keras.optimizers.LossScaleOptimizer, inner: "Optimizer") -> None:
    """The wrapper loads if the count of variables fits, but most of them are on the server."""
    values: list[Any] = []

    def read_wrapper(store: Any) -> None:
        keys = [str(index) for index in range(len(wrapper._variables))]
        values[:] = [store[key] for key in keys] if set(keys) <= set(store.keys()) else []

    def load_both(store: Any) -> None:
        if _loading.load_store(inner, store):
            for variable, value in zip(wrapper._variables, values, strict=False):
                variable.assign(value)
        values.clear()

    wrapper.load_own_variables = read_wrapper
    inner.load_own_variables = load_both  # type: ignore[method-assign]
