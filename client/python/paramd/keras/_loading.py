"""Saves an optimizer's state, and loads it wherever Keras's optimizer would load its own."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
from numpy.typing import NDArray

from paramd.errors import Error, InvalidArgumentError
from paramd.keras._saved import HEADER, Saved

if TYPE_CHECKING:
    from paramd.keras.optimizer import Optimizer

_UNBUILT = "it is not built yet; call optimizer.build(model.trainable_variables) first"


def save(optimizer: "Optimizer") -> Saved | None:
    """None if there is no state yet, or it is out of reach."""
    run = optimizer._run
    if run.link is None and run.held is None:
        return None
    problem = "the job did not answer when the optimizer was closed"
    try:
        if run.held is not None or not run.is_closed:
            optimizer._notice_count()
            saved = run.held or run.read_state()
            saved.kind = _kind(optimizer)
            return saved
    except Error as error:  # The weights are worth saving all the more.
        problem = str(error)
    warnings.warn(f"the weights are saved without the optimizer's state: {problem}", stacklevel=2)
    return None


def load(optimizer: "Optimizer", saved: Saved) -> None:
    optimizer._run.load(saved)
    optimizer._run.counter.assign(optimizer._run.count(optimizer._rule()))


def load_store(optimizer: "Optimizer", store: Mapping[str, Any]) -> bool:
    """False if the state was skipped."""
    keys, own, run = set(store.keys()), len(optimizer.variables), optimizer._run
    if HEADER in keys:
        return _load_ours(optimizer, store)
    if len(keys) == own and (run.link is None or not _has_state(optimizer)):
        keras.optimizers.Optimizer.load_own_variables(optimizer, store)
        if run.link is None and _has_state(optimizer):
            run.first_step = int(optimizer.iterations)
        return True
    if optimizer.built and _load_namesakes(optimizer, [store[str(i)] for i in range(len(keys))]):
        return True
    reason = "the file does not have the state of such an optimizer"
    _warn_of_skipping(optimizer, reason if optimizer.built else _UNBUILT)
    return False


def set_weights(optimizer: "Optimizer", arrays: Sequence[NDArray[Any]]) -> None:
    keeps_count = not arrays or int(arrays[0]) == int(optimizer._iterations)
    is_harmless = keeps_count or not _has_state(optimizer)
    if not optimizer.built or (is_harmless and len(arrays) <= len(optimizer.variables)):
        keras.optimizers.Optimizer.set_weights(optimizer, arrays)
    elif not _load_namesakes(optimizer, arrays):
        raise InvalidArgumentError(
            f"these {len(arrays)} arrays are not the whole state of such an optimizer; that of a "
            "paramd optimizer is not in `variables`, so copy it with save_weights and load_weights"
        )


def _has_state(optimizer: "Optimizer") -> bool:
    """Whether there is more to it than the count and the rate."""
    rule = optimizer._rule()
    has_slots = rule.namesake is None or rule.namesake.slots or "average" in rule.keys
    return bool(has_slots or rule.batches_per_step > 1)


def _kind(optimizer: "Optimizer") -> str:
    rule = optimizer._rule()
    slots = rule.namesake.slots if rule.namesake else [rule.keys["type"], rule.keys.get("amsbound")]
    average = rule.keys.get("average", "none")
    return json.dumps([slots, average, rule.batches_per_step, len(optimizer.variables)])


def _load_ours(optimizer: "Optimizer", store: Mapping[str, Any]) -> bool:
    saved, run = Saved.read(store), optimizer._run
    if not _has_state(optimizer):
        saved.tensors = []
    if saved.kind != _kind(optimizer):
        reason = "the file has the state of another kind of optimizer"
    elif not optimizer.built and _has_state(optimizer):
        reason = _UNBUILT
    elif len(saved.tensors) not in (0, len(optimizer._trainable_variables)):
        reason = "the file has the state of another number of variables"
    else:
        load(optimizer, saved)
        if len(optimizer.variables) > 1:
            optimizer._learning_rate.assign(store["1"])
        return True
    _warn_of_skipping(optimizer, reason)
    if run.link is None and run.held is None:
        # The file's weights still count, even against a job that is further on.
        start = int(optimizer._settings.launch.get("start_step", 0))
        load(optimizer, Saved(start, first_step=start))
    return False


def _load_namesakes(optimizer: "Optimizer", arrays: Sequence[NDArray[Any]]) -> bool:
    """Takes the variables of Keras's own optimizer, if that is what they are."""
    own, size = len(optimizer.variables), len(optimizer._trainable_variables)
    if len(arrays) <= own:
        return False
    saved = Saved.from_keras(int(arrays[0]), arrays[own:], optimizer._rule(), size)
    if saved is not None:
        load(optimizer, saved)
        if own > 1:
            optimizer._learning_rate.assign(arrays[1])
    return saved is not None


def _warn_of_skipping(optimizer: "Optimizer", reason: str) -> None:
    message = f"Skipping variable loading for optimizer {optimizer.name!r}: {reason}"
    warnings.warn(message, stacklevel=2)
