"""An optimizer's seat in its job."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

from paramd._adapter import probe
from paramd._adapter.background import Background
from paramd._arrays import Floats, Ids
from paramd.client import Client
from paramd.errors import DeadlineExceededError
from paramd.job import Job, Sparse
from paramd.local_cluster import LocalCluster
from paramd.results import PushResult

# A push's result, and the rows that were looked up with it.
Reply: TypeAlias = tuple[PushResult, dict[str, Floats]]

_PEER_WAIT_SECONDS = 30

_log = logging.getLogger("paramd")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _writing_rows(method: _Method) -> _Method:
    @functools.wraps(method)
    def write(job: "WorkerJob", *arguments: Any, **keywords: Any) -> Any:
        job.row_writes += 1
        return method(job, *arguments, **keywords)

    return cast(_Method, write)


class WorkerJob(Job):
    """The job that an optimizer shows its program. It takes the place of `opened`.

    Each of its calls first waits for those in the `background`, so all keep the program's order.
    """

    def __init__(self, opened: Job) -> None:
        opened._finalizer.detach()
        self.background = Background()
        self.row_writes = 0
        """How many calls may have changed rows, but for the optimizer's own pushes."""
        super().__init__(opened._core, opened.name, opened._client, opened._pull_dtype)
        self.loaded_step: int | None = None
        """That of a state that was loaded, and that the job gets with the next step."""

    @property
    def _core(self) -> Any:
        self.background.wait()
        return self._opened

    @_core.setter
    def _core(self, opened: Any) -> None:
        self._opened = opened

    _source = _core

    assign = _writing_rows(Job.assign)
    delete_rows = _writing_rows(Job.delete_rows)
    edit = _writing_rows(Job.edit)
    load_table = _writing_rows(Job.load_table)
    push = _writing_rows(Job.push)
    push_lookup = _writing_rows(Job.push_lookup)
    push_pull = _writing_rows(Job.push_pull)

    @property
    def step(self) -> int:
        """Programs find their place in the data by it, so a loaded state's goes first."""
        return self.applied_step() if self.loaded_step is None else self.loaded_step

    def applied_step(self) -> int:
        return super().step

    def close(self) -> None:
        self.background.wait()
        super().close()


@dataclass(eq=False)
class Worker:
    """Made by `open_worker`: the open job, and what this rank knows of the others."""

    job: WorkerJob
    client: Client
    world_size: int
    is_sync: bool
    own_server: LocalCluster | None
    step_timeout: float
    is_given_weights: bool
    """Whether a new job starts from files or a checkpoint, and not from the model."""
    has_fallback_optimizer: bool
    last_result: PushResult | None = None
    has_lost_pushes: bool = False
    """Whether the last push told of a recovery, which may also have undone other writes."""
    _is_a_rank_missing: bool = False
    _pid: int = field(default_factory=os.getpid)

    @property
    def is_chief(self) -> bool:
        """What any sync rank could send is left to rank 0, while that is sure to be there."""
        return not (self.is_sync and self.job.rank) or self._is_a_rank_missing

    @property
    def is_forked(self) -> bool:
        """Whether this process is a child of the worker's, which must leave the job alone."""
        return os.getpid() != self._pid

    def push(
        self,
        dense: Mapping[str, Floats] | None,
        sparse: Sparse | None,
        out: Mapping[str, Floats],
        options: Mapping[str, Any],
    ) -> PushResult:
        """As `Job.push_pull`. If `dense` is None it skips."""
        result, _ = self.send(dense, sparse, out, options, {})
        self.note(result)
        return result

    def send(
        self,
        dense: Mapping[str, Floats] | None,
        sparse: Sparse | None,
        out: Mapping[str, Floats],
        options: Mapping[str, Any],
        lookup: Mapping[str, Ids],
    ) -> Reply:
        """The call of a push, which may be made in the background. `note` must follow."""
        if dense is None:
            return self.job.skip(out=out), self.job.lookup(lookup) if lookup else {}
        # Those of `Job`, so that they do not count among the `row_writes`.
        if lookup:
            return Job.push_lookup(self.job, dense, sparse, lookup=lookup, out=out, **options)
        return Job.push_pull(self.job, dense, sparse, out=out, **options), {}

    def note(self, result: PushResult) -> None:
        self.last_result = result
        self.has_lost_pushes = bool(result.steps_lost or result.pushes_lost)
        if result.applied and self.is_sync:
            self._is_a_rank_missing = result.workers < self.world_size

    def observer(self) -> Job:
        """Another opening of the job, which takes no seat and rounds nothing."""
        return self.client.open_job(self.job.name, role="observer")

    def has_other_workers(self) -> bool:
        """It asks the server."""
        return sum(not one.observer for one in self.job.describe().workers) > 1

    def await_peers_outside_step(self) -> None:
        """Not for long, since they may be waiting for this rank, as at a barrier after saving."""
        timeout = min(_PEER_WAIT_SECONDS, self.step_timeout)
        try:
            self.job._core.await_peers(timeout)
        except DeadlineExceededError:
            _log.warning(
                "paramd: an embedding's edit is sent after waiting %g s for the other ranks, and "
                "one that has yet to make it may apply it again; checkpoint, export or close on "
                "every rank, or after the next step",
                timeout,
            )

    def is_reachable(self) -> bool:
        return probe.job_status(self.client, self.job.name) is not None

    def may_call(self) -> bool:
        """False if an exception is ending the program, and a call would hold that up."""
        return sys.exception() is None or self.is_reachable()

    def close(self) -> None:
        if self.is_forked:
            return
        # Without a wait for the background, which a server that is gone would hold up.
        Job.close(self.job)
        # A shared one stays until the exit, since the other ranks may wait for this one elsewhere.
        if self.own_server is not None and self.world_size == 1:
            self.own_server.close()
