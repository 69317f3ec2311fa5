"""A worker's copy of a job's weights, in the parameters and buffers of its model."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paramd import _model_weights
from paramd._arrays import Floats, Ids
from paramd._launch import Worker
from paramd.errors import ConfigWarning
from paramd.results import PushResult
from paramd.torch import _sparse
from paramd.torch._buffers import Buffers, load_into
from paramd.torch._rows import RowSource
from paramd.torch._staging import Staging, to_array
from paramd.torch._table import DEFAULT_INIT, Table

# A change through `data` moves no version, and only a pass over the weights shows it. A loop that
# makes one makes it in every step, so a few steps in each period are enough.
_SUMMED_STEPS = 3
_SUM_PERIOD = 256

_log = logging.getLogger("paramd")


def _sum(parameter: Tensor) -> str:
    """As text, in which NaN equals NaN."""
    return float(parameter.detach().sum(dtype=torch.float32)).hex()


class Replica:
    """Open the job with `job_arguments`, then call `join`."""

    def __init__(
        self, parameters: Mapping[str, Tensor], model: nn.Module | None, *, sparse_as_tables: bool
    ) -> None:
        self.dense: dict[str, Tensor] = {}
        self.sparse: dict[str, _sparse.TableCopy] = {}
        self.tables: dict[str, tuple[Table, Tensor]] = {}
        sparse_modules = _sparse.sparse_modules(model) if sparse_as_tables else {}
        self._model = model
        self._loaded_outside: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if (table := Table.of(parameter)) is not None:
                self.tables[Table.name_for(name)] = table, parameter
            elif id(parameter) in sparse_modules:
                self.sparse[name] = _sparse.TableCopy(
                    name, parameter, sparse_modules[id(parameter)]
                )
            else:
                self.dense[name] = parameter
        self._buffers = Buffers(model)
        # Apart, since a push that is tried again needs its gradient whole.
        self._gradient_staging = Staging()
        self._weight_staging = Staging()
        self._versions: dict[str, int] = {}
        self._sums: dict[str, str] = {}
        self._changed_tables: list[str] = []
        self._pushes = 0
        self._warnings_given: set[str] = set()

    def names(self) -> dict[int, str]:
        """On the server, by the `id` of each parameter."""
        handles = {name: handle for name, (_, handle) in self.tables.items()}
        copies = {name: table.weight for name, table in self.sparse.items()}
        return {id(tensor): name for name, tensor in (self.dense | copies | handles).items()}

    def job_arguments(self, from_weights: object) -> dict[str, Any]:
        files = None if from_weights is None else self._match(from_weights)
        copied = {
            name: {"dim": table.weight.shape[1], "rows": len(table.weight), "init": "zeros"}
            for name, table in self.sparse.items()
        }
        served = {
            name: table.spec if files and name in files.with_init else DEFAULT_INIT | table.spec
            for name, (table, _) in self.tables.items()
        }
        arguments = {
            "dense": {name: to_array(parameter) for name, parameter in self.dense.items()},
            "buffers": self._buffers.values(),
            "tables": copied | served,
            "from_weights": files,
        }
        if self.sparse:
            arguments["rows"] = {n: _sparse.all_rows(t.weight) for n, t in self.sparse.items()}
        return arguments

    def join(self, worker: Worker) -> None:
        self._worker = worker
        self._source = RowSource(worker.job, owner=worker)
        self._all_are_in_step = worker.is_sync
        for name, (table, _) in self.tables.items():
            if table.is_trained and not worker.job.describe().tables[name].rows:
                self._warn_once(
                    f"the rows of embedding {name!r} stay in its earlier job, and start anew in "
                    f"{worker.job.name!r}; to carry them over, export that job and give "
                    "from_weights="
                )
            table.bind(name, self._source)
        for copied in self.sparse.values():
            copied.attach(self._source)
        self.pull()
        if self._loaded_outside:
            for name, values in worker.job.pull(self._loaded_outside).items():
                load_into(self._loaded_outside[name], values)

    def leave(self) -> None:
        """The sparse embeddings are brought up to date, and are plain modules again."""
        copies, self.sparse = self.sparse, {}
        for table in copies.values():
            table.detach()
        if copies and not self._worker.is_worth_a_last_read():
            _log.warning(
                "paramd: the job does not answer, so sparse embeddings such as %r may lack other "
                "workers' updates",
                next(iter(copies)),
            )
            return
        for table in copies.values():
            table.refresh()

    def pull(self) -> None:
        self._pull_parameters()
        self._buffers.add_new(self._worker.job)
        self._buffers.pull(self._worker.job)

    def assign(self) -> None:
        self._buffers.add_new(self._worker.job)
        dense = self._weight_staging.read(self.dense) | self._buffers.values()
        edits = {name: table.edits() for name, table in self.sparse.items()}
        self._worker.job.assign(dense, edits)
        for name, (ids, _) in edits.items():
            self.sparse[name].note_assigned(ids)
        self._buffers.forget_server()
        self._note_versions()

    def gradients(self) -> tuple[dict[str, Floats], dict[str, tuple[Ids, Floats]]]:
        dense = {name: p.grad for name, p in self.dense.items() if p.grad is not None}
        for name in [name for name, gradient in dense.items() if gradient.is_sparse]:
            dense[name] = dense[name].to_dense()
            if self._model is None:
                self._warn_once(
                    f"the sparse gradient of {name!r} is sent and applied as a dense one; give the "
                    "optimizer model= to have it kept as a table"
                )
        sparse = {
            name: _sparse.gradient_rows(copied.weight.grad)
            for name, copied in self.sparse.items()
            if copied.weight.grad is not None
        }
        for name, (table, handle) in self.tables.items():
            if (rows := table.take_gradient(handle)) is not None:
                sparse[name] = rows
        return self._gradient_staging.read(dense), sparse

    def push(
        self,
        dense: Mapping[str, Floats],
        sparse: Mapping[str, tuple[Ids, Floats]],
        **options: Any,
    ) -> PushResult:
        """Pulls the new weights too. Without any gradient it skips."""
        job = self._worker.job
        # As under DistributedDataParallel they are rank 0's, while that is sure to be there.
        if not (job.rank and self._all_are_in_step):
            self._buffers.send_changes(job)
        live = {name: p for name, p in self.dense.items() if p.requires_grad or name in dense}
        for name in self._changed_tables:
            self.sparse[name].overwrite()
        self._pushes += 1
        try:
            with self._weight_staging.writing(live) as out:
                if dense or sparse:
                    result = job.push_pull(dense, sparse, out=out, **options)
                else:
                    result = job.skip(out=out)
        finally:
            self._note_versions()
        self._source.count_step()
        if touched := {name: sparse[name][0] for name in self.sparse if name in sparse}:
            for name, rows in job.lookup(touched).items():
                self.sparse[name].take(touched[name], rows)
        if result.applied and self._worker.is_sync:
            self._all_are_in_step = result.workers >= self._worker.world_size
        if result.steps_lost or result.pushes_lost:
            self._buffers.forget_server()
            self._source.forget()
        return result

    def warn_of_local_changes(self) -> None:
        self._changed_tables = [name for name, table in self.sparse.items() if table.is_changed()]
        changed = [name for name, p in self.dense.items() if p._version != self._versions[name]]
        changed += self._changed_tables
        changed += [name for name, total in self._sums.items() if _sum(self.dense[name]) != total]
        if changed:
            self._warn_once(
                f"parameter {changed[0]!r} was changed on this worker, and the server's weights "
                "will overwrite that; call optimizer.assign_weights() after such a change"
            )

    @property
    def is_averaged(self) -> bool:
        return self._source.average

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        kept = [
            (tensor, tensor.detach().to("cpu", copy=True))
            for tensor in (self.dense | self._buffers.tensors()).values()
        ]
        was_averaged, self._source.average = self._source.average, True
        try:
            with contextlib.ExitStack() as tables:
                for table in self.sparse.values():
                    tables.enter_context(table.restored_afterwards())
                self._pull_parameters()
                yield
        finally:
            self._source.average = was_averaged
            self._source.forget()
            for tensor, values in kept:
                tensor.detach().copy_(values)
            self._note_versions()

    def _match(self, from_weights: object) -> _model_weights.WeightFiles:
        """Also notes what the files have for tensors that the optimizer was not given."""
        buffers = self._buffers.tensors()
        names = _model_weights.ModelNames(
            {name: tuple(tensor.shape) for name, tensor in (self.dense | buffers).items()},
            {name: (len(t.weight), t.weight.shape[1]) for name, t in self.sparse.items()},
        )
        for name, (table, _) in self.tables.items():
            names.tables[name] = table.spec.get("rows"), table.spec["dim"]
            names.aliases[f"{name}.weight"] = name  # As in the state dict of an nn.Embedding.
        known = self.names() | {id(buffer): name for name, buffer in buffers.items()}
        outside = {}
        if self._model is not None:
            for name, parameter in self._model.named_parameters(remove_duplicate=False):
                if id(parameter) not in known and Table.of(parameter) is None:
                    known[id(parameter)], outside[name] = name, parameter
                names.aliases[name] = known.get(id(parameter), name)
            for name, buffer in self._model.named_buffers(remove_duplicate=False):
                names.aliases[name] = known.get(id(buffer), "")
        names.outside = {name: tuple(parameter.shape) for name, parameter in outside.items()}
        files = _model_weights.match(from_weights, names)
        self._loaded_outside = {name: outside[name] for name in files.outside}
        return files

    def _pull_parameters(self) -> None:
        self._source.forget()
        with self._weight_staging.writing(self.dense) as out:
            self._worker.job.pull(out=out, average=self._source.average)
        for table in self.sparse.values():
            table.overwrite()
        self._note_versions()

    def _note_versions(self) -> None:
        self._versions.update((name, p._version) for name, p in self.dense.items())
        is_sampled = self._pushes % _SUM_PERIOD < _SUMMED_STEPS
        self._sums = {name: _sum(p) for name, p in self.dense.items()} if is_sampled else {}

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, ConfigWarning, stacklevel=2)
