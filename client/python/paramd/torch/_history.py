"""What an optimizer must know of the one that trained the same parameters before it."""

import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paramd._adapter.launch import job_location, resumes
from paramd.errors import Error
from paramd.results import PushResult

if TYPE_CHECKING:
    from paramd.torch._replica import Replica

# By a parameter's `id`, since PyTorch cannot swap a tensor to which there is a weak reference.
_latest: weakref.WeakValueDictionary[int, "History"] = weakref.WeakValueDictionary()
# So that a run is remembered for as long as its model, and not only its optimizer.
_of_model = WeakIdKeyDictionary()


def _runs_of(parameters: Iterable[Tensor]) -> set["History"]:
    return {run for parameter in parameters if (run := _latest.get(id(parameter)))}


class History:
    """Where one optimizer trained its dense parameters, and how far. It outlives the optimizer."""

    def __init__(
        self, replica: "Replica", model: nn.Module | None, launch: Mapping[str, Any]
    ) -> None:
        self.replica = weakref.ref(replica)
        self.taken: set[str] = set()
        """The parameters that another optimizer has opened a job for since this one's last step."""
        self.was_closed = False
        self._parameters = replica.dense
        self._location = job_location(launch)
        self._job = replica.worker.job.name
        self.step = replica.parameters.step
        worker = replica.worker
        is_lasting = launch.get("job") is not None and worker.own_server is None
        self._client = worker.client if is_lasting else None
        # Their digest, if the job began in this process, and no other worker has stepped it.
        self._first_weights = None
        if is_lasting and self.step == launch.get("start_step", 0):
            self._first_weights = replica.digest()
        ids = set(map(id, self._parameters.values()))
        for earlier in _runs_of(self._parameters.values()):
            earlier.taken |= {name for name, p in earlier._parameters.items() if id(p) in ids}
            if (earlier._location, earlier.step) == (self._location, self.step):
                self._first_weights = self._first_weights or earlier._first_weights
        _latest.update(dict.fromkeys(ids, self))
        if model is not None:
            _of_model[model] = [*(r for r in _of_model.get(model, ()) if not r.taken), self]

    def count(self, result: PushResult) -> None:
        if result.step != self.step + result.applied:
            self._first_weights = None
        self.step = result.step
        if self.taken:
            self.taken = set()
            _latest.update(dict.fromkeys(map(id, self._parameters.values()), self))

    def was_undone(self, weights: str) -> bool:
        """Whether the model is back at the weights that the job began with, and the job is not."""
        if self._client is None or weights != self._first_weights:
            return False
        try:
            with self._client.open_job(self._job, role="observer") as job:
                stored = job.pull(self._parameters)
                step = job.step
        except Error:
            return False
        return step == self.step and any(
            not torch.equal(torch.from_numpy(stored[name]).to(parameter), parameter)
            for name, parameter in self._parameters.items()
        )

    def restarting(self, launch: Mapping[str, Any]) -> dict[str, Any]:
        run_id = launch.get("run_id")
        return {**launch, "if_exists": "replace", "run_id": run_id and f"{run_id}-{self.step}"}


def earlier_run(parameters: Iterable[Tensor], launch: Mapping[str, Any]) -> History | None:
    """The one that trained them in the job that `launch` resumes."""
    if (location := job_location(launch)) is None or not resumes(launch):
        return None
    return next((run for run in _runs_of(parameters) if run._location == location), None)


def open_replicas(parameters: Iterable[Tensor]) -> list["Replica"]:
    replicas = (run.replica() for run in _runs_of(parameters))
    return [replica for replica in replicas if replica is not None and not replica.is_closed]
