"""Reads whole tables from a job or a checkpoint."""

import contextlib
import uuid
from typing import Self

import numpy as np

from paramd._adapter import probe
from paramd._adapter.snapshots import Reference, Rows, delete_unused_checkpoints
from paramd._adapter.worker import Worker
from paramd.checkpoint import Checkpoint
from paramd.errors import Error, FailedPreconditionError
from paramd.job import Job


class TableSource:
    """The job or checkpoint from which some embeddings read."""

    def __init__(
        self, weights: Job | Checkpoint, *, average: bool = False, owner: Worker | None = None
    ) -> None:
        self.weights = weights
        self.average = average
        self.has_sync_peers = owner is not None and owner.is_sync and owner.world_size > 1
        """If so, they are taken to run the same program."""
        self.is_async_worker = owner is not None and not owner.is_sync
        # A model may outlive its optimizer, and with it the optimizer's own server.
        self._owner = owner

    @property
    def job(self) -> Job:
        assert isinstance(self.weights, Job)
        return self.weights

    def is_reachable(self) -> bool:
        """Unlike a read, it does not wait long for a server that may be gone for good."""
        if isinstance(self.weights, Checkpoint):
            return True
        if not probe.job_status(self.job._client, self.job.name, probe.LONG_TIMEOUT_SECONDS):
            return False
        try:
            self.weights.describe()  # It may have been closed or replaced.
        except Error:
            return False
        return True

    def observed(self) -> Self:
        """The same rows through an opening of its own, which takes no seat and rounds nothing."""
        observer = self.job._client.open_job(self.job.name, role="observer")
        return type(self)(observer, average=self.average)

    def scan(self, table: str, max_bytes: float = np.inf) -> Rows | None:
        """All rows that the table holds, unless they take more than that."""
        dim = self.weights._source.table_dim(table)
        if isinstance(self.weights, Job) and max_bytes < np.inf:
            if self.weights.describe().tables[table].rows * dim * 4 > max_bytes:
                return None
            max_bytes = np.inf
        parts = []
        with self._unrounded() as weights:
            for ids, values in weights.scan_rows(table, average=self.average):
                parts.append((ids, values))
                if (max_bytes := max_bytes - values.nbytes) < 0:
                    return None
        # So that the parts are freed as soon as they are joined.
        return Rows.gathered((parts.pop() for _ in range(len(parts))), dim)

    def keep(self, table: str, *, for_good: bool) -> Reference:
        """Unless it is `for_good`, a checkpoint that this makes goes with the reference."""
        if isinstance(self.weights, Checkpoint):
            return Reference(self.weights.info.job, self.weights.info.id, table, "", self.weights)
        job, client = self.weights, self.weights._client
        # While a job does not change, a tag gives the same checkpoint again, to any rank.
        tag = f"state-dict-{job.describe().step}" if for_good else f"copy-{uuid.uuid4().hex}"
        try:
            taken = job._checkpoint(tag)  # Reading a state dict is no reason to send edits.
        except FailedPreconditionError as error:
            raise FailedPreconditionError(
                f"table {table!r} is beyond its max_carried_bytes, so it is saved as a reference "
                f"to a checkpoint, but {error}"
            ) from error
        delete_unused_checkpoints()
        opened = client.open_checkpoint(job.name, taken)
        reference = Reference(job.name, taken.id, table, client.address, opened)
        if not for_good:
            reference.delete_afterwards(client)
        return reference

    def _unrounded(self) -> contextlib.AbstractContextManager[Job | Checkpoint]:
        if isinstance(self.weights, Job) and self.weights._pull_dtype != "float32":
            return self.observed().job
        return contextlib.nullcontext(self.weights)
