"""A table in the state dicts of its model and its optimizer, in types that `torch.load` takes."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paramd._adapter.rules import with_initial_sum
from paramd._adapter.snapshots import Reference, Rows, Snapshot
from paramd._adapter.table_loading import TableState
from paramd.errors import InvalidArgumentError
from paramd.torch._snapshot import matrix_rows
from paramd.torch._staging import to_array
from paramd.torch._table import Table

# Ours, an nn.Embedding's, and an export's of either, which may be cut into parts.
MODEL_KEY = re.compile(r"weight|table|(weight\.)?(ids|rows)(\.\d+)?")
# The text of "table" is padded to this, so that it can be loaded in place.
_ORIGIN_BYTES = 2048
_UPDATES = "row_updates"


class _OfAnyLength(Tensor):
    """torch.distributed.checkpoint loads tensors in place, so it must store this as an object."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Results are plain, but for the copy that a FileSystemWriter stages for `async_save`."""
        if func is Tensor.copy_ and type(args[0]) is Tensor and "non_blocking" in (kwargs or {}):
            args[0].__class__ = cls
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(fqn), WriteItemType.BYTE_IO)]

    def new_empty(self, *size: Any, **options: Any) -> Tensor:
        """`async_save` makes its copy with this."""
        return super().new_empty(*size, **options).as_subclass(_OfAnyLength)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone().as_subclass(_OfAnyLength)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


def model_state(table: Table, like: Tensor) -> dict[str, Tensor]:
    """The matrix, or else "ids", "rows", and as "table" where all other rows come from."""
    if table.key == "weight":
        table.flush()
        # With all of the server's digits.
        return {
            "weight": table.view(None, torch.promote_types(like.dtype, torch.float32), like.device)
        }
    snapshot = table.snapshot(to_save=True)
    text = snapshot.origin().ljust(_ORIGIN_BYTES)
    with torch.inference_mode(False):
        state = {
            "ids": torch.from_numpy(snapshot.rows.ids.copy()).as_subclass(_OfAnyLength),
            "rows": torch.from_numpy(snapshot.rows.values.copy()).as_subclass(_OfAnyLength),
            "table": torch.from_numpy(np.frombuffer(text, np.uint8).copy()),
        }
        table.refuse_changes_to(state.values())
    return state


def load_model_state(table: Table, state: Mapping[str, Any]) -> None:
    """`state` has the keys that match `MODEL_KEY`. If they do not fit, nothing changes."""
    if wrong := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise InvalidArgumentError(f"{wrong[0]!r} is not a tensor")
    rows = _matrix(table, state) if "weight" in state else _listed_rows(table, state)
    if "table" not in state:
        table.hold_rows(rows)
        return
    snapshot = Snapshot.with_origin(
        rows, bytes(state["table"].to("cpu", torch.uint8).flatten().tolist())
    )
    if snapshot.base is not None:
        snapshot.base.check(table.trainer.job._client if table.trainer else None)
    table.hold(snapshot)


def _matrix(table: Table, state: Mapping[str, Tensor]) -> Rows:
    if len(state) > 1:
        raise InvalidArgumentError(f"it has both a matrix and rows: {sorted(state)}")
    _check_matrix("weight", state["weight"], table.bound, table.dim)
    return matrix_rows(state["weight"])


def _check_matrix(key: str, matrix: Tensor, bound: int | None, dim: int) -> None:
    if matrix.shape[1:] != (dim,) or bound not in (None, matrix.shape[0]):
        raise InvalidArgumentError(
            f"size mismatch: {key} has shape {list(matrix.shape)}, but the embedding has "
            f"{[bound, dim]}"
        )


def _listed_rows(table: Table, state: Mapping[str, Tensor]) -> Rows:
    parts = []
    for key in {key.replace("rows", "ids") for key in state if key != "table"} or {"ids"}:
        ids, rows = state.get(key), state.get(rows_key := key.replace("ids", "rows"))
        if ids is None or rows is None:
            raise InvalidArgumentError(f"it needs both {key!r} and {rows_key!r}")
        if ids.dim() != 1 or ids.dtype not in (torch.int32, torch.int64, torch.uint64):
            raise InvalidArgumentError(f"{key!r} must be a vector of 32-bit or 64-bit integers")
        _check_matrix(rows_key, rows, len(ids), table.dim)
        parts.append((ids.cpu().numpy().astype(np.int64), to_array(rows)))
    listed = Rows.listed(parts, table.dim)
    table.check_ids(listed.ids)
    return listed


