"""Keras's moving averages of the weights.

The server moves a variable's average when it updates the variable. Keras moves all of them after
every batch. Once that makes a difference, the worker keeps the averages itself.
"""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from paramd._arrays import Floats

_ROUNDING = 1e-5


class Averages:
    """Those that the worker keeps, if any, and the variables in which Keras is shown them."""

    def __init__(self) -> None:
        self.own: dict[str, Floats] | None = None
        self._variables: dict[str, tf.Variable] = {}
        self._initial_values: Mapping[str, Floats] = {}

    def move(self, weights: Mapping[str, Floats], momentum: float) -> None:
        assert self.own is not None
        keep, take = np.float32(momentum), np.float32(1 - momentum)
        self.own = {n: np.asarray(keep * a + take * weights[n]) for n, a in self.own.items()}

    def as_variables(self, read: Callable[[], Mapping[str, Floats]]) -> list[tf.Variable]:
        """In variables, which SwapEMAWeights swaps with the model's."""
        if not self._variables:
            self._initial_values = read()
            self._variables = {
                name: tf.Variable(value) for name, value in self._initial_values.items()
            }
        return list(self._variables.values())

    def notice_edits(self) -> None:
        """Keeps what the variables hold, unless they were swapped back."""
        now = {name: np.asarray(variable) for name, variable in self._variables.items()}
        # The swap adds and subtracts, which leaves rounding behind.
        if any(
            np.abs(now[name] - first).max(initial=0) > _ROUNDING * np.abs(first).max(initial=0)
            for name, first in self._initial_values.items()
        ):
            self.own = self._initial_values = now

    def drop_variables(self) -> None:
        """Call it before the averages change."""
        if self._variables:
            self.notice_edits()
            self._variables, self._initial_values = {}, {}
