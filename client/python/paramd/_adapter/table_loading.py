"""Gives a job the rows and optimizer state that an embedding has."""

from typing import Any, TypeAlias

from paramd._adapter.snapshots import Reference, Snapshot
from paramd._adapter.table_form import TableForm, init_keys
from paramd._arrays import Floats, Ids
from paramd.job import Job
from paramd.results import JobStatus
from paramd.state import State

# A table's optimizer state. An empty dict is none.
TableState: TypeAlias = State | Reference


class Declarations:
    """The tables with which a job is opened."""

    def __init__(self, *, has_seed: bool) -> None:
        self.specs: dict[str, dict[str, Any]] = {}
        self.rows: dict[str, tuple[Ids, Floats]] = {}
        self._has_seed = has_seed

    def add(self, name: str, form: TableForm, own: Snapshot | None) -> None:
        # Only the key of the present init, since all workers must declare the same.
        init = init_keys(form.declared_init)
        self.specs[name] = form.spec | {"init": init}
        if own is None:
            return
        if not (self._has_seed and own.has_drawn_key):
            init["key"] = own.init["key"]
        if own.base is None and own.rows.ids.size:
            self.rows[name] = own.rows.ids, own.rows.values

    def arguments(self) -> dict[str, Any]:
        return {"tables": self.specs, "rows": self.rows} if self.rows else {"tables": self.specs}


def load_undeclared(job: Job, status: JobStatus, name: str, form: TableForm, own: Snapshot) -> None:
    """What `open_job` cannot take. Every rank of a job that begins makes the same load."""
    if status.step and (status.tables[name].rows or not job.created):
        return
    init = {key: value for key, value in own.init.items() if key != "key"}
    if own.base is not None:
        load_table(job, name, own, None)
    elif not init.items() <= init_keys(form.declared_init).items():
        job.load_table(name, init=init)


def check_state(job: Job, name: str, state: TableState) -> None:
    _load(job, name, None, state, dry_run=True)


def load_table(
    job: Job, name: str, rows: Snapshot | tuple[Ids, Floats] | None, state: TableState | None
) -> None:
    """What is None stays as it is."""
    if not isinstance(rows, Snapshot):
        _load(job, name, rows, state)
    elif rows.base is None:
        _load(job, name, (rows.rows.ids, rows.rows.values), state, init=rows.init)
    else:
        _load(job, name, rows.base, state)
        if rows.rows.ids.size:
            job.assign_rows(name, rows.rows.ids, rows.rows.values)


def _load(
    job: Job,
    name: str,
    rows: tuple[Ids, Floats] | Reference | None,
    state: TableState | None,
    **options: Any,
) -> None:
    parts: dict[str, Any] = {"rows": rows, "state": state}
    sources = {part.table for part in parts.values() if isinstance(part, Reference)}
    if len(sources) > 1:
        _load(job, name, rows, None)
        _load(job, name, None, state)
        return
    for key, part in parts.items():
        if isinstance(part, Reference):
            parts[key] = part.open(job._client)
    job.load_table(name, **parts, **options, source_name=next(iter(sources), None))
