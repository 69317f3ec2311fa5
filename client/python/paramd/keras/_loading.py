"""Saves an optimizer's state, and loads it wherever Keras's optimizer would load its own."""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
from numpy.typing import NDArray

from paramd.errors import Error, InvalidArgumentError
from paramd.keras._saved import HEADER, Saved, checksums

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
            state = (run.held or run.read_state()).fixed(for_good=True)
            saved = dataclasses.replace(state, kind=_kind(optimizer), checksums=[])
            if (count := int(optimizer._iterations)) != run.counter.marked():  # It was assigned.
                saved.step, saved.batches = divmod(count, optimizer._batches_per_step)
            return saved
    except Error as error:  # The weights are worth saving all the more.
        problem = str(error)
    warnings.warn(f"the weights are saved without the optimizer's state: {problem}", stacklevel=2)
    return None


def save_apart(optimizer: "Optimizer", store: dict[str, Any]) -> None:
    """For a `tf.train.Checkpoint`, which may leave the model out."""
    if (saved := save(optimizer)) is not None:
        if optimizer.built:
            saved.checksums = checksums(optimizer._run.replica.weights().values())
        saved.write(store)


def load_apart(optimizer: "Optimizer", store: Mapping[str, Any]) -> None:
    if HEADER in store:
        load(optimizer, Saved.read(store))


def load(optimizer: "Optimizer", saved: Saved) -> None:
    optimizer._run.load(saved)
    optimizer._run.counter.assign(optimizer._run.count(optimizer._rule()))


def load_store(optimizer: "Optimizer", store: Mapping[str, Any]) -> bool:
    """False if the state was skipped."""
    keys, own, run = set(store.keys()), len(optimizer._variables), optimizer._run
    if HEADER in keys:
        return _load_ours(optimizer, store)
    if len(keys) == own and (run.link is None or not optimizer._rule().has_state):
        for index, variable in enumerate(optimizer._variables):
            variable.assign(store[str(index)])
        if run.link is None and optimizer._rule().has_state:
            run.first_step = int(optimizer.iterations)
        return True
    if optimizer.built and _load_builtin(optimizer, [store[str(i)] for i in range(len(keys))]):
        return True
    reason = "the file does not have the state of such an optimizer"
    _warn_of_skipping(optimizer, reason if optimizer.built else _UNBUILT)
    return False


def set_weights(optimizer: "Optimizer", arrays: Sequence[NDArray[Any]]) -> None:
    keeps_count = not arrays or int(arrays[0]) == int(optimizer._iterations)
    is_harmless = keeps_count or not optimizer._rule().has_state
    if not optimizer.built or (is_harmless and len(arrays) <= len(optimizer.variables)):
        keras.optimizers.Optimizer.set_weights(optimizer, arrays)
    elif not _load_builtin(optimizer, arrays):
        raise InvalidArgumentError(
            f"these {len(arrays)} arrays are not the whole state of such an optimizer; that of a "
            "paramd optimizer is not in `variables`, so copy it with save_weights and load_weights"
        )


def _kind(optimizer: "Optimizer") -> str:
    rule = optimizer._rule()
    slots = rule.builtin.slots if rule.builtin else [rule.keys["type"], rule.keys.get("amsbound")]
    average = rule.keys.get("average", "none")
    return json.dumps([slots, average, rule.batches_per_step, len(optimizer._variables)])


def _load_ours(optimizer: "Optimizer", store: Mapping[str, Any]) -> bool:
    saved, run = Saved.read(store), optimizer._run
    count = len(optimizer._trainable_variables)
    # A table has the ages of its rows and its candidates under any rule.
    saved.is_dispensable = not optimizer._rule().has_state
    if saved.is_dispensable and not saved.has_tables:
        saved.tensors = []
    if saved.kind != _kind(optimizer):
        reason = "the file has the state of another kind of optimizer"
    elif not optimizer.built and optimizer._rule().has_state:
        reason = _UNBUILT
    elif not saved.is_dispensable and len(saved.tensors) not in (0, count):
        reason = "the file has the state of another number of variables"
    else:
        load(optimizer, saved)
        if len(optimizer._variables) > 1:
            optimizer._learning_rate.assign(store["1"])
        return True
    _warn_of_skipping(optimizer, reason)
    if run.link is None and run.held is None:
        # The file's weights still count, even against a job that is further on.
        start = int(optimizer._settings.launch.get("start_step", 0))
        load(optimizer, Saved(start, first_step=start))
    return False


def _load_builtin(optimizer: "Optimizer", arrays: Sequence[NDArray[Any]]) -> bool:
    """Takes the variables of Keras's own optimizer, if that is what they are."""
    own, size = len(optimizer._variables), len(optimizer._trainable_variables)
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
