"""A table's contents at one moment, in memory or in a checkpoint."""

import json
import logging
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paramd._adapter import probe
from paramd._arrays import Floats, Ids
from paramd.checkpoint import Checkpoint
from paramd.client import Client, connect
from paramd.errors import Error, FailedPreconditionError, InvalidArgumentError, NotFoundError
from paramd.state import initial_rows

_log = logging.getLogger("paramd")
_unused: deque[tuple[Client, str, str, int]] = deque()


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows, by distinct ids that ascend. The arrays are never written, and may be shared."""

    ids: Ids
    values: Floats

    @staticmethod
    def none(dim: int) -> "Rows":
        return Rows(np.empty(0, np.int64), np.empty((0, dim), np.float32))

    @staticmethod
    def gathered(parts: Iterable[tuple[Ids, Floats]], dim: int) -> "Rows":
        """Of an id that comes twice, the first counts."""
        none = Rows.none(dim)
        all_ids, all_values = zip((none.ids, none.values), *parts, strict=True)
        ids, firsts = np.unique(np.concatenate(all_ids), return_index=True)
        values = np.concatenate(all_values)
        del all_values
        return Rows(ids, values[firsts])

    @staticmethod
    def listed(parts: Sequence[tuple[Ids, Floats]], dim: int) -> "Rows":
        """Of a file, in which no id may come twice."""
        rows = Rows.gathered(parts, dim)
        if rows.ids.size < sum(len(ids) for ids, _ in parts):
            raise InvalidArgumentError("an id comes twice")
        return rows

    def over(self, older: "Rows") -> "Rows":
        if not self.ids.size or not older.ids.size:
            return self if self.ids.size else older
        parts = [(self.ids, self.values), (older.ids, older.values)]
        return Rows.gathered(parts, self.values.shape[1])

    def fill(self, ids: Ids, out: Floats) -> NDArray[np.bool_]:
        """Writes the rows that it has into `out`, and returns which those are."""
        if not self.ids.size:
            return np.zeros(ids.size, np.bool_)
        places = np.minimum(np.searchsorted(self.ids, ids), self.ids.size - 1)
        found: NDArray[np.bool_] = self.ids[places] == ids
        out[found] = self.values[places[found]]
        return found


def _delete(client: Client, job: str, checkpoint: str, pid: int) -> None:
    if os.getpid() != pid:
        return
    try:
        probe.with_short_timeout(client).delete_checkpoint(job, checkpoint)
    except FailedPreconditionError:  # A job's newest must stay until there is another.
        _unused.append((client, job, checkpoint, pid))
    except Error as error:
        _log.info("paramd: checkpoint %s of job %r was not deleted: %s", checkpoint, job, error)


def delete_unused_checkpoints() -> None:
    for _ in range(len(_unused)):
        _delete(*_unused.popleft())


class Reference:
    """A reference to a table in a checkpoint. `address` is where that was made."""

    def __init__(
        self, job: str, checkpoint: str, table: str, address: str, opened: Checkpoint | None = None
    ) -> None:
        self.job, self.checkpoint, self.table, self.address = job, checkpoint, table, address
        self._opened = opened
        self._deletion: weakref.finalize[..., Reference] | None = None

    def delete_afterwards(self, client: Client) -> None:
        """The checkpoint goes with this object, unless that has been saved."""
        self._deletion = weakref.finalize(
            self, _delete, client, self.job, self.checkpoint, os.getpid()
        )

    def saved(self) -> dict[str, str]:
        """The arguments that make it again."""
        if self._deletion is not None:
            self._deletion.detach()
        return {key: getattr(self, key) for key in ("job", "checkpoint", "table", "address")}

    def open(self, client: Client | None = None) -> Checkpoint:
        """Asks `client` first, since the data folder may have moved to its server."""
        self._search(client)
        if self._opened is None:
            raise self._not_found()
        return self._opened

    def check(self, client: Client | None) -> None:
        """If no server answers and there is no optimizer yet, its server may still have it."""
        was_denied = self._search(client)
        if self._opened is None and (was_denied or client is not None):
            raise self._not_found()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, tuple(self.saved().values())

    def _search(self, client: Client | None) -> bool:
        """Returns whether a server lacks it."""
        was_denied = False
        for server in self._servers(client):
            try:
                self._opened = server.open_checkpoint(self.job, self.checkpoint)
                break
            except (NotFoundError, FailedPreconditionError):
                was_denied = True
        return was_denied

    def _servers(self, client: Client | None) -> Iterator[Client]:
        if client is not None:
            yield client
        if self._opened is not None:
            return
        # An address that comes from a file is not shown this process's token.
        places: dict[str, dict[str, Any]] = {self.address: {"token": "", "credentials": ""}}
        places[os.environ.get("PARAMD_ADDRESS", "")] = {}
        for address, security in reversed(places.items()):
            if address and (client is None or address != client.address):
                try:
                    connect(address, timeout=probe.TIMEOUT_SECONDS, **security)
                except Error:
                    continue
                yield connect(address, **security)

    def _not_found(self) -> NotFoundError:
        return NotFoundError(
            f"table {self.table!r} was saved as a reference to checkpoint {self.checkpoint} of job "
            f"{self.job!r}, which cannot be found; give the optimizer, or PARAMD_ADDRESS, the "
            "address of a server that has it"
        )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A whole table. An id that `rows` lacks reads from `base`, or else as its initial value."""

    init: dict[str, Any]
    rows: Rows
    base: Reference | None = None
    has_drawn_key: bool = False
    """The key of `init` came from the framework's generator, so a job's `seed` goes before it."""

    @staticmethod
    def with_origin(rows: Rows, text: bytes) -> "Snapshot":
        """`text` is what `origin` gave."""
        try:
            origin = json.loads(text)
            init, base = dict(origin["init"]), origin["base"] and Reference(**origin["base"])
        except (ValueError, TypeError, KeyError):
            raise InvalidArgumentError("'table' is not what a paramd embedding saves") from None
        initial_rows(init, rows.values.shape[1], rows.ids[:0])  # It refuses a wrong one.
        return Snapshot(init, rows, base)

    def origin(self) -> bytes:
        """For a file: where the ids that `rows` lacks read from."""
        origin = {"init": self.init, "base": self.base and self.base.saved()}
        return json.dumps(origin, ensure_ascii=False).encode()

    def difference_from(self, older: "Snapshot") -> tuple[Ids, Floats, Floats] | None:
        """The rows that differ, before and after, unless no list can hold them."""
        if self.base or older.base or self.init != older.init:
            return None
        ids = np.union1d(self.rows.ids, older.rows.ids)
        before, after = older.read(ids), self.read(ids)
        changed = (before != after).any(1)
        return ids[changed], before[changed], after[changed]

    def read(self, ids: Ids) -> Floats:
        dim = self.rows.values.shape[1]
        values = np.empty((ids.size, dim), np.float32)
        absent = ~self.rows.fill(ids, values)
        if not absent.any():
            return values
        if self.base is None:
            values[absent] = initial_rows(self.init, dim, ids[absent])
        else:
            values[absent] = self.base.open().lookup(self.base.table, ids[absent])
        return values
