"""DiLoCo (arXiv:2311.08105): many local steps for each exchange with the server."""

from typing import Any, Self

import torch
from torch import nn

from paramd import _launch
from paramd._arguments import integer
from paramd._config import Typed
from paramd._rendezvous import place_in_process_group
from paramd.errors import InvalidArgumentError
from paramd.results import PushResult
from paramd.torch._names import named_groups
from paramd.torch._replica import Replica
from paramd.torch._staging import to_array
from paramd.torch.optimizer import Optimizer

_PAPER_OUTER = {"type": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}


class DiLoCo:
    """After every `inner_steps` steps of `inner`, pushes how far the weights have moved as the
    gradient of an outer optimizer on the server, and loads the result. The loop does not change:

        inner = torch.optim.AdamW(model.parameters(), lr=4e-4)
        diloco = paramd.torch.DiLoCo(model, inner, inner_steps=500, job="run-1")

    Args:
        inner: Any local optimizer. Its state stays on this worker, from round to round.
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
        launch, unknown = _launch.split_options(place_in_process_group() | options)
        if unknown:
            raise InvalidArgumentError(
                f"DiLoCo has no option {next(iter(unknown))!r}; keys of the rule go in outer="
            )
        (group,), found = named_groups([p for g in inner.param_groups for p in g["params"]], model)
        parameters = dict(zip(group["param_names"], group["params"], strict=True))
        self._replica = Replica(parameters, found, sparse_as_tables=False)
        if self._replica.tables:
            raise InvalidArgumentError(
                f"a local optimizer cannot train {next(iter(self._replica.tables))!r}, whose rows "
                "are on the server; give it an optimizer of paramd.torch"
            )
        self._worker = _launch.open_worker(
            is_torch=True,
            optimizer=_PAPER_OUTER if outer is None else outer,
            **self._replica.job_arguments(launch.pop("from_weights", None)),
            **launch,
        )
        self.job = self._worker.job
        self.client = self._worker.client
        self.last_result: PushResult | None = None
        """Of the latest round."""
        self.local_steps = 0
        """Since then."""
        self._replica.join(self._worker)
        self._begin_round()
        self._hook = inner.register_step_post_hook(self._count_step)

    def sync(self, *, weight: float | None = None, bookmark: bytes | None = None) -> PushResult:
        """Ends the round now. `weight` and `bookmark` are those of `Job.push`."""
        moved = {}
        for name, start in self._starts.items() if self.local_steps else ():
            parameter = self._replica.dense[name]
            difference = start - to_array(parameter)
            # One that is frozen now may not have been for the whole round.
            if parameter.requires_grad or difference.any():
                moved[name] = difference
        self.last_result = self._replica.push(moved, {}, weight=weight, bookmark=bookmark)
        self._begin_round()
        return self.last_result

    def assign_weights(self) -> None:
        """Overwrites the job's weights with the model's, and begins a new round.

        Without it, weights that were loaded into the model would count as this round's movement.
        """
        self._replica.assign()
        self._begin_round()

    def close(self) -> None:
        """Leaves the job. Steps since the last round stay on this worker."""
        self._hook.remove()
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin_round(self) -> None:
        self.local_steps = 0
        # As the model has them, or the rounding to its type would count as movement.
        self._starts = {name: to_array(p).copy() for name, p in self._replica.dense.items()}

    def _count_step(self, *hook_arguments: object) -> None:
        self.local_steps += 1
        if self.local_steps >= self.inner_steps:
            self.sync()
