"""Tells an optimizer of the steps that GradScaler skips, for which its peers would wait.

GradScaler has no hook for that. It calls an optimizer that claims to unscale gradients itself, but
Lightning then refuses to clip, and Accelerate no longer sees that a step was skipped.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

_listeners: weakref.WeakKeyDictionary[
    torch.optim.Optimizer, "weakref.WeakMethod[Callable[[], None]]"
] = weakref.WeakKeyDictionary()


def listen(optimizer: torch.optim.Optimizer, on_overflow: Callable[[], None]) -> None:
    _wrap_scaler()
    _listeners[optimizer] = weakref.WeakMethod(on_overflow)


def stop_listening(optimizer: torch.optim.Optimizer) -> None:
    _listeners.pop(optimizer, None)


def _listener_of(stepped: torch.optim.Optimizer) -> Callable[[], None] | None:
    """A wrapper such as Lookahead has the groups of the optimizer within it."""
    for optimizer, listener in list(_listeners.items()):
        if optimizer.param_groups[0] is stepped.param_groups[0]:
            return listener()
    return None


def _scale_again(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad.mul_(scaler.get_scale())


@functools.cache
def _wrap_scaler() -> None:
    step_unless_overflowed = GradScaler._maybe_opt_step

    @functools.wraps(step_unless_overflowed)
    def step_or_notify(
        scaler: GradScaler,
        optimizer: torch.optim.Optimizer,
        checks: dict[str, Any],
        *arguments: Any,
        **keywords: Any,
    ) -> float | None:
        listener = _listener_of(optimizer)
        try:
            if listener and any(found.item() for found in checks["found_inf_per_device"].values()):
                listener()
            return step_unless_overflowed(scaler, optimizer, checks, *arguments, **keywords)
        except BaseException:
            # A step can fail here, as a local one cannot. Whether the program then tries these
            # gradients again or makes new ones, the scaler must divide them once.
            if listener:
                _scale_again(scaler, optimizer)
                checks["stage"] = OptState.READY
            raise

    GradScaler._maybe_opt_step = step_or_notify  # type: ignore[method-assign, assignment]
