"""The rules that a job applies, and where their state differs from the frameworks'."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paramd.results import JobStatus
from paramd.state import State


def rule_of_group(status: JobStatus, group: str) -> dict[str, Any]:
    named = {one["name"]: one["optimizer"] for one in status.config.get("groups", ())}
    rule: dict[str, Any] = named.get(group, status.config["optimizer"])
    return rule


def rule_of(status: JobStatus, name: str) -> dict[str, Any]:
    """That of a tensor or a table."""
    return rule_of_group(status, (status.tensors.get(name) or status.tables[name]).group)


def lacks_initial_sum(state: State) -> bool:
    """A job adds Adagrad's at the first update. The frameworks hold it from the start."""
    return "sum" in state and not state["updates"].all()


def with_initial_sum(state: State, rule: Mapping[str, Any], sign: int = 1) -> State:
    """A tensor's or some rows' state as a framework has it, or with a `sign` of -1 as a job has."""
    initial = rule.get("initial_accumulator_value", 0)
    if not initial or not lacks_initial_sum(state):
        return state
    sums, is_fresh = state["sum"].copy(), state["updates"] == 0
    sums[is_fresh] = np.maximum(sums[is_fresh] + np.float32(sign * initial), 0)
    return state | {"sum": sums}
