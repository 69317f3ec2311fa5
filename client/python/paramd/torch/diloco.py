"""DiLoCo (arXiv:2311.08105): many local steps for each exchange with the server."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from paramd._adapter.launch import split_options
from paramd._adapter.rendezvous import place_in_process_group
from paramd._arguments import integer
from paramd._config import Typed
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.results import PushResult
from paramd.torch import _overflows
from paramd.torch._groups import FIXED_GROUPS, JOB_KEY
from paramd.torch._hooks import JobHook
from paramd.torch._job_state import JobState, Saved
from paramd.torch._names import named_groups
from paramd.torch._replica import Replica
from paramd.torch._staging import to_array
from paramd.torch._watch import have_same_bits
from paramd.torch.optimizer import Optimizer

_PAPER_OUTER = {"type": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}


class DiLoCo:
    """After every `inner_steps` steps of `inner`, pushes how far the weights have moved as the
    gradient of an outer optimizer on the server, and loads the result. The loop does not change:

        inner = torch.optim.AdamW(model.parameters(), lr=4e-4)
        diloco = paramd.torch.DiLoCo(model, inner, inner_steps=500, job="run-1", world_size=4)

    Args:
        inner: Any local optimizer. Its state stays on this worker, from round to round. Its state
            dict gets the outer optimizer's state and the place in the round.
        outer: The server's optimizer. The default is the paper's: SGD at 0.7 with Nesterov
            momentum of 0.9.
        options: `address`, `job`, `schedule` and the rest, as for `Optimizer`. A step of the job
            is one round.
    """

    def __init__(
        self,
        model: nn.Module,
        inner: torch.optim.Optimizer,
        inner_steps: int,
        *,
        outer: Typed | None = None,
        **options: Any,
    ) -> None:
        self.inner_steps = integer("inner_steps", inner_steps)
        if self.inner_steps < 1:
            raise InvalidArgumentError(f"inner_steps must be at least 1, but is {inner_steps}")
        if isinstance(inner, Optimizer):
            raise InvalidArgumentError("the inner optimizer must be a local one")
        launch, unknown = split_options(place_in_process_group() | options)
        if unknown:
            raise InvalidArgumentError(
                f"DiLoCo has no option {next(iter(unknown))!r}; keys of the rule go in outer="
            )
        if isinstance(earlier := inner.param_groups[0].get(JOB_KEY), _Mark):
            earlier.diloco.close()
        (group,), found = named_groups([p for g in inner.param_groups for p in g["params"]], model)
        parameters = dict(zip(group["param_names"], group["params"], strict=True))
        self._replica = replica = Replica(parameters, found, sparse_as_tables=False)
        if tables := replica.tables.parameters:
            raise InvalidArgumentError(
                f"a local optimizer cannot train {next(iter(tables))!r}, whose rows are on the "
                "server; give it an optimizer of paramd.torch"
            )
        replica.open(
            launch, optimizer=_PAPER_OUTER if outer is None else outer, needs_world_size=True
        )
        replica.register(self._send_edits)
        self.client = replica.worker.client
        self.last_result: PushResult | None = None
        """Of the latest round."""
        self.local_steps = 0
        """Since then, counting those that GradScaler skipped."""
        self._inner = inner
        self._group_sizes = [len(group["params"]) for group in inner.param_groups]
        self._job_state = JobState(replica)
        self._loads = _Loads(replica)
        self._incoming: tuple[Saved, int, list[str]] | None = None
        # The inner optimizer may have been loaded or unpickled already.
        if isinstance(earlier, Mapping):
            self._check_state(inner, {"param_groups": inner.param_groups})
        self._load_state(inner)
        _overflows.listen(inner, self._count_overflow)
        self._hooks = [
            inner.register_step_pre_hook(self._before_step),
            inner.register_step_post_hook(self._count_step),
            inner.register_state_dict_post_hook(self._add_state),
            inner.register_load_state_dict_pre_hook(self._check_state),
            inner.register_load_state_dict_post_hook(self._load_state),
            *(module.register_load_state_dict_pre_hook(self._loads) for module in model.modules()),
        ]

    @property
    def job(self) -> Job:
        self._job_state.apply_pending()
        return self._replica.worker.job

    def sync(self, *, weight: float | None = None, bookmark: bytes | None = None) -> PushResult:
        """Ends the round now. `weight` and `bookmark` are those of `Job.push`."""
        replica = self._replica
        self._send_edits(before_push=True)
        moved = {}
        for name, parameter in replica.dense.items() if self.local_steps else ():
            # As the model had them, or the rounding to its type would count as movement.
            difference = to_array(replica.parameters.as_read(name)) - to_array(parameter)
            # One that is frozen now may not have been for the whole round.
            if parameter.requires_grad or difference.any():
                moved[name] = difference
        self.last_result, _ = replica.push(moved, {}, {"weight": weight, "bookmark": bookmark})
        self._begin_round()
        return self.last_result

    def assign_weights(self) -> None:
        """Overwrites the job's weights with the model's, and begins a new round."""
        self._job_state.apply_pending(is_stepping=True)
        self._replica.assign()
        self._begin_round()

    def pull_weights(self) -> None:
        """Loads the job's present weights into the model, and begins a new round."""
        self._job_state.drop_pending()
        self._replica.pull()
        self._begin_round()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, which has this one's state in it."""
        state = self._inner.state_dict()
        if self._replica.is_closed:
            self._add_state(self._inner, state)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)

    def close(self) -> None:
        """Leaves the job. Steps since the last round stay on this worker."""
        for hook in self._hooks:
            hook.remove()
        if self._hooks:
            self._inner.param_groups[0].pop(JOB_KEY, None)
        self._hooks = []
        _overflows.stop_listening(self._inner)
        self._replica.close(
            self._send_edits,
            functools.partial(self._job_state.save_before_closing, with_weights=True),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "pickle the model and the inner optimizer, which has this one's state, and make a "
            "DiLoCo of them again"
        )

    def _begin_round(self, local_steps: int = 0) -> None:
        self.local_steps = local_steps
        self._replica.moving = set(self._replica.dense) if local_steps else set()
        self._loads.forget()

    def _send_edits(self, *, before_push: bool = False) -> None:
        """Within a round only a load is an edit. Any other change is part of the round's move."""
        if not self._job_state.apply_pending(is_stepping=before_push):
            return
        moving = self._replica.moving
        loaded = self._loads.changed()
        moving -= loaded
        try:
            self._replica.send_edits(before_push=before_push)
        finally:
            moving |= loaded
        self._loads.forget()

    def _before_step(self, *hook_arguments: object) -> None:
        if [len(group["params"]) for group in self._inner.param_groups] != self._group_sizes:
            raise FailedPreconditionError(FIXED_GROUPS)
        if not self.local_steps or self._loads.has_any() or self._loads.is_resuming:
            self._send_edits(before_push=True)
        if not self.local_steps:
            self._replica.moving = set(self._replica.dense)
        self._loads.is_resuming = False

    def _count_step(self, *hook_arguments: object) -> None:
        self.local_steps += 1
        self._job_state.note_change()
        if self.local_steps >= self.inner_steps:
            self.sync()

    def _count_overflow(self) -> None:
        """Or this rank would reach the end of the round a batch after its peers."""
        self._before_step()
        self._count_step()

    def _add_state(self, inner: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        """In a group, since torch.distributed.checkpoint keeps only those and each parameter's."""
        state_dict["param_groups"][0][JOB_KEY] = self._outer_state()

    def _outer_state(self) -> dict[str, Any]:
        saved = self._job_state.save(with_weights=True)
        place = {"local_steps": self.local_steps, "loaded": sorted(self._loads.changed())}
        return {"summary": json.dumps(saved.summary() | place), "state": saved.entries}

    def _check_state(
        self, inner: torch.optim.Optimizer, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        first, *others = state_dict["param_groups"]
        self._incoming = None
        if (ours := first.get(JOB_KEY)) is None:
            return state_dict
        if not isinstance(ours, Mapping) or ours["state"].keys() != self._replica.dense.keys():
            raise InvalidArgumentError("the state dict is not of a DiLoCo with these parameters")
        summary = json.loads(ours["summary"])
        local_steps, loaded = summary.pop("local_steps"), summary.pop("loaded")
        saved = Saved(dict(ours["state"]), **summary)
        if not self._job_state.is_present(saved):
            self._job_state.check(saved)
            self._incoming = saved, local_steps, loaded
        first = {key: value for key, value in first.items() if key != JOB_KEY}
        return state_dict | {"param_groups": [first, *others]}

    def _load_state(self, inner: torch.optim.Optimizer) -> None:
        inner.param_groups[0][JOB_KEY] = _Mark(self)
        if self._incoming is None:
            return
        (saved, local_steps, loaded), self._incoming = self._incoming, None
        self._begin_round(local_steps)
        self._job_state.load(saved, awaits_step=self._replica.may_only_evaluate())
        self._loads.is_resuming, self._loads.from_before_saving = True, set(loaded)


class _Mark:
    """Stands in the inner optimizer's groups, whose pickle so gets the outer state."""

    def __init__(self, diloco: DiLoCo) -> None:
        self.diloco = diloco

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.diloco._outer_state(),)


class _Loads(JobHook):
    """A hook that notes the weights from before a load in the middle of a round.

    A program that loads other weights to evaluate them, and then its own again, has edited nothing.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._names = replica.names()
        self._before: dict[str, Tensor] = {}
        self.from_before_saving: set[str] = set()
        self.is_resuming = False
        """Whether weights that are loaded are those of the round that a saved state was in."""

    def __call__(self, module: nn.Module, *hook_arguments: object) -> None:
        for parameter in () if self.is_resuming else module.parameters(recurse=False):
            name = self._names.get(id(parameter))
            if name in self._replica.moving and name not in self._before:
                self._before[name] = parameter.detach().clone()

    def has_any(self) -> bool:
        return bool(self._before)

    def changed(self) -> set[str]:
        dense = self._replica.dense
        return self.from_before_saving | {
            n for n, was in self._before.items() if not have_same_bits(was, dense[n])
        }

    def forget(self) -> None:
        self._before, self.from_before_saving = {}, set()
