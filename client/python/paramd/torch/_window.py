"""The batches of a pipeline that have been read, and the calls that bring their rows."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from paramd._arrays import Floats, Ids
from paramd.results import PushResult
from paramd.torch._ids import Distinct
from paramd.torch._rows import lookup_of
from paramd.torch._table import Table

if TYPE_CHECKING:
    from paramd.torch._replica import Replica


@dataclass
class Slot:
    """A batch that has been read, and the request for its rows."""

    batch: Any
    ids: dict[Table, Distinct]
    error: Exception | None = None
    """From reading it. The batches before are trained first."""
    asked: dict[str, Distinct] = field(default_factory=dict)
    rows: Callable[[], dict[str, Floats]] = dict
    """It waits for those of `asked`."""
    generation: int | None = None
    """That of their source, when they were asked for."""


class Window:
    """One pass over a loader: the batch at hand, and those after it. It makes the replica's pushes.

    Calls are made in order. The last slot's rows are asked for with the present batch's push, or
    after that batch if it has none.
    """

    def __init__(self, replica: "Replica", slots: Iterator[Slot], staleness: int) -> None:
        self._replica, self._source = replica, replica.tables.source
        self._unread, self._staleness = slots, staleness
        self._slots: deque[Slot] = deque()
        self._number = -1
        self._has_stepped = False
        self._base_step: int | None = None
        self._thread = threading.current_thread()

    def advance(self) -> Slot | None:
        """Gives the model what the next batch is to see."""
        replica = self._replica
        if replica.pipeline is not self:
            replica.flush()
            self._source.forget()
            replica.pipeline = self
        if self._slots:
            self._slots.popleft()
        self._number += 1
        self._has_stepped, self._thread = False, threading.current_thread()
        # The loader works while the pushes do.
        while len(self._slots) < self._staleness + 2 and (slot := next(self._unread, None)):
            self._slots.append(slot)
        if not self._slots:
            return None
        slot, read_at = self._slots[0], replica.parameters.step
        if slot.error is not None:
            raise slot.error
        replica.finish_pushes(self._number - 1 - self._staleness)
        self._look_up_all_but_last()
        self._source.supply(slot.asked, slot.rows())
        # Without dense weights, only a push's result says at which step the rows were read.
        is_known = bool(replica.dense) or replica.parameters.step != read_at
        self._base_step = replica.parameters.step if is_known else None
        return slot

    def push(
        self,
        dense: Mapping[str, Floats],
        sparse: Mapping[str, tuple[Ids, Floats]],
        options: dict[str, Any],
        note: Callable[[PushResult], None],
    ) -> None:
        replica = self._replica
        # The loop may have been left, and then nothing would finish a push in the background.
        if self._has_stepped:
            replica.flush()
            self._source.forget()
            note(replica.push(dense, sparse, options)[0])
            return
        self._look_up_all_but_last(first=1)
        # Near the loader's end no batch is that far ahead.
        last = self._slots[-1] if len(self._slots) == self._staleness + 2 else Slot(None, {})
        asked, generation = self._served(last), self._source.generation
        if self._staleness:
            # A sync step takes each rank's next push, and would call an older one late.
            if not replica.worker.is_sync:
                options = options | {"base_step": self._base_step}
            reply = replica.start_push(self._number, dense, sparse, options, lookup_of(asked), note)
            last.rows = lambda: reply.result()[1]
        else:
            result, rows = replica.push(dense, sparse, options, lookup_of(asked))
            note(result)
            last.rows = lambda: rows
        last.asked, last.generation, self._has_stepped = asked, generation, True
        # A program that counts its batches, as Lightning does, never asks for one after the last.
        if len(self._slots) == 1:
            replica.flush()

    def leave(self) -> None:
        """It raises no push's error, which Python would ignore after a `break`."""
        if self._replica.pipeline is not self:
            return
        self._replica.pipeline = None
        self._source.forget()
        # The collector may end an abandoned loop on any thread, even on that of a push.
        if threading.current_thread() is self._thread:
            self._replica.flush_quietly()

    def _served(self, slot: Slot) -> dict[str, Distinct]:
        """Without the tables that have been loaded, or that another optimizer trains."""
        return {
            t.name: i for t, i in slot.ids.items() if t.held is None and t.source is self._source
        }

    def _look_up_all_but_last(self, first: int = 0) -> None:
        for slot in list(self._slots)[first : self._staleness + 1]:
            if slot.generation != self._source.generation:
                slot.asked, slot.generation = self._served(slot), self._source.generation
                slot.rows = self._source.start_lookup(slot.asked).result if slot.asked else dict
