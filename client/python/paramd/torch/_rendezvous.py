"""Lets the ranks of one launch agree on a few strings, through its store."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed

# Every rank makes its optimizers in the same order.
_meetings = itertools.count()


def place_in_process_group() -> dict[str, Any]:
    """`rank` and `world_size`, for a launch such as `mp.spawn` that sets no variables."""
    is_in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not is_in_group or os.environ.get("WORLD_SIZE"):
        return {}
    return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}


class StoreRendezvous:
    def __init__(self, rank: int | None, world_size: int) -> None:
        place = (
            {} if rank is None or "RANK" in os.environ else {"rank": rank, "world_size": world_size}
        )
        store, self._rank, self._world_size = next(torch.distributed.rendezvous("env://", **place))  # type: ignore[attr-defined]
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store, self._prefix = store, f"paramd/{attempt}/{next(_meetings)}/"

    def share(self, key: str, make: Callable[[], str]) -> str:
        if self._rank == 0:
            self._store.set(self._prefix + key, make())
        return bytes(self._store.get(self._prefix + key)).decode()

    def gather(self) -> None:
        self._store.set(f"{self._prefix}rank-{self._rank}", "here")
        if self._rank == 0:
            self._store.wait([f"{self._prefix}rank-{rank}" for rank in range(self._world_size)])
