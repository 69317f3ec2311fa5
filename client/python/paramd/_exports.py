"""Reads an export, and the deltas that follow it, without a server."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paramd import _arguments, _core
from paramd._arrays import Floats, Ids, dtype_named
from paramd.errors import InvalidArgumentError

_BYTES_AT_ONCE = 2**22
_COLUMN = re.compile(
    r"(?P<table>.*)\.(?P<kind>ids|rows|codes|scales|deleted)(\.(?P<part>\d+))?", re.S
)
_ROW_TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "int8": np.int8}


def _mix(x: int) -> int:
    """That of job.proto."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _identity(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed(path: bytes) -> InvalidArgumentError:
    return InvalidArgumentError(f"{os.fsdecode(path)!r} changed while it was read")


@dataclass(frozen=True)
class _Array:
    """One array of a safetensors file, by NumPy's name for its type."""

    file: bytes
    identity: tuple[int, ...]
    """Tells whether another export has overwritten the file. They are too many to keep open."""
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, first: int = 0, count: int | None = None) -> NDArray[Any]:
        """All of it, or some of its rows."""
        array = np.empty(
            self.shape if count is None else (count, *self.shape[1:]), dtype_named(self.dtype)
        )
        with open(self.file, "rb") as file:
            file.seek(self.offset + (first and first * array.strides[0]))
            size = file.readinto(array.reshape(-1).view(np.uint8).data)
            if size != array.nbytes or _identity(file) != self.identity:
                raise _changed(self.file)
        return array


class ExportedTable(NamedTuple):
    """The rows that a table holds, in the export's type."""

    ids: Ids
    """They ascend."""
    rows: NDArray[Any]
    scales: Floats | None
    """For int8: what each row is to be multiplied by."""
    init: dict[str, Any]
    """Always with its "key"."""


class _Export:
    """The files of one export, whole or a delta."""

    def __init__(self, path: object) -> None:
        encoded = _arguments.path("an export", path)
        self.name = repr(os.fsdecode(encoded))
        self.metadata: dict[str, str] = {}
        self.tensors: dict[str, _Array] = {}
        for file in _core.list_weight_files(encoded):
            self._read_header(file)
        if not self.metadata:
            raise InvalidArgumentError(f"{self.name} lists no files")
        self.cursor = self.metadata.get("paramd.cursor")
        self.since = self.metadata.get("paramd.since")
        self.weight_type = self.metadata.get("paramd.weight_type", "float32")
        self.is_average = "paramd.average" in self.metadata
        self.record = json.loads(self.metadata["paramd.initial_rows"])
        # By table, and then by the number of the part and the kind of array.
        self.parts: dict[str, dict[int, dict[str, _Array]]] = defaultdict(lambda: defaultdict(dict))
        kinds = {"ids", "codes", "scales"} if self.weight_type == "int8" else {"ids", "rows"}
        kinds |= {"deleted"} if self.since else set()
        for key in list(self.tensors):
            found = _COLUMN.fullmatch(key)
            if found and found["table"] in self.record["tables"] and found["kind"] in kinds:
                part = self.parts[found["table"]][int(found["part"] or 0)]
                part[found["kind"]] = self.tensors.pop(key)
        for table in self.record["tables"]:
            self._check_table(table)

    def _read_header(self, path: bytes) -> None:
        with open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, identity = file.tell(), _identity(file)
        metadata = header.pop("__metadata__", None) or {}
        if "paramd.initial_rows" not in metadata:
            raise InvalidArgumentError(
                f"{self.name} is not an export that records its tables; for a plain state dict, "
                "use load_state_dict"
            )
        if self.metadata not in ({}, metadata):
            raise _changed(path)
        self.metadata = metadata
        as_bytes = json.loads(self.metadata.get("paramd.dtypes", "{}"))
        for key, entry in header.items():
            dtype, shape = _core.dtype_in_safetensors(entry["dtype"]), entry["shape"]
            if key in as_bytes:
                dtype, shape = as_bytes[key], shape[:-1]
            offset = start + entry["data_offsets"][0]
            self.tensors[key] = _Array(path, identity, offset, dtype, tuple(shape))

    def _check_table(self, table: str) -> None:
        dim = int(self.record["tables"][table]["dim"])
        for part in self.parts[table].values() or [{}]:
            if part.keys() == {"deleted"}:
                continue
            count = part["ids"].shape[:1] if "ids" in part else ()
            wanted = {"ids": ("int64", count), "rows": (self.weight_type, (*count, dim))}
            if self.weight_type == "int8":
                wanted |= {"codes": wanted.pop("rows"), "scales": ("float32", count)}
            if any(k not in part or (part[k].dtype, part[k].shape) != f for k, f in wanted.items()):
                raise InvalidArgumentError(
                    f"the arrays of table {table!r} in {self.name} do not fit"
                )


