"""What all of the optimizers share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import nn

from paramd import _launch
from paramd._config import Typed
from paramd._rendezvous import place_in_process_group
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.results import PushResult
from paramd.torch._groups import Groups
from paramd.torch._names import Params, named_groups
from paramd.torch._replica import Replica

# Within what a server takes as a loss scale. GradScaler can leave this range.
_LOSS_SCALES = (1e-9, 1e12)


class Optimizer(torch.optim.Optimizer):
    """Has a server apply the rule `rule`. Making it opens the job, and loads the job's weights.

    Args:
        params: A model, its parameters with or without names, or parameter groups. A group may
            also have a "name" and a "schedule".
        address: HOST:PORT of any shard, a `Client` or a `LocalCluster`. The default is
            $PARAMD_ADDRESS, or else a local server that is started for the purpose.
        job: The job to create or resume.
        schedule: A schedule for the server to follow. Without one, an `lr_scheduler` may be used.
        model: Gives names, buffers and sparse embeddings. By default, the smallest module that
            has all of the parameters.
        options: `rank` and `world_size`, which default to the launch's; `timeout`,
            `credentials` and `insecure`, as for `paramd.connect`; arguments of `Client.open_job`,
            of which `mode` defaults to sync if there are several ranks; and keys of the rule, such
            as `global_clipnorm` and `average`.
    """

    # GradScaler then calls `step` even after an overflow, with `found_inf` and `grad_scale` set.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        rule: str,
        params: Params,
        lr: float,
        *,
        address: _launch.Address | None = None,
        job: str = _launch.DEFAULT_JOB,
        schedule: Typed | None = None,
        model: nn.Module | None = None,
        **options: Any,
    ) -> None:
        launch, keys = _launch.split_options(place_in_process_group() | options)
        groups, model = named_groups(params, model)
        names = [group.pop("param_names") for group in groups]
        super().__init__(groups, {"lr": lr, **keys})
        parameters: dict[str, torch.Tensor] = {}
        for group, listed in zip(self.param_groups, names, strict=True):
            group["param_names"] = listed
            parameters.update(zip(listed, group["params"], strict=True))

        self._replica = Replica(parameters, model, sparse_as_tables=True)
        self._groups = Groups(rule, self.param_groups, self.defaults, schedule)
        self._worker = _launch.open_worker(
            address=address,
            job=job,
            is_torch=True,
            **self._groups.job_arguments(self.param_groups, self._replica.names()),
            **self._replica.job_arguments(launch.pop("from_weights", None)),
            **launch,
        )
        self.job = self._worker.job
        """For checkpoints, metrics and the step."""
        self.client = self._worker.client
        self.last_result: PushResult | None = None
        """Of the latest `step`."""
        self._replica.join(self._worker)
        if not self.job.created:
            self._groups.forget_server()
        self._groups.show_rates(self.param_groups, self.job.describe().rates)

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
        if self._replica.is_averaged:
            raise FailedPreconditionError("step() cannot be called inside averaged()")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._replica.warn_of_local_changes()
        rates = self._groups.follow(self.job, self.param_groups)
        loss_scale = self._loss_scale()
        dense, sparse = self._replica.gradients()
        if getattr(self, "found_inf", False):
            dense, sparse = {}, {}
        self.last_result = result = self._replica.push(
            dense, sparse, lr=rates, loss_scale=loss_scale, weight=weight, bookmark=bookmark
        )
        self._groups.show_rates(self.param_groups, result.rates)
        if result.steps_lost or result.pushes_lost:
            self._groups.forget_server()
        return loss

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the server's weight averages into the model, and afterwards restores it."""
        self._replica.warn_of_local_changes()
        with self._replica.averaged():
            yield

    def assign_weights(self) -> None:
        """Overwrites the job's weights and buffers with the model's, as after `load_state_dict`."""
        self._replica.assign()

    def pull_weights(self) -> None:
        """Loads the job's present weights and buffers into the model."""
        self._replica.pull()

    def close(self) -> None:
        """Leaves the job, so that its steps no longer wait for this worker."""
        try:
            self._replica.leave()
        finally:
            self._worker.close()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "job"):
            raise FailedPreconditionError(
                "a job's groups are fixed when it is created; give the optimizer all of them, with "
                "requires_grad=False for the parameters that are to start later"
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the groups' settings. The state itself is in the job's checkpoints."""
        if state_dict["state"]:
            raise InvalidArgumentError(
                "this state dict holds a local optimizer's state, which a server cannot take; load "
                "only the model's, and give start_step= to continue the schedule"
            )
        super().load_state_dict(state_dict)
        self._groups.show_rates(self.param_groups)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a paramd optimizer is one worker and cannot be copied; use state_dict()")

    def _loss_scale(self) -> float | None:
        scale = getattr(self, "grad_scale", None)
        if scale is None or _LOSS_SCALES[0] <= float(scale) <= _LOSS_SCALES[1]:
            return None if scale is None else float(scale)
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.div_(float(scale))
        return None
