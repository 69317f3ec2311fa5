"""Where an embedding's rows are: in this process, or in a job."""

import dataclasses
import logging
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from paramd import _arrays
from paramd._adapter.snapshots import Reference, Rows, Snapshot
from paramd._adapter.table_form import TableForm, init_keys
from paramd._adapter.table_loading import TableState
from paramd._adapter.table_source import TableSource
from paramd._arrays import Floats, Ids
from paramd._config import Typed
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.state import initial_rows

# Keras's layer saves its matrix under this key.
_MATRIX = "0"
_LISTED = {"ids", "rows", "table"}

_log = logging.getLogger("paramd")


@dataclass(frozen=True, eq=False)
class Remote:
    """A table on the servers."""

    source: TableSource
    name: str

    def read(self, ids: Ids) -> Floats:
        return self.source.weights.lookup(self.name, ids, average=self.source.average)

    def snapshot(self, max_bytes: float, *, for_good: bool = False) -> Snapshot:
        """Rows beyond `max_bytes` stay in a checkpoint, which is kept if it is `for_good`."""
        source = self.source
        # A reference cannot stand for averages.
        rows = source.scan(self.name, np.inf if source.average else max_bytes)
        init = source.weights.initializer(self.name)
        if rows is not None:
            return Snapshot(init, rows)
        if (base := self._keep(for_good=for_good)) is None:
            return self.snapshot(np.inf)
        return Snapshot(init, Rows.none(source.weights._source.table_dim(self.name)), base)

    def large_state(self, *, for_good: bool) -> TableState:
        kept = self._keep(for_good=for_good)
        return kept or self.source.weights.optimizer_state([self.name]).tables[self.name]

    def _keep(self, *, for_good: bool) -> Reference | None:
        # Keras has emptied the file by now, so an error would also lose the previous save.
        try:
            return self.source.keep(self.name, for_good=for_good)
        except FailedPreconditionError as error:
            _log.warning("paramd: %s. So all of it is brought to this worker", error)
            return None


Place: TypeAlias = Snapshot | Remote


class Table(TableForm):
    """An embedding's rows. An optimizer's job gets those that it does not have as a load."""

    def __init__(
        self,
        spec: dict[str, Any],
        max_carried_bytes: int,
        default_init: Typed,
        key: int,
        *,
        is_sparse: bool,
    ) -> None:
        super().__init__(spec, max_carried_bytes, default_init)
        self.is_sparse = is_sparse
        """Whether it takes the server's sparse rules as they are, and not Keras's."""
        init, rows = init_keys(self.declared_init), Rows.none(self.dim)
        drawn = {"key": str(key)} | init
        initial_rows(drawn, self.dim, rows.ids)  # It refuses a wrong one.
        self.place: Place = Snapshot(drawn, rows, has_drawn_key="key" not in init)
        self.lent: Place | None = None
        """What it shows for a while instead, which is no load."""
        self.name = ""
        self.is_new = True
        """Until it has been loaded, or has followed a job."""
        self.last_read: Snapshot | None = None
        """The job's rows, if the program has had their matrix since the last step."""

    def follow(self, remote: Remote) -> None:
        self.place, self.name, self.is_new, self.last_read = remote, remote.name, False, None

    def read(self, ids: Ids) -> Floats:
        self.check_ids(ids)
        return (self.lent or self.place).read(ids)

    def snapshot(self, *, for_good: bool = False) -> Snapshot:
        place = self.lent or self.place
        if isinstance(place, Snapshot):
            return place
        limit = np.inf if self.is_matrix else self.max_carried_bytes
        return place.snapshot(limit, for_good=for_good)

    def matrix(self, snapshot: Snapshot | None = None) -> Floats:
        if not self.is_matrix:
            size = "has no input_dim" if self.bound is None else "is beyond its max_carried_bytes"
            raise FailedPreconditionError(
                f"a paramd embedding that {size} cannot be read as a matrix; call the layer with "
                "the ids of the rows that you need"
            )
        snapshot = snapshot or self.snapshot()
        if self.lent is None and isinstance(self.place, Remote):
            self.last_read = snapshot
        return snapshot.read(np.arange(self.bound or 0))

    def hold(self, snapshot: Snapshot) -> None:
        self.check_ids(snapshot.rows.ids)
        snapshot = dataclasses.replace(snapshot, rows=self.as_stored(snapshot.rows))
        if self.lent is None:
            self.place, self.is_new = snapshot, False
        else:
            self.lent = snapshot

    def hold_matrix(self, matrix: ArrayLike, origin: Snapshot | None = None) -> None:
        """If it was made from `origin`, only the rows that differ count as written."""
        values = _arrays.floats("the embeddings", matrix).copy()
        is_whole = values.ndim == 2 and len(values) and self.bound in (None, len(values))
        if not is_whole or values.shape[1] != self.dim:
            raise InvalidArgumentError(
                f"the embedding has shape {[self.bound, self.dim]}, but was given an array of "
                f"shape {list(values.shape)}"
            )
        rows = Rows(np.arange(len(values)), values)
        if origin is not None:
            differs = (values != origin.read(rows.ids)).any(1)
            written = Rows(rows.ids[differs], values[differs])
            self.hold(dataclasses.replace(origin, rows=written.over(origin.rows)))
        elif isinstance(place := self.place, Snapshot):
            self.hold(dataclasses.replace(place, rows=rows, base=None))
        else:
            self.hold(Snapshot(place.source.weights.initializer(place.name), rows))

    def save(self, store: MutableMapping[str, Any]) -> None:
        """As Keras's layer does, or else as a PyTorch state dict has it."""
        snapshot = self.snapshot(for_good=True)
        if self.is_saved_as_matrix:
            store[_MATRIX] = snapshot.read(np.arange(self.bound or 0))
            return
        store["ids"], store["rows"] = snapshot.rows.ids, snapshot.rows.values
        store["table"] = np.frombuffer(snapshot.origin(), np.uint8)

    def load(self, store: Mapping[str, Any]) -> None:
        keys = set(store.keys())
        if keys == {_MATRIX}:
            self.hold_matrix(store[_MATRIX])
            return
        if keys != _LISTED:
            raise InvalidArgumentError(
                f"an embedding is saved as a matrix or as {sorted(_LISTED)}, but the file has "
                f"{sorted(keys)} in its place"
            )
        _, ids, values = _arrays.rows(self.name, self.dim, (store["ids"], store["rows"]))
        rows = Rows.listed([(ids.ravel(), values.reshape(-1, self.dim))], self.dim)
        snapshot = Snapshot.with_origin(rows, np.asarray(store["table"]).tobytes())
        if snapshot.base is not None:
            place = self.place
            snapshot.base.check(place.source.job._client if isinstance(place, Remote) else None)
        self.hold(snapshot)
