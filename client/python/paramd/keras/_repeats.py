"""Steps in which an `IndexedSlices` names a row more than once.

Keras squares and clips each slice by itself. The server only sees their
sum. So a lone worker has Keras update such a variable, and writes the outcome to the job.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd._arrays import Floats
from paramd.keras._link import Link
from paramd.keras._rule import CLIPS, Rule
from paramd.keras._saved import Slots

Slices: TypeAlias = Mapping[str, tuple[NDArray[Any], Floats]]


def matter_to(rule: Rule) -> bool:
    """Keras adds the slices up first when it accumulates."""
    if rule.namesake is None or rule.batches_per_step > 1:
        return False
    if rule.ema_momentum is None and rule.keys.get("average", "none") != "none":
        return False
    return rule.namesake.squares_gradients or any(rule.keys[clip] for clip in CLIPS)


def among(slices: Slices) -> Slices:
    return {name: pair for name, pair in slices.items() if np.unique(pair[0]).size < pair[0].size}


def clipped(gradients: Mapping[str, Floats], slices: Slices, bound: float) -> dict[str, Floats]:
    """By Keras's global norm, after which it adds the slices up."""
    parts = (slices[name][1] if name in slices else dense for name, dense in gradients.items())
    norm = np.sqrt(sum(np.square(part, dtype=np.float64).sum() for part in parts))
    factor = np.float32(bound / max(norm, bound))
    return {name: gradient * factor for name, gradient in gradients.items()}


class LocalUpdates:
    def __init__(self) -> None:
        self._optimizers: dict[str, keras.Optimizer] = {}
        self._states: dict[str, Slots] = {}
        """As the job had them after `_step`."""
        self._step: int | None = None

    def forget_state(self) -> None:
        self._states = {}

    def update(
        self, link: Link, rule: Rule, slices: Slices, weights: Mapping[str, Floats], count: int
    ) -> dict[str, Floats]:
        """For the step just taken without them, which `count` others came before.

        Writes the new state to the job, and returns the new weights.
        """
        assert link.last_result is not None
        known = self._states if self._step == link.step - 1 else {}
        if missing := [name for name in slices if name not in known]:
            known = known | link.job.optimizer_state(missing).tensors
        states, updated = {}, {}
        for name, (ids, rows) in slices.items():
            optimizer = self._optimizer_for(name, weights[name], rule)
            optimizer.iterations.assign(count)
            optimizer.learning_rate = link.last_result.lr
            shape = tf.constant(weights[name].shape)
            gradient = tf.IndexedSlices(
                tf.constant(rows / rule.loss_scale), tf.constant(ids), shape
            )
            states[name] = _apply(optimizer, gradient, known[name], rule)
            updated[name] = optimizer._trainable_variables[0].numpy()
        link.load_state(None, states)
        self._states, self._step = states, link.step
        return updated

    def _optimizer_for(self, name: str, weights: Floats, rule: Rule) -> keras.Optimizer:
        assert rule.namesake is not None
        if name not in self._optimizers:
            self._optimizers[name] = rule.namesake.kind(**rule.namesake.arguments)
            self._optimizers[name].build([keras.Variable(weights)])
        optimizer = self._optimizers[name]
        optimizer._trainable_variables[0].assign(weights)
        for key, value in rule.namesake.arguments.items():
            setattr(optimizer, key, value)
        optimizer.clipnorm = rule.keys["clipnorm"] or None
        optimizer.clipvalue = rule.keys["clipvalue"] or None
        optimizer.weight_decay = None if name in rule.undecayed else rule.keys["weight_decay"]
        return optimizer


def _apply(
    optimizer: keras.Optimizer, gradient: tf.IndexedSlices, state: Slots, rule: Rule
) -> Slots:
    assert rule.namesake is not None
    names = [name for group in rule.namesake.slots for name in group]
    slots = dict(zip(names, optimizer.variables[2:], strict=True))
    offset = np.float32(rule.namesake.offset)
    for name, variable in slots.items():
        fresh = np.float32(getattr(optimizer, "initial_accumulator_value", 0))
        variable.assign(
            state[name] - offset if state["updates"] else np.full_like(state[name], fresh)
        )
    optimizer.apply([gradient])
    changed = {name: variable.numpy() + offset for name, variable in slots.items()}
    return state | changed | {"updates": np.asarray(state["updates"] + 1)}
