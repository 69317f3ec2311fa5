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
    def __init__(self) -> None:
        self.own: dict[str, Floats] | None = None
        self._lent: dict[str, tf.Variable] = {}
        self._as_lent: Mapping[str, Floats] = {}

    def move(self, weights: Mapping[str, Floats], momentum: float) -> None:
        assert self.own is not None
        keep, take = np.float32(momentum), np.float32(1 - momentum)
        self.own = {n: np.asarray(keep * a + take * weights[n]) for n, a in self.own.items()}

    def lend(self, read: Callable[[], Mapping[str, Floats]]) -> list[tf.Variable]:
        """In variables, which SwapEMAWeights swaps with the model's."""
        if not self._lent:
            self._as_lent = read()
            self._lent = {name: tf.Variable(value) for name, value in self._as_lent.items()}
        return list(self._lent.values())

    def notice_edits(self) -> None:
        """Keeps what the lent variables hold, unless they were swapped back."""
        now = {name: np.asarray(variable) for name, variable in self._lent.items()}
        # The swap adds and subtracts, which leaves rounding behind.
        if any(
            np.abs(now[name] - lent).max(initial=0) > _ROUNDING * np.abs(lent).max(initial=0)
            for name, lent in self._as_lent.items()
        ):
            self.own = self._as_lent = now

    def recall(self) -> None:
        """Call it before the averages change."""
        if self._lent:
            self.notice_edits()
            self._lent, self._as_lent = {}, {}
