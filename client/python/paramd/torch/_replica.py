"""A worker's copy of a job's weights, in the parameters and buffers of its model."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paramd._arrays import Floats, Ids
from paramd._launch import Worker
from paramd.errors import ConfigWarning
from paramd.results import PushResult
from paramd.torch import _sparse
from paramd.torch._buffers import Buffers
from paramd.torch._rows import RowSource
from paramd.torch._staging import Staging, to_array
from paramd.torch._table import Table

# A change through `data` moves no version, and only a pass over the weights shows it. A loop that
# makes one makes it in every step, so a few steps in each period are enough.
_SUMMED_STEPS = 3
_SUM_PERIOD = 256


def _sum(parameter: Tensor) -> str:
    """As text, in which NaN equals NaN."""
    return float(parameter.detach().sum(dtype=torch.float32)).hex()


class Replica:
    """Open the job with `job_arguments`, then call `join`."""

    def __init__(
        self, parameters: Mapping[str, Tensor], model: nn.Module | None, *, sparse_as_tables: bool
    ) -> None:
        self.dense: dict[str, Tensor] = {}
        self.sparse: dict[str, Tensor] = {}
        self.tables: dict[str, tuple[Table, Tensor]] = {}
        self._sparse_modules = _sparse.sparse_modules(model) if sparse_as_tables else {}
        self._knows_model = model is not None
        for name, parameter in parameters.items():
            if (table := Table.of(parameter)) is not None:
                self.tables[Table.name_for(name)] = table, parameter
            elif id(parameter) in self._sparse_modules:
                self.sparse[name] = parameter
            else:
                self.dense[name] = parameter
        self._buffers = Buffers(model)
        # Apart, since a push that is tried again needs its gradient whole.
        self._gradient_staging = Staging()
        self._weight_staging = Staging()
        self._versions: dict[str, int] = {}
        self._sums: dict[str, str] = {}
        self._pushes = 0
        self._warnings_given: set[str] = set()

    def names(self) -> dict[int, str]:
        """On the server, by the `id` of each parameter."""
        handles = {name: handle for name, (_, handle) in self.tables.items()}
        return {id(tensor): name for name, tensor in (self.dense | self.sparse | handles).items()}

    def job_arguments(self) -> dict[str, Any]:
        copied = {
            name: {"dim": weight.shape[1], "rows": len(weight), "init": "zeros"}
            for name, weight in self.sparse.items()
        }
        arguments = {
            "dense": {name: to_array(parameter) for name, parameter in self.dense.items()},
            "buffers": self._buffers.values(),
            "tables": copied | {name: table.spec for name, (table, _) in self.tables.items()},
        }
        if self.sparse:
            arguments["rows"] = self._sparse_values()
        return arguments

    def join(self, worker: Worker) -> None:
        self._worker = worker
        self._source = RowSource(worker.job, owner=worker)
        self._all_are_in_step = worker.is_sync
        for name, (table, _) in self.tables.items():
            table.bind(name, self._source)
        for name, weight in self.sparse.items():
            for module in self._sparse_modules[id(weight)]:
                _sparse.attach(module, self._source, name, self._versions)
        self.pull()

    def leave(self) -> None:
        """The sparse embeddings are brought up to date, and are plain modules again."""
        weights, self.sparse = self.sparse, {}
        changed = self._changed(weights)
        for weight in weights.values():
            for module in self._sparse_modules[id(weight)]:
                _sparse.detach(module)
        _sparse.refresh_all(self._source, {n: w for n, w in weights.items() if n not in changed})

    def pull(self) -> None:
        self._pull_parameters()
        self._buffers.pull(self._worker.job)

    def assign(self) -> None:
        dense = self._weight_staging.read(self.dense) | self._buffers.values()
        self._worker.job.assign(dense, self._sparse_values())
        self._buffers.forget_server()
        self._note_versions()

    def gradients(self) -> tuple[dict[str, Floats], dict[str, tuple[Ids, Floats]]]:
        dense = {name: p.grad for name, p in self.dense.items() if p.grad is not None}
        for name in [name for name, gradient in dense.items() if gradient.is_sparse]:
            dense[name] = dense[name].to_dense()
            if not self._knows_model:
                self._warn_once(
                    f"the sparse gradient of {name!r} is sent and applied as a dense one; give the "
                    "optimizer model= to have it kept as a table"
                )
        sparse = {
            name: _sparse.gradient_rows(weight.grad)
            for name, weight in self.sparse.items()
            if weight.grad is not None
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
        _sparse.refresh_all(self._source, self._changed(self.sparse))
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
            _sparse.refresh(self._source, self.sparse, touched)
        if result.applied and self._worker.is_sync:
            self._all_are_in_step = result.workers >= self._worker.world_size
        if result.steps_lost or result.pushes_lost:
            self._buffers.forget_server()
            self._source.forget()
        return result

    def warn_of_local_changes(self) -> None:
        changed = list(self._changed(self.dense | self.sparse))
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
            for tensor in (self.dense | self.sparse | self._buffers.tensors()).values()
        ]
        was_averaged, self._source.average = self._source.average, True
        try:
            self._pull_parameters()
            yield
        finally:
            self._source.average = was_averaged
            self._source.forget()
            for tensor, values in kept:
                tensor.detach().copy_(values)
            self._note_versions()

    def _pull_parameters(self) -> None:
        self._source.forget()
        with self._weight_staging.writing(self.dense) as out:
            self._worker.job.pull(out=out, average=self._source.average)
        _sparse.refresh_all(self._source, self.sparse)
        self._note_versions()

    def _sparse_values(self) -> dict[str, tuple[Ids, Floats]]:
        return {name: _sparse.all_rows(weight) for name, weight in self.sparse.items()}

    def _changed(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: p for name, p in parameters.items() if p._version != self._versions[name]}

    def _note_versions(self) -> None:
        self._versions.update((name, p._version) for name, p in (self.dense | self.sparse).items())
        is_sampled = self._pushes % _SUM_PERIOD < _SUMMED_STEPS
        self._sums = {name: _sum(p) for name, p in self.dense.items()} if is_sampled else {}

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, ConfigWarning, stacklevel=2)