def origin_in_files(path: bytes, key: str, dim: int) -> Snapshot:
    """The "table" of a state dict that is given as `from_weights`, which brings the rows."""
    place = Path(os.fsdecode(path))
    is_single = place.is_file() and place.suffix != ".json"
    folder = place if place.is_dir() else place.parent
    for name in [place] if is_single else sorted(folder.glob("*.safetensors")):
        with name.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            if key in header:
                start, end = header[key]["data_offsets"]
                file.seek(start, os.SEEK_CUR)
                return Snapshot.with_origin(Rows.none(dim), file.read(end - start))
    raise InvalidArgumentError(f"no file in {str(folder)!r} has {key!r}")


def matrix_entry(
    state: dict[str, NDArray[Any]], count: int, rule: Mapping[str, Any]
) -> dict[str, Any]:
    """As an optimizer of torch.optim has it, and each row's own count of updates."""
    ids, updates = state.get("ids", np.arange(0)), np.zeros(count, np.int64)
    updates[ids] = state.get("updates", 0)
    entry = {"step": torch.tensor(float(updates.max())), _UPDATES: torch.from_numpy(updates)}
    slots = {"updates": updates}
    for key in sorted(state.keys() - {"ids", "updates", "idle"}):
        slots[key] = np.zeros((count, *state[key].shape[1:]), np.float32)
        slots[key][ids] = state[key]
    slots = with_initial_sum(slots, rule)
    return entry | {key: torch.from_numpy(slot) for key, slot in slots.items() if key != "updates"}


def is_ours(entry: Mapping[str, Any]) -> bool:
    """PyTorch's optimizers keep our keys without updating them, and make their tensors floats."""
    return "table" in entry or getattr(entry.get(_UPDATES), "dtype", None) == torch.int64


def listed_entry(state: TableState) -> dict[str, Any]:
    """One tuple, which torch.distributed.checkpoint stores whole, whatever its lengths."""
    if isinstance(state, Reference):
        return {"table": tuple(state.saved().items())}
    return {"table": tuple((key, torch.from_numpy(array)) for key, array in state.items())}


def optimizer_state(name: str, entry: Mapping[str, Any], bound: int | None, dim: int) -> TableState:
    """Of our entry, or of the one that an optimizer of torch.optim has for the matrix."""
    try:
        if "table" not in entry:
            return _matrix_state(entry, bound, dim)
        items = dict(entry["table"])
        if "checkpoint" in items:
            return Reference(**items)
        return {key: value.cpu().numpy().copy() for key, value in items.items()}
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise InvalidArgumentError(
            f"the optimizer state of embedding {name!r} does not fit: {error}"
        ) from None


def _matrix_state(entry: Mapping[str, Any], bound: int | None, dim: int) -> TableState:
    slots = {
        key: slot.to_dense()
        for key, slot in entry.items()
        if key not in ("step", "weights", _UPDATES) and slot is not None
    }
    for key, slot in slots.items():
        is_by_row = key == "sum" and slot.dim() == 1
        _check_matrix(key, slot[:, None] if is_by_row else slot, bound, 1 if is_by_row else dim)
    # SGD counts no steps, and has a buffer only after its first.
    step = int(entry.get("step", 1))
    updates = np.full(min(map(len, slots.values()), default=0), step)
    if is_ours(entry) and step == int(entry[_UPDATES].max().float()):
        _check_matrix(_UPDATES, entry[_UPDATES][:, None], bound, 1)
        updates = entry[_UPDATES].cpu().numpy()
        if "momentum_buffer" in slots:  # PyTorch's SGD may have gone on from it.
            updates = np.maximum(updates, slots["momentum_buffer"].any(1).cpu().numpy())
    ids = np.flatnonzero(updates)
    arrays = {key: to_array(slot[torch.from_numpy(ids)]) for key, slot in slots.items()}
    return {"ids": ids, "updates": updates[ids], **arrays} if ids.size else {}
