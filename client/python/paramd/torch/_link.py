"""An optimizer's open job, and the way between that job and the optimizer's state dict."""

import copy
import dataclasses
import json
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn

from paramd._adapter.launch import address_text
from paramd._arrays import Floats, Ids
from paramd._config import Typed
from paramd.errors import InvalidArgumentError
from paramd.results import PushResult
from paramd.torch._groups import JOB_KEY, Groups
from paramd.torch._job_state import Entry, JobState, Saved
from paramd.torch._live_state import LiveState
from paramd.torch._replica import Replica

ParamGroups: TypeAlias = Sequence[dict[str, Any]]
State: TypeAlias = MutableMapping[Any, Any]

# They say how a run begins, and a copy goes on from its state.
_STARTING_KEYS = ("if_exists", "run_id", "from_checkpoint", "from_weights")


@dataclass(frozen=True)
class Recipe:
    """An optimizer's arguments. A copy opens its job with them, so that the two agree."""

    rule: str
    groups: list[dict[str, Any]]
    defaults: dict[str, Any]
    schedule: Typed | None
    model: nn.Module | None
    launch: dict[str, Any]

    def for_copy(self) -> "Recipe":
        launch = {key: value for key, value in self.launch.items() if key not in _STARTING_KEYS}
        launch["address"] = address_text(launch["address"])
        return dataclasses.replace(self, launch=launch)


def _is_of_pytorch(group: Mapping[str, Any], state: Mapping[Any, Any]) -> bool:
    """Version 0.1.0 saved the groups alone, and then the job's state is to stay."""
    return bool(state) or {"foreach", "maximize"} <= group.keys()


class Link:
    """Ties together the weights, the groups and the state of one optimizer's open job."""

    def __init__(
        self, recipe: Recipe, param_groups: ParamGroups, place: Mapping[str, Any], *, is_copy: bool
    ) -> None:
        parameters: dict[str, Tensor] = {}
        for group in recipe.groups:
            parameters.update(zip(group["param_names"], group["params"], strict=True))
        launch = {**place, **recipe.launch}
        # A copy trains apart from its original.
        if is_copy and any(one.worker.job.name == launch["job"] for one in Replica.all_open()):
            launch["job"] = None
        self.replica = replica = Replica(parameters, recipe.model, sparse_as_tables=True)
        self.groups = Groups(recipe.rule, recipe.groups, recipe.defaults, recipe.schedule)
        self._names = replica.names()
        replica.open(launch, **self.groups.job_arguments(self._names))
        self.groups.join(replica.worker.job, param_groups, is_copy=is_copy)
        self.job_state = JobState(replica)
        self.live_state = LiveState(self.job_state, replica.dense, replica.tables.parameters)

    def send_changes(self, state: State, *, before_push: bool = False) -> bool:
        """Returns False if they must wait with a state that was loaded."""
        if self.replica.is_closed:
            return True
        self.live_state.send_changes(state)
        if is_applied := self.job_state.apply_pending(is_stepping=before_push):
            self.replica.send_edits(before_push=before_push)
        return is_applied

    def push(
        self,
        param_groups: ParamGroups,
        dense: Mapping[str, Floats],
        sparse: Mapping[str, tuple[Ids, Floats]],
        **options: Any,
    ) -> None:
        def note(result: PushResult) -> None:
            self.groups.show_rates(param_groups, result.rates)
            if self.replica.worker.has_lost_pushes:
                self.groups.forget_server()

        options["frozen_tables"] = [n for n in self.replica.tables.frozen() if n not in sparse]
        if self.replica.pipeline is None:
            note(self.replica.push(dense, sparse, options)[0])
        else:
            self.replica.pipeline.push(dense, sparse, options, note)

    def save(self, param_groups: ParamGroups, state: State) -> tuple[State, dict[str, Any]]:
        """`state` with the job's in it, and what belongs to no one parameter."""
        if not self.replica.is_closed:
            self.replica.flush()
            self.live_state.send_changes(state)
        saved, extras = self.job_state.save(), self.live_state.extras(state)
        whole = {key: value for key, value in state.items() if id(key) not in self._names}
        for parameter in (p for group in param_groups for p in group["params"]):
            name = self._names[id(parameter)]
            whole[parameter] = saved.entries[name] | extras.get(name, {})
        return whole, saved.summary() | {"rates": self.groups.saved_rates()}

    def load(
        self,
        param_groups: ParamGroups,
        state: State,
        saved_groups: ParamGroups,
        saved_state: Mapping[Any, Any],
    ) -> None:
        """Parameters are matched by their places, as in PyTorch."""
        self.replica.flush()
        summary = saved_groups[0].get(JOB_KEY) if saved_groups else None
        # PyTorch's optimizers add this key to what they load, and pass the summary on, outdated.
        if summary and "foreach" in saved_groups[0].keys() - param_groups[0].keys():
            summary = None
        merged = self.groups.merged(param_groups, saved_groups, is_ours=bool(summary))
        parameters = {
            key: parameter
            for saved, present in zip(saved_groups, param_groups, strict=True)
            for key, parameter in zip(saved["params"], present["params"], strict=True)
        }
        if summary or _is_of_pytorch(saved_groups[0], saved_state):
            entries = {parameters.get(key, key): entry for key, entry in saved_state.items()}
            rates = self._load(merged, state, entries, json.loads(summary) if summary else {})
        else:
            rates = None
        for present, loaded in zip(param_groups, merged, strict=True):
            present.clear()
            present.update(loaded)
        param_groups[0][JOB_KEY] = ""
        self.groups.adopt_rates(param_groups, rates)

    def load_copy(self, param_groups: ParamGroups, state: State) -> None:
        """The program may have changed the copy's weights, state and settings since it was made."""
        summary = json.loads(param_groups[0][JOB_KEY]) | {"weights": None}
        rates = self._load(param_groups, state, dict(state), summary, is_copy=True)
        param_groups[0][JOB_KEY] = ""
        self.groups.adopt_rates(param_groups, rates)

    def _load(
        self,
        groups: ParamGroups,
        state: State,
        loaded: Mapping[Any, Any],
        summary: dict[str, Any],
        *,
        is_copy: bool = False,
    ) -> Any:
        """Returns where the groups' rates come from, if the state says so."""
        rates = summary.pop("rates", None)
        saved, extras = Saved({}, **summary), dict[str, Entry]()
        for parameter in (p for group in groups for p in group["params"]):
            name = self._names[id(parameter)]
            entry = loaded.get(parameter)
            if summary and entry is not None and not entry:
                raise InvalidArgumentError(
                    f"the state dict has lost the state of {name!r}, as "
                    "flatten_optimizer_state_dict does to an embedding's"
                )
            saved.entries[name], extras[name] = self.live_state.split(name, entry or {})
        if not summary:
            counts = [int(entry["step"]) for entry in saved.entries.values() if "step" in entry]
            saved.step = max(counts, default=None if any(saved.entries.values()) else 0)

        if not self.job_state.is_present(saved):
            self.job_state.check(saved)
            job = self.replica.worker.job
            # Neither a look at a copy nor an evaluation may take a job back.
            awaits_step = (is_copy and not job.created) or self.replica.may_only_evaluate()
            if not awaits_step:
                self.groups.send_keys(job, groups)
            self.job_state.load(saved, awaits_step=awaits_step)
        self.live_state.forget()
        state.clear()
        state.update({key: value for key, value in loaded.items() if id(key) not in self._names})
        state.update(self.live_state.views(copy.deepcopy(extras)))
        return rates
