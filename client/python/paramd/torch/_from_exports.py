"""Loads exports into a model, which then needs no server."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paramd._exports import ExportedTable, Exports
from paramd.errors import ConfigWarning, FailedPreconditionError, InvalidArgumentError
from paramd.torch import _buffers, _history
from paramd.torch._stored_modules import Stored, pool_stored, store_in
from paramd.torch._stored_table import StoredTable
from paramd.torch._table import _WIRE_TYPES, Table
from paramd.torch.collection import EmbeddingBagCollection
from paramd.torch.embedding import _TableModule

_ROWS_AT_ONCE = 2**14


def _stored(table: ExportedTable) -> StoredTable:
    if table.rows.itemsize == 2:  # PyTorch does not know NumPy's bfloat16.
        rows = torch.from_numpy(table.rows.view(np.int16)).view(torch.bfloat16)
    else:
        rows = torch.from_numpy(table.rows)
    scales = None if table.scales is None else torch.from_numpy(table.scales)
    return StoredTable(torch.from_numpy(table.ids), rows, scales, table.init)


def _own_rows(path: str, table: Table) -> StoredTable:
    """Of an embedding that the job did not train, such as a frozen one."""
    own = table.snapshot(to_save=False)
    if own.base is not None:
        raise InvalidArgumentError(
            f"the export lacks embedding {path!r}, whose own rows are on a server"
        )
    return StoredTable(torch.tensor(own.rows.ids), torch.tensor(own.rows.values), None, own.init)


def _zero_id(module: Any, table: StoredTable) -> int | None:
    """In training the padding read as zeros while it had its initial value."""
    if module.padding_idx is None:
        return None
    ids = torch.tensor([module.padding_idx], device="cpu")
    row, initial = table(ids), table.initial_rows(ids)
    # Half of a code's worth, and a little for the rounding of floats.
    allowed = 0 if table.scales is None else float(initial.abs().max()) / 253
    is_initial = any(
        (row - initial.to(wire).float()).abs().max() <= allowed for wire in _WIRE_TYPES
    )
    return module.padding_idx if is_initial else None


def _embeddings(model: nn.Module, exports: Exports) -> dict[str, list[Any]]:
    """By the name of each table in the exports, the modules that read it."""
    found: dict[str, list[Any]] = {}
    sharers = defaultdict(list)
    for path, module in model.named_modules():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        # Ours goes by its module's name, and PyTorch's by that of its weight.
        names = [path or "table", f"{path}.weight" if path else "weight"]
        name = next((name for name in names if name in exports.dims), None)
        owner = module.stored if isinstance(module, Stored) else module.weight
        sharers[id(owner)].append(module)
        if name is not None:
            found[name] = sharers[id(owner)]
    return found


def _read_table(exports: Exports, name: str, module: Any) -> StoredTable:
    if exports.dims[name] != module.embedding_dim:
        raise InvalidArgumentError(
            f"table {name!r} has rows of width {exports.dims[name]} in the export, but of width "
            f"{module.embedding_dim} in the model"
        )
    table = exports.table(name)
    bound = module.num_embeddings
    if bound is not None and table.ids.size and not 0 <= table.ids[0] <= table.ids[-1] < bound:
        raise InvalidArgumentError(
            f"table {name!r} has ids from {table.ids[0]} to {table.ids[-1]} in the export, but "
            f"{bound} rows in the model"
        )
    return _stored(table)


def _fill(module: Any, table: StoredTable) -> None:
    weight = module.weight.detach()
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        part = weight[first : first + _ROWS_AT_ONCE]
        part.copy_(table(torch.arange(first, first + len(part), device="cpu")))
    if (zero_id := _zero_id(module, table)) is not None:
        weight[zero_id] = 0


def _check_names(
    exports: Exports, parameters: dict[str, Tensor], buffers: dict[str, Tensor], tables: set[str]
) -> None:
    listed = exports.shapes.keys() | exports.dims.keys()
    known = (parameters.keys() | buffers.keys()) & exports.shapes.keys() | tables
    if unknown := sorted(listed - known):
        raise InvalidArgumentError(
            f"the model lacks {len(unknown)} tensors or tables of the export, such as "
            f"{unknown[0]!r}"
        )
    if not listed:
        raise InvalidArgumentError("the export has none of the model's parameters")
    for name in parameters.keys() & exports.shapes.keys():
        if parameters[name].shape != exports.shapes[name]:
            raise InvalidArgumentError(
                f"{name!r} has shape {list(parameters[name].shape)} in the model, but "
                f"{list(exports.shapes[name])} in the export"
            )


def load_exports(model: nn.Module, exports: Exports) -> None:
    """All is checked and read before anything changes."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InvalidArgumentError(f"{name!r} has no memory yet for its values")
    parameters: dict[str, Tensor] = {
        name: parameter for name, parameter in model.named_parameters() if not Table.of(parameter)
    }
    buffers = {
        name: buffer
        for name, buffer in _buffers.Buffers(model).tensors().items()
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), StoredTable)
    }
    embeddings = _embeddings(model, exports)
    _check_names(exports, parameters, buffers, set(embeddings))

    missing = buffers.keys() | {name for name, own in parameters.items() if own.requires_grad}
    missing -= exports.shapes.keys() | {f"{name}.weight" for name in embeddings} | embeddings.keys()
    tables: dict[Any, StoredTable] = {}
    for name, modules in embeddings.items():
        tables |= dict.fromkeys(modules, _read_table(exports, name, modules[0]))
    for path, module in model.named_modules():
        if (
            isinstance(module, _TableModule)
            and not isinstance(module, Stored)
            and module not in tables
        ):
            tables[module] = _own_rows(path, module._table)
            missing |= {path} if module.weight.requires_grad else set()
    # A matrix that PyTorch's module has anyway stays one, unless the export would be smaller.
    matrices = {
        module: tables.pop(module)
        for module in list(tables)
        if not isinstance(module, _TableModule | Stored)
        and not (module.sparse and exports.weight_type != "float32")
    }
    if tables and list(_history.open_replicas(model.parameters())):
        raise FailedPreconditionError(
            "an optimizer still trains this model's embeddings; close it first, or load the export "
            "into another model"
        )
    tensors = {name: exports.tensor(name) for name in exports.shapes}
    if missing:
        warnings.warn(
            f"the export lacks {len(missing)} of the model's tensors and tables, which keep their "
            f"values, such as {min(missing)!r}",
            ConfigWarning,
            stacklevel=3,
        )

    for name, values in tensors.items():
        if name in parameters:
            _buffers.load_into(parameters[name], values)
        else:
            _buffers.load_buffer(buffers[name], values, may_round=True)
    for module, table in matrices.items():
        _fill(module, table)
    # First for all, since storing moves a table, which modules may share, to its device.
    for module, zero_id in [(module, _zero_id(module, table)) for module, table in tables.items()]:
        store_in(module, tables[module], zero_id)
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection):
            pool_stored(module)
