"""The embeddings of one optimizer, whose rows are in its job's tables."""

import contextlib
import dataclasses
import logging
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from paramd._adapter import table_loading
from paramd._adapter.rules import rule_of
from paramd._adapter.snapshots import Reference, Snapshot, delete_unused_checkpoints
from paramd._adapter.table_loading import TableState
from paramd._adapter.weight_files import ModelNames, WeightFiles
from paramd._adapter.worker import Worker
from paramd._arrays import Floats, Ids
from paramd.errors import ConfigWarning, Error
from paramd.job import Job
from paramd.results import JobStatus
from paramd.state import OptimizerState
from paramd.torch import _sparse, _table_state
from paramd.torch._digest import digest
from paramd.torch._rows import RowSource
from paramd.torch._table import Table

_log = logging.getLogger("paramd")


class Tables:
    """Keeps embeddings and tables alike. Open the job with `job_arguments`, then call `join`."""

    def __init__(
        self, parameters: Mapping[str, Tensor], model: nn.Module | None, *, sparse_as_tables: bool
    ) -> None:
        self.parameters: dict[str, Tensor] = {}
        """Those that it has taken, by their name on the server."""
        self.served: dict[str, Table] = {}
        self.copies: dict[str, _sparse.TableCopy] = {}
        sparse_modules = _sparse.sparse_modules(model) if sparse_as_tables else {}
        for name, parameter in parameters.items():
            if (table := Table.of(parameter)) is not None:
                self.served[Table.name_for(name)] = table
                self.parameters[Table.name_for(name)] = parameter
            elif modules := sparse_modules.get(id(parameter)):
                self.copies[name] = _sparse.TableCopy(name, parameter, modules)
                self.parameters[name] = parameter
        taken = set(map(id, self.parameters.values()))
        self._dense = [parameter for parameter in parameters.values() if id(parameter) not in taken]
        self.wanted_weights: dict[str, str] = {}
        """What a loaded state says of the rows that go with it."""
        self.own_rows: dict[str, Snapshot] = {}
        """What the served tables had, from `job_arguments` until `join`."""
        self._sent_loads: set[str] = set()
        # Loaded since the last push. Rows that are loaded later go with them.
        self._states: dict[str, TableState] = {}
        self._unsent_states: set[str] = set()
        self._has_left = False
        self._lost: list[str] = []

    def describe(self, names: ModelNames) -> None:
        for name, copy in self.copies.items():
            names.tables[name] = len(copy.weight), copy.weight.shape[1]
        for name, table in self.served.items():
            names.tables[name] = table.bound, table.dim
            # As in a state dict. "table" is the name of an embedding that is the whole model.
            names.aliases |= {f"{name}.weight": name, f"{name}.table": ""}
            if name == "table":
                names.aliases.setdefault("weight", name)

    def job_arguments(self, files: WeightFiles | None, *, has_seed: bool) -> dict[str, Any]:
        declared = table_loading.Declarations(has_seed=has_seed)
        for name, copy in self.copies.items():
            count, dim = copy.weight.shape
            declared.specs[name] = {"dim": dim, "rows": count, "init": "zeros"}
            declared.rows[name] = _sparse.all_rows(copy.weight)
        for name, table in self.served.items():
            if files and name in files.with_init:
                declared.specs[name] = table.spec
                continue
            if files and f"{name}.table" in files.names:
                own = _table_state.origin_in_files(files.path, f"{name}.table", table.dim)
            elif table.held is None and table.source and not table.source.is_reachable():
                self._lost.append(name)
                declared.add(name, table, None)
                continue
            else:
                # Now, since opening the job may replace the one that has them.
                own = table.snapshot(to_save=False)
            self.own_rows[name] = own
            declared.add(name, table, own)
        return declared.arguments()

    def join(self, worker: Worker) -> None:
        """Also brings the job's rows in, so no `pull` is needed."""
        self._worker, job = worker, worker.job
        self.source = RowSource(job, owner=worker)
        weakref.finalize(self, self.source.release)
        if not self.parameters:
            return
        status = job.describe()
        for name, own in self.own_rows.items():
            table_loading.load_undeclared(job, status, name, self.served[name], own)
        for name in self._lost:
            if not status.tables[name].rows:
                message = (
                    f"the job that had the rows of embedding {name!r} is gone, so they start anew"
                )
                warnings.warn(message, ConfigWarning, stacklevel=2)
        self.own_rows = {}
        for name, table in self.served.items():
            table.follow(name, self.source)
            table.trainer = self.source
        for name, copy in self.copies.items():
            copy.attach(self.source)
            self._find_moving_rows(name, status)

    def has_edits(self) -> bool:
        return (
            bool(self._unsent_states)
            or any(self._is_loaded(t) or t.has_edits() for t in self._trained().values())
            or any(
                c.was_loaded or c.edited_ids(before_push=False).size for c in self.copies.values()
            )
        )

    def send_edits(self, *, before_push: bool = False, overwrite: bool = False) -> None:
        """With `overwrite`, a sparse embedding's edited rows also erase other workers' updates."""
        served = self.served if before_push else self._trained()
        for table in served.values():
            table.trainer = self.source
            table.flush()
        if not overwrite:
            self._turn_loads_into_edits(served)
        loaded = {n: t.snapshot(to_save=False) for n, t in served.items() if self._is_loaded(t)}
        edits = {
            name: (table.edits.ids, table.unedited.values, table.edits.values)
            for name, table in served.items()
            if table.edits.ids.size and name not in loaded
        }
        edited = {
            name: copy.edited_ids(before_push=before_push)
            for name, copy in self.copies.items()
            if not copy.was_loaded
        }
        edits |= {
            n: self.copies[n].edit(i, overwrite=overwrite) for n, i in edited.items() if i.size
        }
        loaded_copies = [name for name in self.copies if name not in edited]
        # Or a slower rank would read the result, and make the same edit again.
        if self.source.has_sync_peers and (loaded or edits or loaded_copies):
            if before_push:
                self._worker.job.await_peers()
            elif any(table.could_be_edited_twice for table in served.values()) or any(
                copy.could_be_edited_twice(edited.get(name)) for name, copy in self.copies.items()
            ):
                self._worker.await_peers_outside_step()

        for name, snapshot in loaded.items():
            self._load_table(name, snapshot, self._states.get(name))
            self._sent_loads.add(name)
            served[name].follow(name, self.source)
        for name in loaded_copies:
            weight = self.copies[name].weight
            self._load_table(name, _sparse.all_rows(weight), self._states.get(name))
            self._sent_loads.add(name)
            self.copies[name].note_sent(np.arange(len(weight)))
        for name in sorted(self._unsent_states):
            self._load_table(name, None, self._states[name])
        if edits:
            self._worker.job.edit(sparse=edits)
            self.source.forget()
            for name in edits.keys() & self.served.keys():
                self.served[name].note_sent()
        for name, ids in edited.items():
            self.copies[name].note_sent(ids)

    def gradients(self) -> dict[str, tuple[Ids, Floats]]:
        found = {name: copy.gradient() for name, copy in self.copies.items()}
        for name, table in self.served.items():
            found[name] = table.take_gradient(self.parameters[name])
        return {name: rows for name, rows in found.items() if rows is not None}

    def frozen(self) -> list[str]:
        return [name for name in self.served if not self.parameters[name].requires_grad]

    def after_push(self, sparse: Mapping[str, tuple[Ids, Floats]]) -> None:
        self._states = {}
        self.source.count_step()
        if touched := {name: sparse[name][0] for name in self.copies if name in sparse}:
            for name, rows in self._worker.job.lookup(touched).items():
                self.copies[name].take(touched[name], rows)
        for table in self.served.values():
            table.last_read, table.was_read = None, False
        for copy in self.copies.values():
            copy.was_read = False
            if copy.is_edited_whole:
                copy.is_edited_whole = False
                copy.refresh()

    def pull(self) -> None:
        self.source.forget()
        for name, table in self.served.items():
            table.follow(name, self.source)
        for copy in self.copies.values():
            copy.overwrite()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        with contextlib.ExitStack() as tables:
            for table in self.served.values():
                table.flush()
            tables.callback(self.source.forget)
            tables.callback(setattr, self.source, "average", self.source.average)
            self.source.average = True
            self.source.forget()
            for name, table in self.served.items():
                tables.enter_context(table.following(name, self.source))
            for copy in self.copies.values():
                tables.enter_context(copy.restored_afterwards())
                copy.overwrite()
            yield

    def leave(self) -> None:
        """The embeddings are brought up to date, and no longer need this worker."""
        copies, self.copies = self.copies, {}
        served = {name: t for name, t in self._trained().items() if t.source is self.source}
        self._has_left = True
        self.source.release()
        delete_unused_checkpoints()
        for copy in copies.values():
            copy.detach()
        if not copies and not served:
            return
        if not self._worker.may_call():
            _log.warning(
                "paramd: the job does not answer, so embeddings such as %r may lack other "
                "workers' updates, or have no rows",
                next(iter(copies | served)),
            )
            return
        for copy in copies.values():
            copy.refresh()
        try:
            for table in served.values() if served and self.source.is_reachable() else ():
                table.detach(has_lasting_server=self._worker.own_server is None)
        except Error as error:  # The job has the rows, and their next use says what is wrong.
            _log.warning("paramd: the embeddings could not take their rows along: %s", error)

    def optimizer_state(
        self, dense_names: list[str], job: Job
    ) -> tuple[OptimizerState, dict[str, dict[str, Any]]]:
        states = {name: self._states[name] for name in self._unsent_states}
        status = job.describe() if self.parameters else None
        for name, table in self.served.items():
            is_large = status and table.is_too_large(status.tables[name].rows)
            if is_large and name not in states:
                states[name] = RowSource(job).keep(name, for_good=True)
        state = job.optimizer_state([*dense_names, *(self.parameters.keys() - states.keys())])
        states |= state.tables
        entries = {name: self._entry(name, states[name], status) for name in states if status}
        return dataclasses.replace(state, tables={}), entries

    def check_state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        for name, state in self._parsed(entries).items():
            table_loading.check_state(self._worker.job, name, state)

    def load_state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self._states |= self._parsed(entries)
        self._unsent_states |= entries.keys()
        self.wanted_weights = {
            name: entry.get("weights", "")
            for name, entry in entries.items()
            if _table_state.is_ours(entry)
        }

    def was_loaded(self, name: str) -> bool:
        """Whether the program has replaced its rows since the job was joined."""
        if name in self._sent_loads:
            return True
        copy = self.copies.get(name)
        return copy.was_loaded if copy else self._is_loaded(self.served[name])

    def _entry(self, name: str, state: TableState, status: JobStatus) -> dict[str, Any]:
        table, parameter = self.served.get(name), self.parameters[name]
        if isinstance(state, Reference) or (table and table.key != "weight"):
            entry = _table_state.listed_entry(state)
        else:
            rule = rule_of(status, name)
            entry = _table_state.matrix_entry(state, len(parameter), rule)
        # Dense weights that are trained show whether a model has been loaded. Others do not.
        if any(dense.requires_grad for dense in self._dense):
            return entry | {"weights": ""}
        if name in self.copies:
            self.copies[name].refresh()
        return entry | {"weights": "loaded" if table else digest(parameter)}

    def _turn_loads_into_edits(self, served: Mapping[str, Table]) -> None:
        """To change a state dict and load it must not erase what async peers did meanwhile."""
        tables = [t for n, t in served.items() if t.held and t.last_read and n not in self._states]
        copies = [
            copy
            for name, copy in self.copies.items()
            if copy.was_loaded and copy.was_read and name not in self._states
        ]
        if self._worker.is_sync or not (tables or copies):
            return
        if self._worker.has_other_workers():
            for table in tables:
                table.turn_load_into_edits()
            for copy in copies:
                copy.was_loaded = False

    def _trained(self) -> dict[str, Table]:
        """Without those that a later optimizer has taken over."""
        tables = {} if self._has_left else self.served
        return {name: table for name, table in tables.items() if table.trainer is self.source}

    def _is_loaded(self, table: Table) -> bool:
        return table.held is not None or table.source is not self.source

    def _parsed(self, entries: Mapping[str, Mapping[str, Any]]) -> dict[str, TableState]:
        states = {}
        for name, entry in entries.items():
            rows, dim = self.parameters[name].shape
            states[name] = _table_state.optimizer_state(name, entry, rows or None, dim)
        return states

    def _load_table(
        self, name: str, rows: Snapshot | tuple[Ids, Floats] | None, state: TableState | None
    ) -> None:
        job = self._worker.job
        table_loading.load_table(job, name, rows, state)
        self.source.forget()
        self._unsent_states -= set() if state is None else {name}
        if state is not None and name in self.copies:
            self._find_moving_rows(name, job.describe())

    def _find_moving_rows(self, name: str, status: JobStatus) -> None:
        """torch.optim.SGD moves each row that has momentum, also if the batch lacks it."""
        rule, copy = rule_of(status, name), self.copies[name]
        # With a decay it refuses sparse gradients.
        if rule["type"] != "sgd" or not rule["momentum"] or rule["weight_decay"]:
            return
        if rule["dampening"]:  # Only its very first gradient is spared that.
            copy.moving = np.arange(len(copy.weight))
        elif status.step or name in self._states:
            state = self._worker.job.optimizer_state([name]).tables[name]
            copy.moving = state["ids"][state["momentum_buffer"].any(1)]
        else:
            copy.moving = np.empty(0, np.int64)
