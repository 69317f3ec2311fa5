"""What an optimizer must know of the one that trained the same parameters before it."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paramd._launch import Worker
from paramd.client import Client
from paramd.errors import Error
from paramd.results import PushResult

_latest = WeakIdKeyDictionary()


def _place(launch: Mapping[str, Any]) -> tuple[object, object]:
    return launch.get("address") or os.environ.get("PARAMD_ADDRESS"), launch.get("job")


@dataclass(eq=False)
class Run:
    place: tuple[object, object]
    client: Client | None
    first_weights: str | None
    """Their digest, if the job began with this run, and no other worker has stepped it."""
    step: int
    finish: "weakref.WeakMethod[Callable[[], None]]"
    """Sends its last edits."""
    ends_on_edit: bool = False
    is_superseded: bool = False

    @classmethod
    def begin(
        cls,
        parameters: Iterable[Tensor],
        launch: Mapping[str, Any],
        worker: Worker,
        step: int,
        weights: Callable[[], str],
        finish: Callable[[], None],
    ) -> "Run":
        is_kept = launch.get("job") is not None and worker.own_server is None
        first_weights = weights() if is_kept and step == launch.get("start_step", 0) else None
        client = worker.client if is_kept else None
        run = cls(_place(launch), client, first_weights, step, weakref.WeakMethod(finish))
        for parameter in parameters:
            if (earlier := _latest.get(parameter)) is not None:
                earlier.is_superseded = True
                if earlier.place == run.place and first_weights is None and earlier.step == step:
                    run.first_weights = earlier.first_weights
            _latest[parameter] = run
        return run

    def count(self, result: PushResult) -> None:
        if result.step != self.step + result.applied:
            self.first_weights = None
        self.step, self.ends_on_edit = result.step, False

    def _is_untouched_since(self) -> bool:
        try:
            return self.client is not None and (
                self.client.describe_job(str(self.place[1])).step == self.step
            )
        except Error:
            return False


def take_over(
    parameters: Iterable[Tensor], launch: Mapping[str, Any], weights: Callable[[], str]
) -> dict[str, Any]:
    """Lets the job have the earlier optimizer's edits, and returns the arguments to open it with.

    A job is resumed, unless it was a trial that the program has undone by going back to the weights
    that it began with, as a search for a learning rate does. The next run must not inherit from it.
    """
    runs = {run for p in parameters if (run := _latest.get(p)) and run.place == _place(launch)}
    for run in runs if launch.get("job") is not None else ():
        if (finish := run.finish()) is not None:
            finish()
        is_undone = run.ends_on_edit and run.first_weights and run.first_weights == weights()
        if (
            is_undone
            and launch.get("if_exists", "resume") == "resume"
            and run._is_untouched_since()
        ):
            run_id = launch.get("run_id")
            return {**launch, "if_exists": "replace", "run_id": run_id and f"{run_id}-{run.step}"}
    return dict(launch)
