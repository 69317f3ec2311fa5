"""Lets the ranks of one launch agree on a few strings, through torchrun's store.

Only PyTorch can talk to that, so a program without it must not import this module.
"""

import contextlib
import itertools
import os
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch.distributed

from paramd.errors import DeadlineExceededError

_POLL_SECONDS = 0.02

# Every rank makes its optimizers in the same order.
_rounds = itertools.count()


def _group_place() -> tuple[int, int] | None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def place_in_process_group() -> dict[str, Any]:
    """`rank` and `world_size`, where variables do not say both: `mp.spawn` sets neither, and
    Lightning's launcher no $RANK."""
    place, size = _group_place(), os.environ.get("WORLD_SIZE")
    if place is None or (size and (os.environ.get("RANK") or size != str(place[1]))):
        return {}
    return {"rank": place[0], "world_size": place[1]}


def has_group_of(world_size: int) -> bool:
    return (place := _group_place()) is not None and place[1] == world_size


class Rendezvous:
    """The ranks of a launch, met in a store. Making it waits for all of them.

    torchrun's store outlives restarts, and the ranks have no number for the round in common. So
    rank 0 calls a meeting under a random name, and the others follow the latest call until one
    answers to their own random name.
    """

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store, self._rank, self.world_size = store, rank, world_size
        call = f"paramd/call-{next(_rounds)}"
        self._prefix = self._lead(call) if rank == 0 else self._follow(call)

    @classmethod
    def in_group(cls) -> Self:
        store = torch.distributed.distributed_c10d._get_default_store()
        return cls(store, torch.distributed.get_rank(), torch.distributed.get_world_size())

    @classmethod
    def at_master(cls, rank: int, world_size: int) -> Self:
        """The launcher's ranks, if it names them, though this job may have only some."""
        is_named = os.environ.get("RANK") and os.environ.get("WORLD_SIZE")
        place = {} if is_named else {"rank": rank, "world_size": world_size}
        found = torch.distributed.rendezvous("env://", **place)  # type: ignore[attr-defined]
        return cls(*next(found))

    def agree(self, key: str, vote: str, decide: Callable[[list[str]], str]) -> str:
        """Returns on every rank what `decide` makes of all votes, in the order of the ranks."""
        votes = [f"{self._prefix}{key}-{rank}" for rank in range(self.world_size)]
        self._store.set(votes[self._rank], vote)
        return self.share(key, lambda: decide([self._get(name) for name in votes]))

    def any_rank(self, key: str, holds: bool) -> bool:
        return bool(self.agree(key, "yes" if holds else "", max))

    def share_loopback(self) -> bool:
        """Whether all ranks would reach a server at 127.0.0.1."""
        own = socket.gethostname()
        with contextlib.suppress(OSError):
            own += Path("/proc/sys/kernel/random/boot_id").read_text()
            own += os.readlink("/proc/self/ns/net")
        return bool(self.agree("host", own, lambda hosts: "yes" if set(hosts) == {own} else ""))

    def share(self, key: str, make: Callable[[], str]) -> str:
        """Returns on every rank what `make` gives on rank 0."""
        if self._rank == 0:
            self._store.set(self._prefix + key, make())
        return self._get(self._prefix + key)

    def barrier(self) -> None:
        """Returns on rank 0 once all have called it."""
        self._store.set(f"{self._prefix}rank-{self._rank}", "here")
        if self._rank == 0:
            self._store.wait([f"{self._prefix}rank-{rank}" for rank in range(self.world_size)])

    def _lead(self, call: str) -> str:
        prefix = f"paramd/{uuid.uuid4().hex}/"
        self._store.set(call, prefix)
        for rank in range(1, self.world_size):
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

    def _get(self, key: str) -> str:
        return bytes(self._store.get(key)).decode()
