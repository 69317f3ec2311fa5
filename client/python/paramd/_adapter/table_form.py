"""The keys that an adapter's embedding takes, and what follows from them."""

from collections.abc import Mapping
from typing import Any, TypedDict, get_args

import numpy as np

from paramd._adapter.snapshots import Rows
from paramd._arguments import choice, integer
from paramd._arrays import Floats, Ids, dtype_named
from paramd._config import Typed
from paramd.client import WireType
from paramd.errors import InvalidArgumentError

MAX_CARRIED_BYTES = 2**30
_EVICTION_KEYS = ("max_idle_steps", "max_rows", "max_bytes")


class TableKeys(TypedDict, total=False):
    """The arguments that an embedding takes beyond its framework's."""

    init: Typed | None
    admit_after: int | None
    max_idle_steps: int | None
    max_rows: int | None
    max_bytes: int | str | None
    cache_bytes: int | str | None
    storage_dtype: WireType | None
    max_carried_bytes: int | None


def table_spec(rows: int | None, dim: int, keys: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """The table's keys on the server, and the embedding's `max_carried_bytes`."""
    spec = {"dim": dim, "rows": rows, **keys}
    spec = {key: value for key, value in spec.items() if value is not None}
    if "storage_dtype" in spec:
        spec["dtype"] = spec.pop("storage_dtype")
        choice("storage_dtype", spec["dtype"], get_args(WireType))
    return spec, integer("max_carried_bytes", spec.pop("max_carried_bytes", MAX_CARRIED_BYTES))


def init_keys(init: Typed) -> dict[str, Any]:
    return dict(init) if isinstance(init, Mapping) else {"type": init}


def rounded_to(dtype: str, values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(dtype_named(dtype), copy=False).astype(np.float32, copy=False)


class TableForm:
    """What is fixed about an embedding's table. `default_init` is its framework's."""

    def __init__(self, spec: dict[str, Any], max_carried_bytes: int, default_init: Typed) -> None:
        self.spec, self.max_carried_bytes = spec, max_carried_bytes
        self.declared_init: Typed = spec.get("init") or default_init
        self.dim: int = spec["dim"]
        self.bound: int | None = spec.get("rows")
        self.storage_dtype: str = spec.get("dtype", "float32")
        self.is_narrow = self.storage_dtype != "float32"
        self.has_policy = spec.get("admit_after", 1) != 1 or any(map(spec.get, _EVICTION_KEYS))
        self.is_matrix = self.bound is not None and self.bound * self.dim * 4 <= max_carried_bytes
        """Whether it is small enough to be read whole, for whatever a matrix is used for."""
        self.is_saved_as_matrix = self.is_matrix and not self.has_policy and not self.is_narrow
        """A matrix does not show which rows are held. Admission and eviction depend on that, and
        a narrow table would round the initial values of the others."""

    def check_ids(self, ids: Ids) -> None:
        if self.bound is not None and ids.size and not 0 <= ids.min() <= ids.max() < self.bound:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise InvalidArgumentError(f"id {wrong} is outside the embedding's {self.bound} rows")

    def as_stored(self, rows: Rows) -> Rows:
        """So that assigned rows read the same before and after a job has them."""
        if not self.is_narrow:
            return rows
        values = rounded_to(self.storage_dtype, rows.values)
        if (overflows := np.isinf(values) & np.isfinite(rows.values)).any():
            raise InvalidArgumentError(
                f"row {rows.ids[overflows.any(1)][0]} has the value {rows.values[overflows][0]}, "
                f"which the storage_dtype {self.storage_dtype} cannot hold"
            )
        return Rows(rows.ids, values)

    def is_too_large(self, rows: int) -> bool:
        """Whether so many must stay on the servers."""
        return rows * self.dim * 4 > self.max_carried_bytes
