"""What all of the optimizers share."""

import contextlib
import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from paramd._adapter.launch import Address, split_options
from paramd._adapter.rendezvous import place_in_process_group
from paramd._config import Typed
from paramd.client import Client
from paramd.errors import FailedPreconditionError
from paramd.job import Job
from paramd.results import PushResult
from paramd.torch import _overflows
from paramd.torch._groups import FIXED_GROUPS, JOB_KEY
from paramd.torch._link import Link, Recipe
from paramd.torch._names import Params, named_groups

# Within what a server takes as a loss scale. GradScaler can leave this range.
_LOSS_SCALES = (1e-9, 1e12)


class Optimizer(torch.optim.Optimizer):
    """Has a server apply the rule `rule`. Making it opens the job, and loads the job's weights.

    Args:
        params: A model, its parameters with or without names, or parameter groups. A group may
            also have a "name", a "schedule", and the "type" of another rule.
        address: HOST:PORT of any shard, a `Client` or a `LocalCluster`. The default is
            $PARAMD_ADDRESS, or else a local server that is started for the purpose.
        job: The job to create or resume. By default, a new one for this launch alone.
        schedule: A schedule for the server to follow. Without one, an `lr_scheduler` may be used.
        model: Gives names, buffers and sparse embeddings. By default, the smallest module that
            has all of the parameters.
        options: `rank` and `world_size`, which default to the launch's; `timeout`,
            `credentials` and `insecure`, as for `paramd.connect`; arguments of `Client.open_job`,
            of which `mode` defaults to sync if there are several ranks; and keys of the rule, such
            as `global_clipnorm` and `average`.
    """

    def __init__(
        self,
        rule: str,
        params: Params,
        lr: float,
        *,
        address: Address | None = None,
        job: str | None = None,
        schedule: Typed | None = None,
        model: nn.Module | None = None,
        **options: Any,
    ) -> None:
        launch, keys = split_options(options)
        groups, model = named_groups(params, model)
        given = [{**group, "params": list(group["params"])} for group in groups]
        names = [group.pop("param_names") for group in groups]
        super().__init__(groups, {"lr": lr, **keys})
        for group, listed in zip(self.param_groups, names, strict=True):
            group["param_names"] = listed
        # torch.distributed.checkpoint can load only the keys that it finds here.
        self.param_groups[0][JOB_KEY] = ""
        launch |= {"address": address, "job": job}
        defaults = {key: _plain(value) for key, value in self.defaults.items()}
        given = [{key: _plain(value) for key, value in group.items()} for group in given]
        self._recipe = Recipe(rule, given, defaults, schedule, model, launch)
        self._links: list[Link] = []
        self._open(is_copy=False)

    @property
    def job(self) -> Job:
        """For checkpoints, metrics and the step."""
        self._link.job_state.apply_pending()
        return self._link.replica.worker.job

    @property
    def client(self) -> Client:
        return self._link.replica.worker.client

    @property
    def last_result(self) -> PushResult | None:
        """Of the latest `step`."""
        return self._links[0].replica.worker.last_result if self._links else None

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float | None = None,
        bookmark: bytes | None = None,
    ) -> Any:
        """Pushes the gradients, and pulls the new weights into the parameters.

        `weight` and `bookmark` are those of `Job.push`. Returns what `closure` does.
        """
        link = self._link
        try:
            link.replica.refuse_if_averaged("step() cannot be called")
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            if getattr(self, "found_inf", False):
                self._skip()
                return loss
            rates = link.groups.follow(link.replica.worker.job, self.param_groups)
            link.send_changes(self.state, before_push=True)
            with self._loss_scale() as loss_scale:
                link.push(
                    self.param_groups,
                    *link.replica.gradients(),
                    lr=rates,
                    loss_scale=loss_scale,
                    weight=weight,
                    bookmark=bookmark,
                )
        except BaseException:
            # GradScaler would leave it here, and multiply the next step's scale by it.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        return loss

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the server's weight averages into the model, and afterwards restores it."""
        if not self._link.send_changes(self.state):
            raise FailedPreconditionError(
                "the job gets the state that was loaded, and so its averages, at the next step"
            )
        with self._link.replica.averaged():
            yield

    def assign_weights(self) -> None:
        """Overwrites the job's weights and buffers with the model's, other workers' updates too."""
        self._link.job_state.apply_pending(is_stepping=True)
        self._link.replica.assign()

    def pull_weights(self) -> None:
        """Loads the job's present weights and buffers into the model, over any edits."""
        self._link.job_state.drop_pending()
        self._link.replica.pull()

    def close(self) -> None:
        """Sends the last edits and leaves the job, so that its steps no longer wait for this."""
        for link in self._links:
            link.replica.close(self._send_changes, link.job_state.save_before_closing)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_recipe"):
            raise FailedPreconditionError(FIXED_GROUPS)
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's form, with the job's state, its step and its schedules."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state, summary = self._saved_state()
        numbers = {
            id(p): i for i, p in enumerate(p for g in self.param_groups for p in g["params"])
        }
        groups = [g | {"params": [numbers[id(p)] for p in g["params"]]} for g in self.param_groups]
        groups[0][JOB_KEY] = summary
        result = {
            "state": {numbers.get(id(k), k): v for k, v in state.items()},
            "param_groups": groups,
        }
        for after in self._optimizer_state_dict_post_hooks.values():
            result = after(self, result) or result
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the job back, or on, to a state of this optimizer or of its namesake in PyTorch."""
        state_dict = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        groups = copy.deepcopy(state_dict["param_groups"])
        self._link.load(self.param_groups, self.state, groups, state_dict["state"])
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the state, and opens its job when it first needs it."""
        state, summary = self._saved_state()
        groups = [dict(group) for group in self.param_groups]
        groups[0][JOB_KEY] = summary
        return {
            "defaults": self.defaults,
            "state": defaultdict(dict, state),
            "param_groups": groups,
            "_recipe": self._recipe.for_copy(),
            "_links": [],
        }

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves the scale to the server, since float16 would underflow."""
        if self._recipe.launch.get("push_dtype") == "float16":
            return True
        return any(p.dtype == torch.float16 for g in self.param_groups for p in g["params"])

    @property
    def _link(self) -> Link:
        """In a list, since Lightning's wrapper reads this object's attributes but sets its own."""
        if not self._links:
            self._open(is_copy=True)
        return self._links[0]

    def _open(self, *, is_copy: bool) -> None:
        link = Link(self._recipe, self.param_groups, place_in_process_group(), is_copy=is_copy)
        link.replica.register(self._send_changes)
        _overflows.listen(self, self._skip)
        if is_copy:
            try:
                link.load_copy(self.param_groups, self.state)
            except BaseException:
                link.replica.close(lambda: None, lambda: None)
                raise
        else:
            self.state.update(link.live_state.views({}))
        self._links.append(link)

    def _send_changes(self) -> None:
        self._link.send_changes(self.state)

    def _skip(self) -> None:
        self._link.replica.refuse_if_averaged("step() cannot be called")
        self._link.send_changes(self.state, before_push=True)
        self._link.push(self.param_groups, {}, {})

    def _saved_state(self) -> tuple[Mapping[Any, Any], str]:
        if not self._links:
            return self.state, self.param_groups[0][JOB_KEY]
        state, summary = self._link.save(self.param_groups, self.state)
        return state, json.dumps(summary)

    @contextlib.contextmanager
    def _loss_scale(self) -> Iterator[float | None]:
        scale = getattr(self, "grad_scale", None)
        if scale is None or _LOSS_SCALES[0] <= float(scale) <= _LOSS_SCALES[1]:
            yield None if scale is None else float(scale)
            return
        gradients = [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None]
        for gradient in gradients:
            gradient.div_(float(scale))
        try:
            yield None
        except BaseException:
            for gradient in gradients:
                gradient.mul_(float(scale))
            raise


def _plain(value: Any) -> Any:
    """A scheduler changes a rate that is a tensor in place."""
    return value.tolist() if isinstance(value, Tensor) else value
