"""Loads a job's weights into a model that does not train."""

import os
import warnings
from collections.abc import Sequence

from torch import nn

from paramd._exports import Exports
from paramd.checkpoint import Checkpoint
from paramd.errors import ConfigWarning, InvalidArgumentError
from paramd.job import Job
from paramd.torch import _history, _sparse
from paramd.torch._buffers import Buffers
from paramd.torch._from_exports import load_exports
from paramd.torch._names import unwrapped
from paramd.torch._rows import RowSource
from paramd.torch._staging import Staging
from paramd.torch._table import Table

_Path = str | os.PathLike[str]


def _has_table(source: Job | Checkpoint, name: str) -> bool:
    try:
        source._source.table_dim(name)
    except InvalidArgumentError:
        return False
    return True


def load_weights(
    model: nn.Module, source: Job | Checkpoint | _Path | Sequence[_Path], *, average: bool = False
) -> None:
    """Fills the model's parameters and buffers by name, and has its embeddings read from `source`.

    Parameters that were not given to the job's optimizer stay as they are.

    Args:
        source: A job, best opened with role="observer", or a checkpoint for one fixed step.
            Or the path of an export, or a list of an export and its deltas in order. The model then
            holds the rows itself, needs no server, and passes `torch.export`.
        average: Load the weight averages. An export must have been made with them.
    """
    model = unwrapped(model)
    if not isinstance(source, Job | Checkpoint):
        exports = Exports(source if isinstance(source, list | tuple) else [source])
        if average and not exports.is_average:
            raise InvalidArgumentError("the export has no averages; export with average=True")
        load_exports(model, exports)
        return
    parameters = dict(model.named_parameters())
    if isinstance(source, Job) and not average:
        # Or other workers' steps would pass for this one's edits, and be applied again.
        for replica in _history.open_replicas(parameters.values()):
            if (
                replica.worker.job.name == source.name
                and replica.worker.client.address == source._client.address
            ):
                replica.pull()
                return
    buffers = Buffers(model)
    stored = set(source._tensor_shapes())
    tables = {
        table: parameter
        for name, parameter in parameters.items()
        if name not in stored
        and _has_table(source, table := Table.name_for(name) if Table.of(parameter) else name)
    }
    listed = stored | (source.describe().tables.keys() if isinstance(source, Job) else set())
    if unknown := sorted(listed - parameters.keys() - buffers.tensors().keys() - tables.keys()):
        raise InvalidArgumentError(
            f"the model lacks {len(unknown)} tensors or tables of the job, such as {unknown[0]!r}"
        )
    if not stored and not tables:
        raise InvalidArgumentError("the job has none of the model's parameters")
    if missing := sorted(buffers.tensors().keys() - stored):
        message = f"the job lacks {len(missing)} of the model's buffers, such as {missing[0]!r}"
        warnings.warn(message, ConfigWarning, stacklevel=2)
    with Staging().writing({name: p for name, p in parameters.items() if name in stored}) as out:
        source.pull(out=out, average=average, exact=True)
    buffers.pull(source, among=stored)

    rows = RowSource(source, average=average)
    for name, parameter in tables.items():
        if (served := Table.of(parameter)) is not None:
            served.follow(name, rows)
        else:
            _sparse.load_rows(rows, name, parameter)
