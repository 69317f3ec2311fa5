"""Steps in which an `IndexedSlices` names a row more than once.

Keras clips and squares each slice by itself, but the server only sees their sum. So a lone worker
does the clipping, and where the rule squares, it updates such a variable and writes the outcome to
the job.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd._adapter.rules import with_initial_sum
from paramd._arrays import Floats
from paramd.keras._link import Link
from paramd.keras._rule import CLIPS, Rule
from paramd.keras._saved import Slots

Slices: TypeAlias = Mapping[str, tuple[NDArray[Any], Floats]]
_Totals: TypeAlias = tuple[NDArray[Any], Floats, Floats]

# So many floats of each array stay in the cache from one pass to the next.
_BLOCK = 2**15
# The moments of rows that are not seen decay into denormals, which are slow. TensorFlow has none.
_NEGLIGIBLE = 1e-36
_FLUSH_STEPS = 16
_FLOAT32 = np.finfo(np.float32)


def matter_to(rule: Rule) -> bool:
    """Keras adds the slices up first when it accumulates."""
    if rule.builtin is None or rule.batches_per_step > 1:
        return False
    if rule.ema_momentum is None and rule.keys.get("average", "none") != "none":
        return False
    return rule.builtin.squares_gradients or clip_of(rule) is not None


def clip_of(rule: Rule) -> str | None:
    return next((clip for clip in CLIPS if rule.keys[clip]), None)


def among(slices: Slices) -> Slices:
    """Returns none if any is not finite, so that the server refuses the whole step."""
    repeats = {
        n: (ids, rows) for n, (ids, rows) in slices.items() if len(np.unique(ids)) < len(ids)
    }
    return repeats if all(np.isfinite(rows).all() for _, rows in repeats.values()) else {}


def clipped(
    gradients: Mapping[str, Floats], slices: Slices, rule: Rule
) -> tuple[dict[str, Floats], Slices]:
    """Returns the gradients, and those slices that Keras goes on to square."""
    assert rule.builtin is not None
    clip, parts = clip_of(rule), {**gradients, **{n: rows for n, (_, rows) in slices.items()}}
    if clip is not None:
        parts = _clip(parts, clip, rule.keys[clip] * rule.loss_scale)
    slices = {name: (ids, parts[name]) for name, (ids, _) in slices.items()}
    if rule.builtin.squares_gradients and clip != "global_clipnorm":
        return {name: part for name, part in parts.items() if name not in slices}, slices
    for name, (ids, rows) in slices.items():
        distinct, sums, _ = _add_up(ids, rows)
        parts[name] = np.zeros_like(gradients[name])
        parts[name][distinct] = sums
    return parts, {}


def _clip(parts: Mapping[str, Floats], clip: str, bound: float) -> dict[str, Floats]:
    if clip == "clipvalue":
        # An infinity stays, for the server to refuse.
        return {n: np.where(np.isinf(p), p, p.clip(-bound, bound)) for n, p in parts.items()}
    squares = {name: np.square(part, dtype=np.float64).sum() for name, part in parts.items()}
    if clip == "global_clipnorm":
        squares = dict.fromkeys(squares, sum(squares.values()))
    return {
        name: np.asarray(part * np.float32(bound / max(np.sqrt(squares[name]), bound)))
        for name, part in parts.items()
    }


def _add_up(ids: NDArray[Any], rows: Floats) -> _Totals:
    """The distinct ids, the sum of each one's rows, and the sum of their squares."""
    distinct, places = np.unique(ids, return_inverse=True)
    sums, squares = (
        np.asarray(tf.math.unsorted_segment_sum(values, places, len(distinct)))
        for values in (rows, np.square(rows))
    )
    return distinct, sums, squares


class LocalUpdates:
    """Applies the rule on this worker, to the variables whose slices repeat a row."""

    def __init__(self) -> None:
        self._states: dict[str, Slots] = {}
        """As the job had them after `_step`."""
        self._step: int | None = None

    def forget_state(self) -> None:
        self._states = {}

    def update(
        self, link: Link, rule: Rule, slices: Slices, weights: Mapping[str, Floats], count: int
    ) -> dict[str, Floats]:
        """For the step just taken without them, which is Keras's `count`th.

        Writes the new state to the job, and returns the new weights.
        """
        result = link.worker.last_result
        assert result is not None
        known, self._states = self._states if self._step == link.step - 1 else {}, {}
        if missing := [name for name in slices if name not in known]:
            known |= link.job.optimizer_state(missing).tensors
        states, updated, rate = {name: known[name] for name in slices}, {}, result.lr
        for name, (ids, rows) in slices.items():
            decay = 0 if name in rule.undecayed else rule.keys["weight_decay"]
            updated[name] = weights[name] * np.float32(1 - rate * decay)
            totals = _add_up(ids, rows / np.float32(rule.loss_scale))
            if apply := _WITHOUT_COUNT.get(rule.keys["type"]):
                apply(updated[name], states[name], totals, rule.keys, rate)
            else:
                _adam_or_lamb(updated[name], states[name], totals, rule.keys, rate, count)
            states[name]["updates"] = np.asarray(states[name]["updates"] + 1)
        link.load_state(None, states)
        self._states, self._step = states, link.step
        return updated


