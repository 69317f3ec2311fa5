"""Lets the ranks that torchrun started agree on a few strings, through its store."""

import itertools
import os
from collections.abc import Callable

import torch.distributed

# Every rank makes its optimizers in the same order.
_meetings = itertools.count()


class StoreRendezvous:
    def __init__(self) -> None:
        store, self._rank, self._world_size = next(torch.distributed.rendezvous("env://"))  # type: ignore[attr-defined]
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
