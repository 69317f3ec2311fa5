"""Reads table rows for a model, from what was fetched ahead if that has them."""

import contextlib
import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from paramd._arrays import Floats, Ids
from paramd._launch import Worker
from paramd.checkpoint import Checkpoint
from paramd.errors import Error, FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.torch._snapshot import Reference, Rows, delete_unused_checkpoints

# The batch at hand, and the next.
_MAX_PREFETCHES = 2
_PATIENCE_SECONDS = 10

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Keeps torch.compile out of a function that calls the server."""
    return cast(_Function, torch.compiler.disable(function))


def distinct_ids(ids: Tensor) -> tuple[Ids, Tensor]:
    """The ids in ascending order, and where each of those given is among them."""
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise InvalidArgumentError(f"ids must be a tensor of integers, not {found}")
    if ids.is_nested:
        return _distinct_nested_ids(ids)
    signed = ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()
    distinct, places = torch.unique(signed, return_inverse=True)
    return distinct.cpu().numpy(), places


def _distinct_nested_ids(ids: Any) -> tuple[Ids, Tensor]:
    if ids.layout == torch.jagged:
        distinct, places = distinct_ids(ids.values())
        # With the same offsets, so that the result has the same ragged size.
        return distinct, torch.nested.nested_tensor_from_jagged(
            places,
            ids.offsets(),
            ids.lengths(),
            ids._ragged_idx,
            ids._maybe_min_seqlen,
            ids._maybe_max_seqlen,
        )
    parts = ids.unbind()
    distinct, places = distinct_ids(torch.cat([part.flatten() for part in parts]))
    pieces = zip(places.split([part.numel() for part in parts]), parts, strict=True)
    return distinct, torch.nested.nested_tensor([piece.view(part.shape) for piece, part in pieces])


def renormed(rows: Floats, max_norm: float, norm_type: float) -> Floats:
    values = torch.from_numpy(rows).clone()
    torch.embedding_renorm_(values, torch.arange(len(rows), device="cpu"), max_norm, norm_type)
    return values.numpy()


def differing(rows: Tensor, others: Tensor) -> Ids:
    """Their places. NaN equals NaN."""
    places = (rows != others).any(1).nonzero()[:, 0]
    same = torch.isclose(rows[places], others[places], rtol=0, atol=0, equal_nan=True)
    return places[~same.all(1)].cpu().numpy()


@dataclass
class _Batch:
    ids: dict[str, Ids]
    steps_left: int
    step: int | None
    """The job's before the lookup, until an evaluator has checked it."""
    rows: Future[dict[str, Floats]] = field(default_factory=Future)
    pid: int = field(default_factory=os.getpid)

    def find(self, table: str, ids: Ids) -> Floats | None:
        held = self.ids.get(table)
        # In a forked child no thread would finish the future.
        if held is None or held.size < ids.size or os.getpid() != self.pid:
            return None
        places = np.minimum(np.searchsorted(held, ids), held.size - 1)
        return self.rows.result()[table][places] if np.array_equal(held[places], ids) else None


class RowSource:
    """Shared by the tables of one job. Ids are distinct and ascending."""

    def __init__(
        self, weights: Job | Checkpoint, *, average: bool = False, owner: Worker | None = None
    ) -> None:
        self.weights = weights
        self.average = average
        self.has_optimizer = owner is not None
        """If so, it hears of each step, and its tables' edits will be sent."""
        self.has_sync_peers = owner is not None and owner.is_sync and owner.world_size > 1
        """If so, they are taken to run the same program."""
        self.is_async_worker = owner is not None and not owner.is_sync
        # A model may outlive its optimizer, and with it the optimizer's own server.
        self._owner = owner
        self._fetched: _Batch | None = None
        self._prefetched: deque[_Batch] = deque(maxlen=_MAX_PREFETCHES)

    @property
    def job(self) -> Job:
        assert isinstance(self.weights, Job)
        return self.weights

    @property
    def is_evaluator(self) -> bool:
        """Whether the rows change without its being told."""
        return not self.has_optimizer and isinstance(self.weights, Job)

    def read(self, table: str, ids: Ids) -> Floats:
        for batch in (self._fetched, *self._prefetched):
            if batch is None or (rows := batch.find(table, ids)) is None:
                continue
            if not self.is_evaluator or self._use_up(batch, table):
                return rows
        return self.weights.lookup(table, ids, average=self.average)

    def fetch(self, ids: Mapping[str, Ids]) -> None:
        batch = self._batch(ids, steps=1)
        batch.rows.set_result(self.weights.lookup(ids, average=self.average))
        self._fetched = batch

    def prefetch(self, ids: Mapping[str, Ids]) -> None:
        batch, average = self._batch(ids, steps=2), self.average

        def look_up() -> None:
            try:
                batch.rows.set_result(self.weights.lookup(ids, average=average))
            except BaseException as error:
                batch.rows.set_exception(error)

        threading.Thread(target=look_up, name="paramd-prefetch", daemon=True).start()
        self._prefetched.append(batch)

    def count_step(self) -> None:
        self._fetched = None
        for batch in self._prefetched:
            batch.steps_left -= 1
        while self._prefetched and self._prefetched[0].steps_left == 0:
            self._prefetched.popleft()

    def forget(self) -> None:
        self._fetched = None
        self._prefetched.clear()

    def release(self) -> None:
        self.has_optimizer = False
        self.forget()

    def answers(self) -> bool:
        """Unlike a read, it does not wait long for a server that may be gone for good."""
        if isinstance(self.weights, Checkpoint):
            return True
        client = self.weights._client
        try:
            patience = min(_PATIENCE_SECONDS, client._timeout or _PATIENCE_SECONDS)
            client._with_timeout(patience).describe_job(self.weights.name)
            self.weights.describe()  # It may have been closed or replaced.
        except Error:
            return False
        return True

    def observed(self) -> "RowSource":
        """The same rows through an opening of its own, which takes no seat and rounds nothing."""
        observer = self.job._client.open_job(self.job.name, role="observer")
        return RowSource(observer, average=self.average)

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
        tag = f"state-dict-{job._applied_step()}" if for_good else f"copy-{uuid.uuid4().hex}"
        # Reading a state dict is no reason to send the model's edits.
        before_saving, job.before_saving = job.before_saving, None
        try:
            taken = job.checkpoint(tag)
        except FailedPreconditionError as error:
            raise FailedPreconditionError(
                f"table {table!r} is beyond its max_carried_bytes, so it is saved as a reference "
                f"to a checkpoint, but {error}"
            ) from error
        finally:
            job.before_saving = before_saving
        delete_unused_checkpoints()
        opened = client.open_checkpoint(job.name, taken)
        reference = Reference(job.name, taken.id, table, client.address, opened)
        if not for_good:
            reference.delete_afterwards(client)
        return reference

    @contextlib.contextmanager
    def _unrounded(self) -> Iterator[Job | Checkpoint]:
        if isinstance(self.weights, Job) and self.weights._pull_dtype != "float32":
            with self.observed().job as observer:
                yield observer
        else:
            yield self.weights

    def _batch(self, ids: Mapping[str, Ids], steps: int) -> _Batch:
        return _Batch(dict(ids), steps, self.weights.step if self.is_evaluator else None)

    def _use_up(self, batch: _Batch, table: str) -> bool:
        """An evaluator's batch serves each table once, if it is not too old at its first use."""
        del batch.ids[table]
        step, batch.step = batch.step, None
        if step is not None and not 0 <= self.weights.step - step < batch.steps_left:
            batch.ids.clear()
            return False
        return True
