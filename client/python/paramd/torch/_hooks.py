"""Hooks that tie a model to its job, and that a copy of the model must not have."""

import functools
from typing import Any


def do_nothing(*hook_arguments: object) -> None:
    """Stands for them in the copy."""


class JobHook:
    """A hook that is pickled as one that does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (do_nothing,)
