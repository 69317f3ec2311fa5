"""Reads table rows for a model, from what was fetched ahead if that has them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from paramd._adapter.table_source import TableSource
from paramd._adapter.worker import Worker
from paramd._arrays import Floats, Ids
from paramd.checkpoint import Checkpoint
from paramd.job import Job
from paramd.torch._ids import Distinct

# The batch at hand, and the next.
_MAX_PREFETCHES = 2

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Keeps torch.compile out of a function that calls the server."""
    return cast(_Function, torch.compiler.disable(function))


def renormed(rows: Floats, max_norm: float, norm_type: float) -> Floats:
    values = torch.from_numpy(rows.copy())
    torch.embedding_renorm_(values, torch.arange(len(rows), device="cpu"), max_norm, norm_type)
    return values.numpy()


def differing(rows: Tensor, others: Tensor) -> Ids:
    """Their places. NaN equals NaN."""
    places = (rows != others).any(1).nonzero()[:, 0]
    same = torch.isclose(rows[places], others[places], rtol=0, atol=0, equal_nan=True)
    return places[~same.all(1)].cpu().numpy()


@dataclass
class _Batch:
    """Rows that were fetched ahead, by table."""

    ids: dict[str, Distinct]
    steps_left: int
    step: int | None
    """The job's before the lookup, until an evaluator has checked it."""
    rows: Future[dict[str, Floats]] = field(default_factory=Future)
    pid: int = field(default_factory=os.getpid)

    def find(self, table: str, ids: Ids) -> Floats | None:
        # In a forked child no thread would finish the future.
        if table not in self.ids or os.getpid() != self.pid:
            return None
        held = self.ids[table].ids
        if held is ids:
            rows = self.rows.result()[table].view()
            rows.flags.writeable = False
            return rows
        if held.size < ids.size:
            return None
        places = np.minimum(np.searchsorted(held, ids), held.size - 1)
        return self.rows.result()[table][places] if np.array_equal(held[places], ids) else None


def lookup_of(ids: Mapping[str, Distinct]) -> dict[str, Ids]:
    return {table: distinct.ids for table, distinct in ids.items()}


class RowSource(TableSource):
    """It keeps the rows that were fetched ahead. Ids are distinct and ascending."""

    def __init__(
        self, weights: Job | Checkpoint, *, average: bool = False, owner: Worker | None = None
    ) -> None:
        super().__init__(weights, average=average, owner=owner)
        self.has_optimizer = owner is not None
        """If so, it hears of each step, and its tables' edits will be sent."""
        self._generation = 0
        self._row_writes = 0
        self._supplied: _Batch | None = None
        self._fetched: _Batch | None = None
        self._prefetched: deque[_Batch] = deque(maxlen=_MAX_PREFETCHES)

    @property
    def is_evaluator(self) -> bool:
        """Whether the rows change without its being told."""
        return not self.has_optimizer and isinstance(self.weights, Job)

    @property
    def generation(self) -> int:
        """It rises whenever rows that were read earlier must no longer be used."""
        self._notice_writes()
        return self._generation

    def known(self, table: str, given: Ids) -> Distinct | None:
        """Spares deduplicating the ids again, if they are those that were fetched."""
        found = (batch.ids.get(table) for batch in self._batches())
        return next((one for one in found if one and np.array_equal(one.given, given)), None)

    def read(self, ids: Mapping[str, Ids], *, is_pass: bool) -> dict[str, Floats]:
        """With at most one lookup. Rows that it keeps come as arrays that cannot be written.

        A pipeline's rows may lack the last pushes, so they serve a forward pass and never an edit.
        """
        batches = [batch for batch in self._batches() if is_pass or batch is not self._supplied]
        kept = {table: self._find(batches, table, own) for table, own in ids.items()}
        found = {table: rows for table, rows in kept.items() if rows is not None}
        if missing := {table: own for table, own in ids.items() if table not in found}:
            found |= self.weights.lookup(missing, average=self.average)
        return found

    def start_lookup(self, ids: Mapping[str, Distinct]) -> Future[dict[str, Floats]]:
        """It follows the worker's pushes so far, and comes before its later ones."""
        assert self._owner is not None
        weights, wanted, average = self.weights, lookup_of(ids), self.average
        return self._owner.job.background.start(lambda: weights.lookup(wanted, average=average))

    def supply(self, ids: Mapping[str, Distinct], rows: dict[str, Floats]) -> None:
        """A pipeline's batch, for use until the next step or the next batch."""
        self._supplied = self._batch(ids, steps=1)
        self._supplied.rows.set_result(rows)

    def fetch(self, ids: Mapping[str, Distinct]) -> None:
        self._notice_writes()
        if supplied := self._supplied:
            ids = {t: own for t, own in ids.items() if supplied.find(t, own.ids) is None}
        batch = self._batch(ids, steps=1)
        batch.rows.set_result(
            self.weights.lookup(lookup_of(ids), average=self.average) if ids else {}
        )
        self._fetched = batch

    def prefetch(self, ids: Mapping[str, Distinct]) -> None:
        self._notice_writes()
        batch, average = self._batch(ids, steps=2), self.average

        def look_up() -> None:
            try:
                batch.rows.set_result(self.weights.lookup(lookup_of(ids), average=average))
            except BaseException as error:
                batch.rows.set_exception(error)

        threading.Thread(target=look_up, name="paramd-prefetch", daemon=True).start()
        self._prefetched.append(batch)

    def count_step(self) -> None:
        self._supplied = self._fetched = None
        for batch in self._prefetched:
            batch.steps_left -= 1
        while self._prefetched and self._prefetched[0].steps_left == 0:
            self._prefetched.popleft()

    def forget(self) -> None:
        self._generation += 1
        self._supplied = self._fetched = None
        self._prefetched.clear()

    def release(self) -> None:
        self.has_optimizer = False
        self.forget()

    def _notice_writes(self) -> None:
        """Those that the program makes through `optimizer.job`."""
        if self._owner is not None and self._owner.job.row_writes != self._row_writes:
            self._row_writes = self._owner.job.row_writes
            self.forget()

    def _batches(self) -> list[_Batch]:
        self._notice_writes()
        return [batch for batch in (self._supplied, self._fetched, *self._prefetched) if batch]

    def _find(self, batches: list[_Batch], table: str, ids: Ids) -> Floats | None:
        for batch in batches:
            rows = batch.find(table, ids)
            if rows is not None and (not self.is_evaluator or self._consume(batch, table)):
                return rows
        return None

    def _batch(self, ids: Mapping[str, Distinct], steps: int) -> _Batch:
        return _Batch(dict(ids), steps, self.weights.step if self.is_evaluator else None)

    def _consume(self, batch: _Batch, table: str) -> bool:
        """An evaluator's batch serves each table once, if it is not too old at its first use."""
        del batch.ids[table]
        step, batch.step = batch.step, None
        if step is not None and not 0 <= self.weights.step - step < batch.steps_left:
            batch.ids.clear()
            return False
        return True
