"""The embeddings of one optimizer, whose rows are in its job's tables."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from paramd._arrays import Floats, Ids
from paramd._launch import Worker
from paramd._model_weights import ModelNames, WeightFiles
from paramd.errors import InvalidArgumentError
from paramd.job import Job
from paramd.results import PushResult
from paramd.torch import _sparse
from paramd.torch._rows import RowSource
from paramd.torch._table import DEFAULT_INIT, Table

if TYPE_CHECKING:
    from paramd import OptimizerState

_log = logging.getLogger("paramd")


class Tables:
    """Open the job with `job_arguments`, then call `join`."""

    def __init__(
        self, parameters: Mapping[str, Tensor], model: nn.Module | None, *, sparse_as_tables: bool
    ) -> None:
        self.parameters: dict[str, Tensor] = {}
        """Those that it has taken, by their name on the server."""
        self._served: dict[str, Table] = {}
        self._copies: dict[str, _sparse.TableCopy] = {}
        sparse_modules = _sparse.sparse_modules(model) if sparse_as_tables else {}
        for name, parameter in parameters.items():
            if (table := Table.of(parameter)) is not None:
                self._served[Table.name_for(name)] = table
                self.parameters[Table.name_for(name)] = parameter
            elif modules := sparse_modules.get(id(parameter)):
                self._copies[name] = _sparse.TableCopy(name, parameter, modules)
                self.parameters[name] = parameter

    def describe(self, names: ModelNames) -> None:
        for name, copy in self._copies.items():
            names.tables[name] = len(copy.weight), copy.weight.shape[1]
        for name, table in self._served.items():
            names.tables[name] = table.spec.get("rows"), table.spec["dim"]
            names.aliases[f"{name}.weight"] = name  # As in the state dict of an nn.Embedding.

    def job_arguments(self, files: WeightFiles | None, *, has_seed: bool) -> dict[str, Any]:
        copied = {
            name: {"dim": copy.weight.shape[1], "rows": len(copy.weight), "init": "zeros"}
            for name, copy in self._copies.items()
        }
        served = {
            name: table.spec if files and name in files.with_init else DEFAULT_INIT | table.spec
            for name, table in self._served.items()
        }
        arguments: dict[str, Any] = {"tables": copied | served}
        if self._copies:
            arguments["rows"] = {n: _sparse.all_rows(c.weight) for n, c in self._copies.items()}
        return arguments

    def join(self, worker: Worker) -> None:
        """Also brings the job's rows in, so no `pull` is needed."""
        self._worker = worker
        self._source = RowSource(worker.job, owner=worker)
        for name, table in self._served.items():
            table.bind(name, self._source)
        for copy in self._copies.values():
            copy.attach(self._source)
        self.pull()

    def has_edits(self) -> bool:
        return any(copy.is_changed() for copy in self._copies.values())

    def send_edits(self, *, before_push: bool = False) -> None:
        for name, copy in self._copies.items():
            if copy.is_changed():
                edits = copy.edits()
                self._worker.job.assign(sparse={name: edits})
                copy.note_assigned(edits[0])

    def gradients(self) -> dict[str, tuple[Ids, Floats]]:
        sparse = {
            name: _sparse.gradient_rows(copy.weight.grad)
            for name, copy in self._copies.items()
            if copy.weight.grad is not None
        }
        for name, table in self._served.items():
            if (rows := table.take_gradient(self.parameters[name])) is not None:
                sparse[name] = rows
        return sparse

    def after_push(self, sparse: Mapping[str, tuple[Ids, Floats]], result: PushResult) -> None:
        self._source.count_step()
        if touched := {name: sparse[name][0] for name in self._copies if name in sparse}:
            for name, rows in self._worker.job.lookup(touched).items():
                self._copies[name].take(touched[name], rows)
        if result.steps_lost or result.pushes_lost:
            self._source.forget()

    def pull(self) -> None:
        self._source.forget()
        for copy in self._copies.values():
            copy.overwrite()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        was_averaged, self._source.average = self._source.average, True
        try:
            with contextlib.ExitStack() as copies:
                for copy in self._copies.values():
                    copies.enter_context(copy.restored_afterwards())
                self.pull()
                yield
        finally:
            self._source.average = was_averaged
            self._source.forget()

    def leave(self) -> None:
        """The sparse embeddings are brought up to date, and are plain modules again."""
        copies, self._copies = self._copies, {}
        for copy in copies.values():
            copy.detach()
        if copies and not self._worker.is_worth_a_last_read():
            _log.warning(
                "paramd: the job does not answer, so sparse embeddings such as %r may lack other "
                "workers' updates",
                next(iter(copies)),
            )
            return
        for copy in copies.values():
            copy.refresh()

    def optimizer_state(
        self, dense_names: list[str], job: Job
    ) -> tuple["OptimizerState", dict[str, dict[str, Any]]]:
        state = job.optimizer_state([*dense_names, *self.parameters])
        return state, {
            name: {key: torch.from_numpy(array) for key, array in arrays.items()}
            for name, arrays in state.tables.items()
        }

    def check_state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        for name, entry in entries.items():
            if entry and "ids" not in entry:
                raise InvalidArgumentError(f"the optimizer state of {name!r} is not a table's")

    def load_state(
        self, entries: Mapping[str, Mapping[str, Any]], *, restore_rows: bool = True
    ) -> None:
        for name, entry in entries.items():
            self._worker.job.load_table(name, state={k: v.numpy() for k, v in entry.items()})
