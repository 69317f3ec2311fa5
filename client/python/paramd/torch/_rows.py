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

from paramd._arrays import Floats, Ids
from paramd._weights import Weights
from paramd.errors import InvalidArgumentError

# The batch at hand, and the next.
_MAX_PREFETCHES = 2

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Keeps torch.compile out of a function that calls the server."""
    return cast(_Function, torch.compiler.disable(function))


def distinct_ids(ids: Tensor) -> tuple[Ids, Tensor]:
    """The ids in ascending order, and where each of those given is among them."""
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise InvalidArgumentError(f"ids must be a tensor of integers, not {found}")
    signed = ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()
    distinct, places = torch.unique(signed, return_inverse=True)
    return distinct.cpu().numpy(), places


@dataclass
class _Batch:
    ids: Mapping[str, Ids]
    steps_left: int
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

    def __init__(self, weights: Weights, *, average: bool = False, owner: object = None) -> None:
        self.weights = weights
        self.average = average
        # A model may outlive its optimizer, and with it the optimizer's own server.
        self._owner = owner
        self._fetched: _Batch | None = None
        self._prefetched: deque[_Batch] = deque(maxlen=_MAX_PREFETCHES)

    def read(self, table: str, ids: Ids) -> Floats:
        for batch in (self._fetched, *self._prefetched):
            if batch is not None and (rows := batch.find(table, ids)) is not None:
                return rows
        return self.weights.lookup(table, ids, average=self.average)

    def fetch(self, ids: Mapping[str, Ids]) -> None:
        batch = _Batch(ids, steps_left=1)
        batch.rows.set_result(self.weights.lookup(ids, average=self.average))
        self._fetched = batch

    def prefetch(self, ids: Mapping[str, Ids]) -> None:
        batch, average = _Batch(ids, steps_left=2), self.average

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
