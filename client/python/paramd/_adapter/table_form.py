"""The keys that an adapter's embedding takes, and what follows from them."""

from collections.abc import Mapping
from typing import Any, TypedDict

from paramd._arguments import integer
from paramd._arrays import Ids
from paramd._config import Typed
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
    max_carried_bytes: int | None


def table_spec(rows: int | None, dim: int, keys: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """The table's keys on the server, and the embedding's `max_carried_bytes`."""
    spec = {"dim": dim, "rows": rows, **keys}
    spec = {key: value for key, value in spec.items() if value is not None}
    return spec, integer("max_carried_bytes", spec.pop("max_carried_bytes", MAX_CARRIED_BYTES))


def init_keys(init: Typed) -> dict[str, Any]:
    return dict(init) if isinstance(init, Mapping) else {"type": init}


class TableForm:
    """What is fixed about an embedding's table. `default_init` is its framework's."""

    def __init__(self, spec: dict[str, Any], max_carried_bytes: int, default_init: Typed) -> None:
        self.spec, self.max_carried_bytes = spec, max_carried_bytes
        self.declared_init: Typed = spec.get("init") or default_init
        self.dim: int = spec["dim"]
        self.bound: int | None = spec.get("rows")
        self.has_policy = spec.get("admit_after", 1) != 1 or any(map(spec.get, _EVICTION_KEYS))
        self.is_matrix = self.bound is not None and self.bound * self.dim * 4 <= max_carried_bytes
        """Whether it is small enough to be read whole, for whatever a matrix is used for."""
        self.is_saved_as_matrix = self.is_matrix and not self.has_policy
        """A matrix does not show which rows are held. Admission and eviction depend on that."""

    def check_ids(self, ids: Ids) -> None:
        if self.bound is not None and ids.size and not 0 <= ids.min() <= ids.max() < self.bound:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise InvalidArgumentError(f"id {wrong} is outside the embedding's {self.bound} rows")

    def is_too_large(self, rows: int) -> bool:
        """Whether so many must stay on the servers."""
        return rows * self.dim * 4 > self.max_carried_bytes
