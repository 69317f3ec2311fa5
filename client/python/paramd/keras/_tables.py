"""The embeddings of one optimizer, whose rows are in its job's tables."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping

import numpy as np

from paramd._adapter import table_loading
from paramd._adapter.snapshots import Reference, Rows, Snapshot, delete_unused_checkpoints
from paramd._adapter.table_loading import TableState
from paramd._adapter.table_source import TableSource
from paramd._adapter.weight_files import WeightFiles
from paramd._adapter.worker import Worker
from paramd.errors import Error, FailedPreconditionError, InvalidArgumentError
from paramd.keras._replica import Replica
from paramd.keras._rule import Rule
from paramd.keras._table import Place, Remote, Table
from paramd.results import JobStatus

# Without momentum or decay, these leave a row alone if its gradient is zero.
_STILL_RULES = ("sgd", "adagrad", "rowwise_adagrad")

_log = logging.getLogger("paramd")


def check_rule(replica: Replica, rule: Rule) -> None:
    """A table's step updates only the batch's rows, which must not differ from Keras unasked."""
    keys = rule.keys
    for name, table in replica.tables.items():
        if table.is_sparse or name not in replica.places:
            continue
        if keys["type"] not in _STILL_RULES or keys.get("momentum"):
            cause, remedy = "this optimizer", "use Adagrad, or SGD without momentum"
        elif keys["weight_decay"] and name not in rule.undecayed:
            cause, remedy = "weight_decay", "exclude it from the decay"
        else:
            continue
        raise InvalidArgumentError(
            f"in Keras {cause} also changes the rows that a batch lacks, which paramd embedding "
            f"{name!r} does not; give the layer sparse=True to update only the batch's rows, or "
            + remedy
        )


def declarations(
    tables: Mapping[str, Table], files: WeightFiles | None, *, has_seed: bool
) -> table_loading.Declarations:
    """The tables hold their rows afterwards, since opening a job may replace the one with them."""
    declared = table_loading.Declarations(has_seed=has_seed)
    for name, table in tables.items():
        if files and name in files.with_init:
            declared.specs[name] = table.spec
            continue
        if isinstance(table.place, Remote) and not table.place.source.is_reachable():
            raise FailedPreconditionError(
                f"job {table.place.source.job.name!r}, which has the rows of embedding {name!r}, "
                "is gone or does not answer; load the model's weights, or make the layer anew"
            )
        table.place = table.snapshot()
        declared.add(name, table, table.place)
    return declared


@contextlib.contextmanager
def lending(tables: Mapping[str, Table], places: Mapping[str, Place]) -> Iterator[None]:
    kept = {name: tables[name].lent for name in places}
    try:
        for name, place in places.items():
            tables[name].lent = place
        yield
    finally:
        for name, place_before in kept.items():
            tables[name].lent = place_before


def averages_in(table: Table, state: TableState | Remote) -> Place:
    """For a state that no open job has."""
    if isinstance(state, Remote):
        return Remote(TableSource(state.source.weights, average=True), state.name)
    if isinstance(state, Reference):
        return Remote(TableSource(state.open(), average=True), state.table)
    own = table.snapshot()
    if "average" not in state:
        return own
    averages = Rows(state.get("ids", np.arange(len(state["average"]))), state["average"])
    is_updated = np.broadcast_to(state["updates"] > 0, averages.ids.shape)
    updated = Rows(averages.ids[is_updated], averages.values[is_updated])
    return dataclasses.replace(own, rows=updated.over(own.rows))


class Tables:
    """Keeps embeddings and tables alike, in a job that was opened with `declarations`."""

    def __init__(
        self, replica: Replica, worker: Worker, status: JobStatus, files: WeightFiles | None
    ) -> None:
        self._tables, self._worker = replica.tables, worker
        self._trained = set(replica.places)
        self.frozen = [name for name in self._tables if name not in self._trained]
        self._source = TableSource(worker.job, owner=worker)
        for name, table in self._tables.items():
            if isinstance(table.place, Snapshot) and not (files and name in files.with_init):
                table_loading.load_undeclared(worker.job, status, name, table, table.place)
        if worker.job.created and not worker.is_given_weights:
            self.follow()

    def follow(self) -> None:
        """The embeddings read from the job, and drop what they hold."""
        for name, table in self._tables.items():
            table.follow(Remote(self._source, name))

    def loaded(self) -> list[str]:
        """Those whose rows are not the job's. Another job may be training a frozen one."""
        return [
            name
            for name, table in self._tables.items()
            if isinstance(table.place, Snapshot)
            or (name in self._trained and not self._follows(table))
        ]

    def send_loads(self, *, before_push: bool = False) -> None:
        loaded = self.loaded()
        # Or a slower rank would read the result, and make the same edit again.
        if loaded and self._source.has_sync_peers:
            if before_push:
                self._worker.job.await_peers()
            elif any(self._tables[name].last_read for name in loaded):
                self._worker.await_peers_outside_step()
        for name in loaded:
            if not self._send_as_edit(name):
                self._load(name, None)
        for table in self._tables.values() if before_push else ():
            table.last_read = None

    def check_states(self, states: Mapping[str, TableState]) -> None:
        for name, state in states.items():
            table_loading.check_state(self._worker.job, name, state)

    def load_states(self, states: Mapping[str, TableState], *, with_rows: bool) -> None:
        """Rows that the program has never loaded do not go with a state that it has."""
        loaded = [name for name in self.loaded() if with_rows and not self._tables[name].is_new]
        for name in loaded:
            self._load(name, states.get(name))
        for name, state in states.items():
            if name not in loaded:
                self._tables[name].last_read = None  # Rows that come next go with this state.
                table_loading.load_table(self._worker.job, name, None, state)

    def large(self) -> dict[str, Remote]:
        """The trained ones whose state stays on the servers, through an opening of their own."""
        trained = {name: t for name, t in self._tables.items() if name in self._trained}
        if not trained or self._worker.own_server is not None:
            return {}
        held = self._worker.job.describe().tables
        names = [name for name, table in trained.items() if table.is_too_large(held[name].rows)]
        source = self._source.observed() if names else self._source
        return {name: Remote(source, name) for name in names}

    def averages(self) -> dict[str, Place]:
        source = TableSource(self._worker.job, average=True)
        return {name: Remote(source, name) for name in self._tables if name in self._trained}

    def hold(self) -> None:
        """Another model is about to load its rows into the job."""
        for table in filter(self._follows, self._tables.values()):
            table.place = table.snapshot()

    def leave(self) -> None:
        """The embeddings no longer need this worker. Large ones go on reading from the job."""
        delete_unused_checkpoints()
        tables = {name: table for name, table in self._tables.items() if self._follows(table)}
        if not tables:
            return
        try:
            if not (self._worker.may_call() and self._source.is_reachable()):
                raise FailedPreconditionError("the job does not answer")
            for name, table in tables.items():
                limit = table.max_carried_bytes if self._worker.own_server is None else np.inf
                if (rows := self._source.scan(name, limit)) is None:
                    table.place = Remote(self._source.observed(), name)
                else:
                    table.place = Snapshot(self._worker.job.initializer(name), rows)
        except Error as error:  # The job has the rows, and their next use says what is wrong.
            _log.warning("paramd: the embeddings could not take their rows along: %s", error)

    def _follows(self, table: Table) -> bool:
        return isinstance(table.place, Remote) and table.place.source is self._source

    def _send_as_edit(self, name: str) -> bool:
        """To change the matrix and assign it must not erase what async peers did meanwhile."""
        table = self._tables[name]
        if not (table.last_read and self._source.is_async_worker):
            return False
        if not self._worker.has_other_workers():
            return False
        if (difference := table.snapshot().difference_from(table.last_read)) is None:
            return False
        if difference[0].size:
            self._worker.job.edit(sparse={name: difference})
        table.follow(Remote(self._source, name))
        return True

    def _load(self, name: str, state: TableState | None) -> None:
        table = self._tables[name]
        table_loading.load_table(self._worker.job, name, table.snapshot(), state)
        table.follow(Remote(self._source, name))
