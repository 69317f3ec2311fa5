"""A job's optimizer state as arrays, and a table's initial rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramd import _arrays, _config, _core
from paramd._arguments import integer
from paramd._arrays import Floats, Ids
from paramd._config import Typed
from paramd.errors import InvalidArgumentError

State: TypeAlias = dict[str, NDArray[Any]]
_Counts: TypeAlias = tuple[Ids, Ids, Ids]
_Slots: TypeAlias = list[tuple[str, Floats]]

_COUNTS = ("ids", "updates", "idle")
_CANDIDATES = tuple(f"candidate_{key}" for key in _COUNTS)


@dataclass
class OptimizerState:
    """All that a job keeps of one step besides its weights."""

    step: int | None
    """If None, loading leaves the step and the schedules as they are."""
    schedules: str = ""
    """Opaque text. If empty, loading keeps the job's, without what they did after `step`."""
    tensors: dict[str, State] = field(default_factory=dict)
    """By name: "updates", and an array for each slot, such as "exp_avg"."""
    tables: dict[str, State] = field(default_factory=dict)
    """The same for each of "ids", with "idle". A table that admits has "candidate_ids" too."""


def initial_rows(init: Typed, dim: int, ids: ArrayLike) -> Floats:
    """What a table with this init reads as where it holds no row. The init needs its "key"."""
    keys, width = _arrays.ids("the init", ids), integer("dim", dim)
    rows = np.empty((*keys.shape, max(width, 0)), np.float32)
    _core.initial_rows(_config.to_json("init", init), width, keys, rows)
    return rows


def state_from_core(core: tuple[Any, ...]) -> OptimizerState:
    step, schedules, tensors, tables = core
    state = OptimizerState(step, schedules)
    for name, updates, slots in tensors:
        state.tensors[name] = {"updates": np.array(updates, np.int64)} | _shaped(slots)
    for name, rows, slots, candidates in tables:
        state.tables[name] = dict(zip(_COUNTS, rows, strict=True)) | _shaped(slots)
        if candidates is not None:
            state.tables[name].update(zip(_CANDIDATES, candidates, strict=True))
    return state


def tensor_for_core(name: str, state: Mapping[str, ArrayLike]) -> tuple[str, int, _Slots]:
    slots = _slots(name, state, ("updates",))
    if slots and "updates" not in state:
        raise InvalidArgumentError(f"the state of {name!r} lacks 'updates'")
    updates = _counts(name, "updates", state.get("updates", 0))
    if updates.size != 1:
        raise InvalidArgumentError(f"'updates' of {name!r} must be one number")
    return name, updates.item(), slots


def table_for_core(
    name: str, state: Mapping[str, ArrayLike]
) -> tuple[str, _Counts, _Slots, _Counts]:
    slots = _slots(name, state, _COUNTS + _CANDIDATES)
    return name, _row_counts(name, state, _COUNTS), slots, _row_counts(name, state, _CANDIDATES)


def _shaped(slots: list[tuple[str, list[int], Floats]]) -> State:
    return {slot: values.reshape(shape) for slot, shape, values in slots}


def _slots(name: str, state: Mapping[str, ArrayLike], others: tuple[str, ...]) -> _Slots:
    if state is None:
        raise InvalidArgumentError(f"the state of {name!r} must be a dict, not None")
    return [
        (key, _arrays.floats(f"{key} of {name}", value))
        for key, value in _arrays.named(f"the state of {name!r}", state)
        if key not in others
    ]


def _counts(name: str, key: str, value: ArrayLike) -> Ids:
    """Whole floats will do, since that is how PyTorch counts steps."""
    try:
        array = np.asarray(value)
        with np.errstate(invalid="ignore"):
            whole = array.astype(np.int64, order="C")
        if array.dtype.kind in "iuf" and np.array_equal(whole, array):
            return whole
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgumentError(f"{key!r} of {name!r} must be whole numbers")


def _row_counts(name: str, state: Mapping[str, ArrayLike], keys: tuple[str, ...]) -> _Counts:
    if any(key in state for key in keys) and not all(key in state for key in keys[:2]):
        raise InvalidArgumentError(f"the state of {name!r} needs {keys[0]!r} and {keys[1]!r}")
    ids = _arrays.ids(name, state.get(keys[0], ())).ravel()
    updates, idle = (_counts(name, key, state.get(key, 0)) for key in keys[1:])

    def for_each_id(counts: Ids) -> Ids:
        return counts if counts.ndim else np.full(ids.size, counts)

    return ids, for_each_id(updates), for_each_id(idle)
