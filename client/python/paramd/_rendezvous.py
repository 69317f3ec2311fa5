"""Lets the ranks of one launch agree on a few strings, through PyTorch's store."""

import itertools
import os
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed

from paramd.errors import DeadlineExceededError

_POLL_SECONDS = 0.02

# Every rank makes its optimizers in the same order.
_meetings = itertools.count()


def place_in_process_group() -> dict[str, Any]:
    """`rank` and `world_size`, for a launch such as `mp.spawn` that sets no variables."""
    is_in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not is_in_group or os.environ.get("WORLD_SIZE"):
        return {}
    return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}


class Rendezvous:
    """Making it waits for all ranks. Each tells rank 0 whether it knows this to be a restart.

    torchrun's store outlives restarts, and the ranks have no number for the round in common. So
    rank 0 calls a meeting under a random name, and the others follow the latest call until one
    answers to their own random name.
    """

    def __init__(self, rank: int | None, world_size: int, *, is_restart: bool) -> None:
        place = (
            {} if rank is None or "RANK" in os.environ else {"rank": rank, "world_size": world_size}
        )
        found = torch.distributed.rendezvous("env://", **place)  # type: ignore[attr-defined]
        self._store, self._rank, self._world_size = next(found)
        call = f"paramd/call-{next(_meetings)}"
        self._prefix = self._lead(call) if self._rank == 0 else self._follow(call)
        self._store.set(f"{self._prefix}restart-{self._rank}", "yes" if is_restart else "no")
        self.is_restart = self.share("restart", self._count_votes) == "yes"
        """Whether any rank knows it to be one."""

    def share(self, key: str, make: Callable[[], str]) -> str:
        """Returns on every rank what `make` gives on rank 0."""
        if self._rank == 0:
            self._store.set(self._prefix + key, make())
        return self._get(self._prefix + key)

    def gather(self) -> None:
        """Returns on rank 0 once all have called it."""
        self._store.set(f"{self._prefix}rank-{self._rank}", "here")
        if self._rank == 0:
            self._store.wait([f"{self._prefix}rank-{rank}" for rank in range(self._world_size)])

    def _lead(self, call: str) -> str:
        prefix = f"paramd/{uuid.uuid4().hex}/"
        self._store.set(call, prefix)
        for rank in range(1, self._world_size):
            self._store.set(self._get(f"{prefix}name-{rank}"), prefix)
        return prefix

    def _follow(self, call: str) -> str:
        name = f"paramd/{uuid.uuid4().hex}"
        deadline = time.monotonic() + self._store.timeout.total_seconds()
        followed = None
        while not self._store.check([name]):
            if (prefix := self._get(call)) != followed:
                followed = prefix
                self._store.set(f"{prefix}name-{self._rank}", name)
            if time.monotonic() > deadline:
                raise DeadlineExceededError("not all ranks of the launch made their optimizers")
            time.sleep(_POLL_SECONDS)
        return self._get(name)

    def _count_votes(self) -> str:
        votes = [self._get(f"{self._prefix}restart-{rank}") for rank in range(self._world_size)]
        return "yes" if "yes" in votes else "no"

    def _get(self, key: str) -> str:
        return bytes(self._store.get(key)).decode()
