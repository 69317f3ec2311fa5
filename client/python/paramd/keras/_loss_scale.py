"""Fits a `LossScaleOptimizer` to the optimizer of ours that it wraps."""

from collections.abc import Callable
from typing import Any

import keras


def adapt(
    wrapper: keras.optimizers.LossScaleOptimizer, inner: Any, skip: Callable[[], None]
) -> None:
    """`skip` stands in for a step that overflows, for which sync peers would wait."""
    lower_scale = wrapper._stateful_handle_non_finite_grads
    if getattr(lower_scale, "optimizer", None) is inner:  # It is being built again.
        return

    def skip_and_lower_scale() -> None:
        skip()
        lower_scale()

    def load_own_variables(store: Any) -> None:
        # It would count and assign the inner optimizer's variables too, which are on the server.
        own = wrapper._variables
        is_wrappers = str(len(own)) in set(store.keys()) and not store[str(len(own) - 1)].shape
        if not is_wrappers:
            type(wrapper).load_own_variables(wrapper, store)
            return
        for index, variable in enumerate(own):
            variable.assign(store[str(index)])

    skip_and_lower_scale.optimizer = inner  # type: ignore[attr-defined]
    wrapper._stateful_handle_non_finite_grads = skip_and_lower_scale
    if wrapper.inner_optimizer is inner:
        wrapper.load_own_variables = load_own_variables