def _adagrad(
    weights: Floats, state: Slots, totals: _Totals, keys: Mapping[str, Any], rate: float
) -> None:
    ids, sums, squares = totals
    state |= with_initial_sum(state, keys)
    state["sum"][ids] += squares
    weights[ids] -= rate * sums / (np.sqrt(state["sum"][ids]) + keys["epsilon"])


def _rmsprop(
    weights: Floats, state: Slots, totals: _Totals, keys: Mapping[str, Any], rate: float
) -> None:
    ids, sums, squares = totals
    rho, epsilon = float(keys["rho"]), float(keys["epsilon"])

    def decayed(slot: str, factor: float) -> Floats:
        state[slot] *= factor
        if state["updates"] % _FLUSH_STEPS == 0:
            state[slot] *= np.abs(state[slot]) > _NEGLIGIBLE
        return state[slot]

    decayed("square_avg", rho)[ids] += (1 - rho) * squares
    variance = state["square_avg"][ids]
    if "grad_avg" in state:
        decayed("grad_avg", rho)[ids] += (1 - rho) * sums
        variance -= np.square(state["grad_avg"][ids])
    move = rate * sums / np.sqrt(np.where(variance + epsilon > 0, variance + epsilon, epsilon))
    if "momentum" in state:
        decayed("momentum", float(keys["momentum"]))[ids] += move
        weights -= state["momentum"]
    else:
        weights[ids] -= move


def _ftrl(
    weights: Floats, state: Slots, totals: _Totals, keys: Mapping[str, Any], rate: float
) -> None:
    ids, sums, squares = totals
    state |= with_initial_sum(state, keys)
    if rate < _FLOAT32.smallest_normal:
        return
    l1, l2, shrinkage = (
        float(keys[f"{kind}_regularization_strength"]) for kind in ("l1", "l2", "l2_shrinkage")
    )

    def root_over_rate(values: Floats) -> Floats:
        return _saturated(values ** -float(keys["learning_rate_power"]) / rate)

    linear = state["linear"]
    with np.errstate(over="ignore"):
        before = root_over_rate(state["sum"][ids])
        state["sum"][ids] += squares
        divisor = root_over_rate(state["sum"])
        linear += 2 * shrinkage * weights
        linear[ids] = _saturated(linear[ids] + sums - (divisor[ids] - before) * weights[ids])
        divisor += 2 * l2 + float(keys["beta"]) / rate
    np.divide(linear.clip(-l1, l1) - linear, divisor, out=weights, where=divisor > 0)


def _saturated(values: Floats) -> Floats:
    return values.clip(_FLOAT32.min, _FLOAT32.max)


_WITHOUT_COUNT = {"adagrad": _adagrad, "rmsprop": _rmsprop, "ftrl": _ftrl}


def _adam_or_lamb(
    weights: Floats, state: Slots, totals: _Totals, keys: Mapping[str, Any], rate: float, count: int
) -> None:
    ids, sums, squares = totals
    beta_1, beta_2, epsilon = (float(keys[key]) for key in ("beta_1", "beta_2", "epsilon"))
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    for moment, beta, added in ((mean, beta_1, sums), (square, beta_2, squares)):
        moment *= beta
        moment[ids] += (1 - beta) * added
        if count % _FLUSH_STEPS == 0:
            moment *= np.abs(moment) > _NEGLIGIBLE
    if "max_exp_avg_sq" in state:
        square = np.maximum(square, state["max_exp_avg_sq"], out=state["max_exp_avg_sq"])
    root = (1 - beta_2**count) ** 0.5
    if keys["type"] == "lamb":
        update = mean / (np.sqrt(square) + epsilon * root)
        norms = [np.sqrt(np.square(x).sum(dtype=np.float64)) for x in (weights, update)]
        ratio = norms[0] / norms[1] if all(norms) else root / (1 - beta_1**count)
        weights -= np.float32(rate * ratio) * update
        return
    size = max(_BLOCK * len(weights) // max(weights.size, 1), 1)
    for block in (slice(start, start + size) for start in range(0, len(weights), size)):
        update = np.sqrt(square[block])
        update += epsilon
        np.divide(mean[block], update, out=update)
        update *= rate * root / (1 - beta_1**count)
        weights[block] -= update