def _check_follows(delta: _Export, earlier: _Export | None) -> None:
    if earlier is None:
        raise InvalidArgumentError(
            f"{delta.name} is a delta; give a list of a whole export and then its deltas in order"
        )
    if delta.since != earlier.cursor:
        raise InvalidArgumentError(
            f"{delta.name} does not hold the changes since {earlier.name}; a delta between them is "
            "missing, or they are out of order or of different jobs"
        )
    if (delta.weight_type, delta.is_average) != (earlier.weight_type, earlier.is_average):
        raise InvalidArgumentError(
            f"{delta.name} was exported with another dtype or `average` than {earlier.name}"
        )


class Exports:
    """A whole export with its deltas laid over it. A later whole export takes the place of all that
    comes before it."""

    def __init__(self, paths: Sequence[object]) -> None:
        if not paths:
            raise InvalidArgumentError("the list of exports is empty")
        self._chain: list[_Export] = []
        for export in map(_Export, paths):
            if export.since:
                _check_follows(export, self._chain[-1] if self._chain else None)
            else:
                self._chain = []
            self._chain.append(export)
        self._tensors = {k: array for one in self._chain for k, array in one.tensors.items()}
        self._record = self._chain[-1].record
        self.is_average = self._chain[-1].is_average
        self.weight_type = self._chain[-1].weight_type
        self.shapes = {name: array.shape for name, array in self._tensors.items()}
        """Of the tensors and buffers."""
        self.dims = {name: int(table["dim"]) for name, table in self._record["tables"].items()}
        """Of the tables."""

    def tensor(self, name: str) -> NDArray[Any]:
        return self._tensors[name].read()

    def table(self, name: str) -> ExportedTable:
        """The rows go from the files straight to their places, so they are never held twice."""
        parts = [part for one in reversed(self._chain) for part in one.parts[name].values()]
        ids, places = _newest_places(parts)
        rows = np.empty((ids.size, self.dims[name]), _ROW_TYPES[self.weight_type])
        scales = np.empty(ids.size, np.float32) if self.weight_type == "int8" else None
        columns = {"rows": rows} if scales is None else {"codes": rows, "scales": scales}
        at_once = _BYTES_AT_ONCE // (self.dims[name] * rows.itemsize) + 1
        for part, own in zip(parts, places, strict=True):
            for first in range(0, own.size, at_once):
                targets = own[first : first + at_once]
                counts = targets >= 0
                for kind, out in columns.items():
                    out[targets[counts]] = part[kind].read(first, targets.size)[counts]
        init = {"key": str(self._key_of(name))} | self._record["tables"][name]["init"]
        return ExportedTable(ids, rows, scales, init)

    def _key_of(self, table: str) -> int:
        key = _mix(int(self._record["seed"]))
        for byte in table.encode():
            key = _mix(key ^ byte)
        return key


def _newest_places(parts: list[dict[str, _Array]]) -> tuple[Ids, list[Ids]]:
    """The ids that remain, and for each part where its rows go, or -1. The newest part is first."""
    lists = [
        part[kind].read() if kind in part else np.empty(0, np.int64)
        for part in parts
        for kind in ("ids", "deleted")
    ]
    sizes = [listed.size for listed in lists]
    ids, newest = np.unique(np.concatenate(lists), return_index=True)
    del lists
    remains = np.repeat([True, False] * len(parts), sizes)[newest]
    places = np.full(sum(sizes), -1)
    places[newest[remains]] = np.arange(np.count_nonzero(remains))
    return ids[remains], np.split(places, np.cumsum(sizes)[:-1])[::2]
