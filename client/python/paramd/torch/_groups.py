"""Keeps the server's groups in step with an optimizer's `param_groups`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paramd import _config
from paramd._arguments import number
from paramd._config import Typed
from paramd.errors import FailedPreconditionError
from paramd.job import Job

# A group may set these although the optimizer does not. Its other keys are the user's own.
_SHARED_KEYS = (
    *("clipvalue", "clipnorm", "global_clipnorm", "exclude_from_weight_decay"),
    *("average", "ema_momentum", "ema_overwrite_frequency", "max_decay"),
    *("maximize", "decoupled", "decoupled_weight_decay", "decay", "variant", "double_decay"),
)


@dataclass
class _Group:
    name: str
    schedule: Typed | None
    # What its "lr" is unless the program has changed it.
    rate: float
    # The keys but "lr" that the server is known to have.
    keys: str | None
    # Whether the program has ever set the rate.
    sets_rate: bool = False


class Groups:
    def __init__(
        self,
        rule: str,
        param_groups: Sequence[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        schedule: Typed | None,
    ) -> None:
        self._rule = rule
        self._key_names = [key for key in dict.fromkeys([*defaults, *_SHARED_KEYS]) if key != "lr"]
        self._groups: dict[int, _Group] = {}
        for i, group in enumerate(param_groups):
            if not group["params"]:
                continue
            name = group.get("name") if self._groups else "default"
            if not isinstance(name, str) or any(name == one.name for one in self._groups.values()):
                name = f"group-{i}"
            keys = _config.to_json("optimizer", self._keys(group))
            rate = number("lr", group["lr"])
            self._groups[i] = _Group(name, group.get("schedule", schedule), rate, keys)

    def job_arguments(
        self, param_groups: Sequence[Mapping[str, Any]], names: Mapping[int, str]
    ) -> dict[str, Any]:
        """For `open_job`. `names` has each parameter's name on the server, by its `id`."""
        first, *others = (
            {
                "name": group.name,
                "match": "^(?:{})$".format(
                    "|".join(sorted(re.escape(names[id(p)]) for p in param_groups[i]["params"]))
                ),
                "optimizer": {"type": self._rule, "lr": group.rate, **self._keys(param_groups[i])},
                "schedule": group.schedule or {},
            }
            for i, group in self._groups.items()
        )
        return {"optimizer": first["optimizer"], "schedule": first["schedule"], "groups": others}

    def follow(self, job: Job, param_groups: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Sends the keys that have changed, and returns the rates that the push must carry."""
        rates = {}
        for i, group in self._groups.items():
            rate = number("lr", param_groups[i]["lr"])
            group.sets_rate |= rate != group.rate or "initial_lr" in param_groups[i]
            if group.sets_rate and group.schedule:
                group.sets_rate = False
                raise FailedPreconditionError(
                    f"the rate of parameter group {i} follows the server's schedule, but an "
                    "lr_scheduler or the program sets it too; use one or the other"
                )
            if group.sets_rate:
                rates[group.name] = rate
            keys = self._keys(param_groups[i])
            if (text := _config.to_json("optimizer", keys)) != group.keys:
                job.configure(group=group.name, optimizer=keys)
                group.keys = text
        return rates

    def show_rates(
        self, param_groups: Sequence[dict[str, Any]], rates: Mapping[str, float] | None = None
    ) -> None:
        """Writes the rates of the server's schedules where programs look for them."""
        for i, group in self._groups.items():
            if group.schedule:
                param_groups[i]["lr"] = group.rate = (rates or {}).get(group.name, group.rate)

    def forget_server(self) -> None:
        """For a job that an earlier run may have changed, or whose changes a recovery undid."""
        for group in self._groups.values():
            group.keys = None

    def _keys(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {key: group[key] for key in self._key_names if key in group}
