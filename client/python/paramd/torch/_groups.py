"""Keeps the server's groups in step with an optimizer's `param_groups`."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from torch import Tensor

from paramd import _config
from paramd._adapter.rules import rule_of_group
from paramd._arguments import number
from paramd._config import Typed
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.job import Job

# In a state dict, the first group has the job's step and schedules under this key.
JOB_KEY = "paramd"

# Those of every rule.
_SHARED_KEYS = (
    *("clipvalue", "clipnorm", "global_clipnorm", "exclude_from_weight_decay"),
    *("average", "ema_momentum", "ema_overwrite_frequency", "max_decay", "maximize"),
)
# A group may get these later although the optimizer was not given them.
_OPTIONAL_KEYS = ("decoupled", "decoupled_weight_decay", "decay", "variant", "double_decay")
_IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")
# PyTorch's own, its schedulers', and those that describe the group and not its rule.
_OTHER_KEYS = {
    *("params", "param_names", *_IMPLEMENTATION_KEYS),
    *("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"),
    *("lr", "name", "type", "schedule", JOB_KEY),
}

# What decides a group's rate: its "lr", the job's own constant rate, or the job's schedule.
RateSource: TypeAlias = Literal["program", "job", "schedule"]
# With the "lr" that the group has unless the program has changed it.
SavedRate: TypeAlias = tuple[RateSource, float]


@dataclass
class _Group:
    """One parameter group, as the server has it."""

    name: str
    rule: str
    has_own_rule: bool
    parameters: list[Tensor]
    # What the job cannot change, as the group gave it.
    fixed: dict[str, Any]
    schedule: Typed | None
    source: RateSource
    # What its "lr" is unless the program has changed it.
    rate: float
    key_names: list[str]
    # The keys but "lr" that the server is known to have.
    keys: str | None = None

    def values(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {key: group[key] for key in self.key_names if key in group}


def _spelling(rule: object) -> str:
    return re.sub(r"[ _-]", "", str(rule)).lower()


def _fixed(group: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": group.get("type"), "schedule": group.get("schedule")}


class Groups:
    """An optimizer's groups. `given` are as the program gave them, without the `defaults`."""

    def __init__(
        self,
        rule: str,
        given: Sequence[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        schedule: Typed | None,
    ) -> None:
        self._count = len(given)
        self._rule_keys = [key for key in defaults if key not in _OTHER_KEYS]
        self._groups: dict[int, _Group] = {}
        self._first_keys: dict[int, dict[str, Any]] = {}
        for i, own in enumerate(given):
            if not own["params"]:
                continue
            group = {**defaults, **own}
            name = group.get("name") if self._groups else "default"
            if not isinstance(name, str) or any(name == one.name for one in self._groups.values()):
                name = f"group-{i}"
            has_own_rule = _spelling(group.get("type") or rule) != _spelling(rule)
            # All that it was given, so that the server refuses those that it does not know.
            key_names = [key for key in (own if has_own_rule else group) if key not in _OTHER_KEYS]
            key_names += [*_SHARED_KEYS, *(k for k in _OPTIONAL_KEYS if k not in group)]
            followed = group.get("schedule", schedule)
            self._groups[i] = made = _Group(
                name,
                group.get("type") or rule,
                has_own_rule,
                list(group["params"]),
                _fixed(group),
                followed,
                "schedule" if followed else "job",
                number("lr", group["lr"]),
                list(dict.fromkeys(key_names)),
            )
            self._first_keys[i] = made.values(group)
            made.keys = _config.to_json(f"parameter group {i}", self._first_keys[i])

    def job_arguments(self, names: Mapping[int, str]) -> dict[str, Any]:
        """For `open_job`. `names` has each parameter's name on the server, by its `id`."""
        first, *others = (
            {
                "name": group.name,
                "match": "^(?:{})$".format(
                    "|".join(sorted(re.escape(names[id(p)]) for p in group.parameters))
                ),
                "optimizer": {"type": group.rule, "lr": group.rate, **self._first_keys[i]},
                "schedule": group.schedule or {},
            }
            for i, group in self._groups.items()
        )
        return {"optimizer": first["optimizer"], "schedule": first["schedule"], "groups": others}

    def join(self, job: Job, param_groups: Sequence[dict[str, Any]], *, is_copy: bool) -> None:
        """A group with a rule of its own shows that rule's defaults, and follows their changes."""
        status = job.describe()
        for i, group in self._groups.items():
            if not group.has_own_rule:
                continue
            keys = dict(rule_of_group(status, group.name))
            if betas := [keys[beta] for beta in ("beta1", "beta2", "beta3") if beta in keys]:
                keys["betas"] = tuple(betas)
            for key in (keys.keys() & self._rule_keys) - set(group.key_names):
                group.key_names.append(key)
                if not is_copy:
                    param_groups[i][key] = keys[key]
        if not job.created:
            self.forget_server()
        if not is_copy:
            self.show_rates(param_groups, status.rates)

    def follow(self, job: Job, param_groups: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Sends the keys that have changed, and returns the rates that the push must carry."""
        self._check_unchanged(param_groups)
        rates = {}
        for i, group in self._groups.items():
            if self._sets_rate(group, param_groups[i]):
                if group.source == "schedule":
                    raise FailedPreconditionError(
                        f"the rate of parameter group {i} follows the server's schedule, but an "
                        "lr_scheduler or the program sets it too; use one or the other"
                    )
                group.source = "program"
                rates[group.name] = number("lr", param_groups[i]["lr"])
        self.send_keys(job, param_groups)
        return rates

    def send_keys(self, job: Job, param_groups: Sequence[Mapping[str, Any]]) -> None:
        for i, group in self._groups.items():
            keys = group.values(param_groups[i])
            if (text := _config.to_json("optimizer", keys)) != group.keys:
                job.configure(group=group.name, optimizer=keys)
                group.keys = text

    def show_rates(
        self, param_groups: Sequence[dict[str, Any]], rates: Mapping[str, float]
    ) -> None:
        """Writes the rates of the server's schedules where programs look for them."""
        for i, group in self._groups.items():
            if group.source == "schedule":
                param_groups[i]["lr"] = group.rate = rates.get(group.name, group.rate)

    def forget_server(self) -> None:
        """For a job that an earlier run may have changed, or whose changes a recovery undid."""
        for group in self._groups.values():
            group.keys = None

    def saved_rates(self) -> list[SavedRate]:
        return [(group.source, group.rate) for group in self._groups.values()]

    def merged(
        self,
        param_groups: Sequence[Mapping[str, Any]],
        saved: Sequence[Mapping[str, Any]],
        *,
        is_ours: bool,
    ) -> list[dict[str, Any]]:
        """The groups of a state dict, with what only this optimizer has. Fails unless they fit."""
        if [len(g["params"]) for g in saved] != [len(g["params"]) for g in param_groups]:
            raise InvalidArgumentError(
                f"the state dict has groups of {[len(g['params']) for g in saved]} parameters, but "
                f"the optimizer has {[len(g['params']) for g in param_groups]}"
            )
        merged = []
        for i, (present, loaded) in enumerate(zip(param_groups, saved, strict=True)):
            kept = ("params", "param_names", "name", "type", "schedule", *_IMPLEMENTATION_KEYS)
            own = {key: present[key] for key in kept if key in present}
            settings = {k: v for k, v in loaded.items() if k not in (*kept, JOB_KEY)}
            if (group := self._groups.get(i)) is not None:
                self._check_same_rule(i, group, loaded)
                settings = group.values(present) | settings
                if group.rule == "adamw" and not is_ours:  # As PyTorch's AdamW does.
                    settings.pop("decoupled_weight_decay", None)
            merged.append(settings | own)
        return merged

    def adopt_rates(
        self, param_groups: Sequence[dict[str, Any]], rates: Sequence[SavedRate] | None
    ) -> None:
        """After a load. Without `rates` the job has kept its own schedules."""
        for n, (i, group) in enumerate(self._groups.items()):
            if rates is not None:
                group.source, group.rate = rates[n]
            elif group.source == "schedule":
                param_groups[i].pop("initial_lr", None)
                group.rate = number("lr", param_groups[i]["lr"])
            else:
                group.source = "program"

    def _sets_rate(self, group: _Group, given: Mapping[str, Any]) -> bool:
        is_set = group.source == "program" or "initial_lr" in given
        return is_set or number("lr", given["lr"]) != group.rate

    def _check_same_rule(self, i: int, group: _Group, loaded: Mapping[str, Any]) -> None:
        optional = {*_SHARED_KEYS, *_OPTIONAL_KEYS}
        lacking = [key for key in self._rule_keys if key not in loaded and key not in optional]
        is_retyped = _spelling(loaded.get("type") or "") != _spelling(group.fixed["type"] or "")
        if lacking or (is_retyped and (group.has_own_rule or loaded.get("type"))):
            raise InvalidArgumentError(
                f"group {i} of the state dict is not one of {group.rule!r}: it "
                + (f"has no {lacking[0]!r}" if lacking else f"has the type {loaded.get('type')!r}")
            )

    def _check_unchanged(self, param_groups: Sequence[Mapping[str, Any]]) -> None:
        is_same = len(param_groups) == self._count
        for i, given in enumerate(param_groups if is_same else ()):
            group = self._groups.get(i)
            listed = group.parameters if group else []
            is_same &= len(listed) == len(given["params"])
            is_same &= all(map(operator.is_, listed, given["params"]))
            if group and _fixed(given) != group.fixed:
                raise FailedPreconditionError(
                    f"the 'type' and 'schedule' of parameter group {i} cannot be changed here; "
                    "optimizer.job.configure changes a schedule"
                )
        if not is_same:
            raise FailedPreconditionError(FIXED_GROUPS)


FIXED_GROUPS = (
    "a job's groups are fixed when it is created; give the optimizer all of their parameters, with "
    "requires_grad=False for those that are to start later"
)
