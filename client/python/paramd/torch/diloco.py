"""DiLoCo (arXiv:2311.08105) and its streaming form (arXiv:2501.18512)."""

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import torch
from torch import nn

from paramd._adapter.launch import split_options
from paramd._adapter.rendezvous import place_in_process_group
from paramd._arguments import integer, number
from paramd._config import Typed
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.results import PushResult
from paramd.torch import _overflows
from paramd.torch._diloco.exchange import Exchange
from paramd.torch._diloco.fragments import split
from paramd.torch._diloco.loads import Loads
from paramd.torch._diloco.quorum import QuorumWatch
from paramd.torch._diloco.schedule import Schedule
from paramd.torch._groups import FIXED_GROUPS, JOB_KEY
from paramd.torch._job_state import JobState, Saved
from paramd.torch._names import named_groups
from paramd.torch._replica import Replica
from paramd.torch.optimizer import Optimizer

_PAPER_OUTER = {"type": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}
# Momentum would move all weights, of which a top-k pull brings only a few. A rate above 1 makes up
# for some of it, and one below 2 still converges where each round reaches the optimum.
_TOP_K_OUTER = {"type": "sgd", "lr": 1.5}
# A push from it is never late, and joins whichever step is open.
_LAST_STEP = 2**53


def _default_outer(compression: Typed | None) -> Typed:
    given = compression if isinstance(compression, Mapping) else {"type": compression}
    # In any spelling, as the client reads it.
    folded = {re.sub(r"[-_ ]", "", f"{key}={value}").lower() for key, value in given.items()}
    return _TOP_K_OUTER if "type=topk" in folded else _PAPER_OUTER


def _check_timing(inner_steps: int, fragments: int, overlap: int, mix: float) -> None:
    if inner_steps < 1:
        raise InvalidArgumentError(f"inner_steps must be at least 1, but is {inner_steps}")
    if not 1 <= fragments <= inner_steps:
        raise InvalidArgumentError(
            f"fragments must be from 1 to inner_steps, {inner_steps}, but is {fragments}"
        )
    if not 0 <= overlap <= inner_steps // fragments:
        raise InvalidArgumentError(
            f"overlap must be from 0 to the {inner_steps // fragments} steps between two "
            f"fragments, but is {overlap}"
        )
    if not 0 <= mix < 1:
        raise InvalidArgumentError(f"mix must be at least 0 and below 1, but is {mix}")


class DiLoCo:
    """After every `inner_steps` steps of `inner`, pushes how far the weights have moved as the
    gradient of an outer optimizer on the server, and loads the result. The loop does not change:

        inner = torch.optim.AdamW(model.parameters(), lr=4e-4)
        diloco = paramd.torch.DiLoCo(model, inner, inner_steps=500, job="run-1", world_size=4)

    Args:
        inner: Any local optimizer. Its state stays on this worker, from round to round. Its state
            dict gets the outer optimizer's state and the place in the round.
        outer: The server's optimizer. The default is the paper's: SGD at 0.7 with Nesterov
            momentum of 0.9. With top-k compression it is SGD at 1.5 without momentum.
        fragments: So many sets of layers take turns, each once in a round. A step of the job is
            one turn.
        overlap: So many inner steps run while a fragment travels.
        mix: The share of its own values that a fragment keeps when the result comes. The default
            is 0.5 with an overlap, and 0 without.
        options: `address`, `job`, `compression`, `schedule` and the rest, as for `Optimizer`.
    """

    def __init__(
        self,
        model: nn.Module,
        inner: torch.optim.Optimizer,
        inner_steps: int,
        *,
        outer: Typed | None = None,
        fragments: int = 1,
        overlap: int = 0,
        mix: float | None = None,
        **options: Any,
    ) -> None:
        inner_steps = integer("inner_steps", inner_steps)
        fragments = integer("fragments", fragments)
        self._overlap = integer("overlap", overlap)
        self._mix = 0.5 * bool(overlap) if mix is None else number("mix", mix)
        _check_timing(inner_steps, fragments, self._overlap, self._mix)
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
        self.fragments = split(list(replica.dense), fragments)
        """The names of the parameters of each."""
        if outer is None:
            outer = _default_outer(launch.get("compression"))
        replica.open(launch, optimizer=outer, needs_world_size=True)
        replica.register(self._send_edits)
        self.client = replica.worker.client
        job = replica.worker.job
        mode = job.describe().config["mode"]
        self._leaves_some_behind = bool(mode.get("quorum") or mode.get("round_timeout"))
        self._quorum = QuorumWatch(job._core) if mode.get("grace") else None
        self._schedule = Schedule(inner_steps, fragments, mode, replica.parameters.step)
        self._exchange = Exchange(replica, self._schedule, self.fragments)
        self._inner = inner
        self._group_sizes = [len(group["params"]) for group in inner.param_groups]
        self._job_state = JobState(replica)
        self._loads = Loads(replica)
        self._incoming: tuple[Saved, dict[str, Any]] | None = None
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

    @property
    def inner_steps(self) -> int:
        return self._schedule.inner_steps

    @inner_steps.setter
    def inner_steps(self, steps: int) -> None:
        steps = integer("inner_steps", steps)
        _check_timing(steps, len(self.fragments), self._overlap, self._mix)
        self._schedule.inner_steps = steps

    @property
    def last_result(self) -> PushResult | None:
        """Of the latest push that has arrived."""
        return self._exchange.last_result

    @property
    def local_steps(self) -> int:
        """Since the latest push began, counting those that GradScaler skipped."""
        return self._schedule.steps_since(self._exchange.turn)

    @property
    def rounds(self) -> int:
        """The job's, as far as this worker knows without asking the server."""
        step = self._replica.worker.job.loaded_step
        return (self._replica.parameters.step if step is None else step) // len(self.fragments)

    def count_tokens(self, tokens: float) -> None:
        """Call it before each inner step, and workers are weighted by what they have trained on."""
        if not 0 <= (counted := number("tokens", tokens)) < math.inf:
            raise InvalidArgumentError(f"tokens must be finite and at least 0, but is {tokens}")
        self._schedule.count_tokens(counted)

    def sync(self, *, weight: float | None = None, bookmark: bytes | None = None) -> PushResult:
        """Ends the round now for all fragments, and takes the result without a mix.

        `weight` and `bookmark` are those of `Job.push`.
        """
        self._push(whole=True, weight=weight, bookmark=bookmark)
        assert self.last_result is not None
        return self.last_result

    def assign_weights(self) -> None:
        """Overwrites the job's weights with the model's, and begins a new round."""
        self._exchange.settle()
        self._job_state.apply_pending(is_stepping=True)
        self._replica.assign()
        self._begin_round()

    def pull_weights(self) -> None:
        """Loads the job's present weights into the model, and begins a new round."""
        self._exchange.settle()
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
        """Leaves the job. Steps since a fragment's last turn stay on this worker."""
        self._quorum = None
        for hook in self._hooks:
            hook.remove()
        if self._hooks:
            self._inner.param_groups[0].pop(JOB_KEY, None)
        self._hooks = []
        _overflows.stop_listening(self._inner)
        self._replica.close(
            self._finish,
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

    def _begin_round(self) -> None:
        self._schedule.restart(self._replica.parameters.step)
        self._exchange.unmerged = []
        self._replica.parameters.drop_residuals(self._replica.dense)
        self._note_moving()
        self._loads.forget()

    def _note_moving(self) -> None:
        self._replica.moving = set(self._replica.dense) if self._schedule.has_progress else set()

    def _send_edits(self, *, before_push: bool = False) -> None:
        """Within a round only a load is an edit. Any other change is part of the round's move."""
        self._exchange.wait()
        if not self._job_state.apply_pending(is_stepping=before_push):
            return
        moving = self._replica.moving
        if loaded := self._loads.changed():
            self._exchange.settle()
            self._exchange.unmerged = [n for n in self._exchange.unmerged if n not in loaded]
            self._replica.parameters.drop_residuals(loaded)
        moving -= loaded
        try:
            self._replica.send_edits(before_push=before_push)
        finally:
            moving |= loaded
        self._loads.forget()

    def _push(self, *, whole: bool, weight: float | None, bookmark: bytes | None) -> None:
        schedule, exchange = self._schedule, self._exchange
        exchange.settle()
        self._send_edits(before_push=True)
        self._merge()
        turn = schedule.begin(whole=whole)
        if weight is None:
            weight = schedule.weight(turn, counts_steps=self._leaves_some_behind)
        options: dict[str, Any] = {"weight": weight, "bookmark": bookmark}
        if self._quorum is not None:
            was_late = self.last_result is not None and self.last_result.late
            options["base_step"] = _LAST_STEP if was_late and schedule.is_due() else turn.number
        in_background = bool(self._overlap) and not whole
        exchange.start(turn, options, in_background=in_background)
        if not in_background:
            exchange.wait()
            exchange.merge(0 if whole else self._mix)
            # A mix or a residual leaves the model apart from the job, even between rounds.
            if (whole or not self._mix) and not self._replica.worker.job.compression:
                self._note_moving()

    def _merge(self) -> None:
        self._exchange.wait()
        self._exchange.merge(self._mix)

    def _finish(self) -> None:
        self._send_edits()
        self._merge()

    def _awaited_step(self) -> int | None:
        """One that has its quorum, and is waiting out its grace for this worker."""
        if self._quorum is None or (step := self._quorum.step) is None:
            return None
        if self._exchange.is_waiting():
            return None
        self._quorum.step = None
        self._exchange.wait()
        return None if self._schedule.has_reached(step) else step

    def _before_step(self, *hook_arguments: object) -> None:
        if [len(group["params"]) for group in self._inner.param_groups] != self._group_sizes:
            raise FailedPreconditionError(FIXED_GROUPS)
        if not self._replica.moving or self._loads.has_any() or self._loads.is_resuming:
            self._send_edits(before_push=True)
        if not self._replica.moving:
            self._replica.moving = set(self._replica.dense)
        self._loads.is_resuming = False

    def _count_step(self, *hook_arguments: object) -> None:
        schedule = self._schedule
        schedule.count_step()
        self._job_state.note_change()
        if self.local_steps >= self._overlap:
            self._merge()
        if (step := self._awaited_step()) is not None:
            schedule.skip_to(step)
        if self._exchange.turn is not None:
            return
        # A push that failed may yet have been applied, and then no other is due.
        self._exchange.settle()
        if step is not None or schedule.is_due():
            self._push(whole=False, weight=None, bookmark=None)

    def _count_overflow(self) -> None:
        """Or this rank would reach the end of the round a batch after its peers."""
        self._before_step()
        self._count_step()

    def _add_state(self, inner: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        """In a group, since torch.distributed.checkpoint keeps only those and each parameter's."""
        state_dict["param_groups"][0][JOB_KEY] = self._outer_state()

    def _outer_state(self) -> dict[str, Any]:
        if not self._replica.is_closed:
            self._exchange.settle()
        saved = self._job_state.save(with_weights=True)
        place = {
            "local_steps": self.local_steps,
            "loaded": sorted(self._loads.changed()),
            "counts": self._schedule.save(),
            "unmerged": self._exchange.unmerged,
            "is_apart": bool(self._replica.moving),
        }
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
        own = {key: summary.pop(key) for key in ("step", "schedules", "weights")}
        saved = Saved(dict(ours["state"]), **own)
        self._exchange.settle()
        if not self._job_state.is_present(saved):
            self._job_state.check(saved)
            self._incoming = saved, summary
        first = {key: value for key, value in first.items() if key != JOB_KEY}
        return state_dict | {"param_groups": [first, *others]}

    def _load_state(self, inner: torch.optim.Optimizer) -> None:
        inner.param_groups[0][JOB_KEY] = _Mark(self)
        if self._incoming is None:
            return
        (saved, place), self._incoming = self._incoming, None
        self._schedule.load(place.get("counts"), saved.step or 0, place["local_steps"])
        if self._quorum is not None:
            self._quorum = QuorumWatch(self._replica.worker.job._core)
        self._exchange.unmerged = place.get("unmerged", [])
        is_apart = place.get("is_apart", place["local_steps"])
        self._replica.moving = set(self._replica.dense) if is_apart else set()
        self._loads.forget()
        self._job_state.load(saved, awaits_step=self._replica.may_only_evaluate())
        self._loads.is_resuming, self._loads.from_before_saving = True, set(place["loaded"])


class _Mark:
    """Stands in the inner optimizer's groups, whose pickle so gets the outer state."""

    def __init__(self, diloco: DiLoCo) -> None:
        self.diloco = diloco

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.diloco._outer_state(),)
