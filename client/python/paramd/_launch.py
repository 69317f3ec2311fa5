"""Opens a job for a framework's optimizer, taking what it is not told from the launcher."""

import atexit
import contextlib
import gc
import inspect
import logging
import os
import sys
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from paramd._arguments import integer
from paramd._config import Typed
from paramd.client import Client, connect
from paramd.errors import Error, FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.local_cluster import LocalCluster

Address: TypeAlias = str | Sequence[str] | Client | LocalCluster

# What an adapter works out from the model, and so does not take from its user.
_FROM_MODEL = {"optimizer", "groups", "dense", "buffers", "tables", "rows", "role", "config"}
_JOB_KEYS = inspect.signature(Client.open_job).parameters.keys() - {"self", "name", *_FROM_MODEL}
LAUNCH_KEYS = frozenset({"address", "job", "world_size", *_JOB_KEYS})
DEFAULT_JOB = "default"
_POLL_SECONDS = 0.05
_QUIET_WAIT_SECONDS = 5
_DEFAULT_STEP_TIMEOUT = 600

_log = logging.getLogger("paramd")


class Rendezvous(Protocol):
    """How the ranks of one launch talk before they have a job."""

    def share(self, key: str, make: Callable[[], str]) -> str:
        """Returns on every rank what `make` gives on rank 0."""

    def gather(self) -> None:
        """Returns on rank 0 once all have called it."""


@dataclass(frozen=True, eq=False)
class Worker:
    job: Job
    client: Client
    world_size: int
    is_sync: bool
    own_server: LocalCluster | None
    step_timeout: float
    pid: int = field(default_factory=os.getpid)

    def close(self) -> None:
        if os.getpid() != self.pid:  # A forked child is exiting.
            return
        _open_workers.discard(self)
        self.job.close()
        # A shared one stays until the exit, since the other ranks may wait for this one elsewhere.
        if self.own_server is not None and self.world_size == 1:
            self.own_server.close()

    def close_shared_server(self) -> None:
        if os.getpid() != self.pid or self.own_server is None:
            return
        self.close()
        # After a crash, the launcher stops the other ranks.
        if not hasattr(sys, "last_value"):
            with contextlib.suppress(Error):
                self._await_peers()
        self.own_server.close()

    def _await_peers(self) -> None:
        step, moved_at, has_told = -1, 0.0, False
        while True:
            job = self.client.describe_job(self.job.name)
            if job.step != step:
                step, moved_at = job.step, time.monotonic()
            idle_seconds = time.monotonic() - moved_at
            if all(peer.observer for peer in job.workers) or idle_seconds > self.step_timeout:
                return
            if idle_seconds > _QUIET_WAIT_SECONDS and not has_told:
                has_told = True
                _log.warning(
                    "paramd: this rank is done, but keeps its local server until the others are, "
                    "or have made no step for %g s",
                    self.step_timeout,
                )
            time.sleep(_POLL_SECONDS)


_open_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _check_not_taken(client: Client, job: str) -> None:
    """Two models of one shape would silently become one."""

    def is_taken() -> bool:
        return any((w.client.address, w.job.name) == (client.address, job) for w in _open_workers)

    if job == DEFAULT_JOB and is_taken():
        gc.collect()
        if is_taken():
            raise FailedPreconditionError(
                f"another optimizer of this process has the job {job!r} open; give each its own "
                "job=, or close that one first"
            )


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `open_worker`, and the rest, which are keys of the optimizer."""
    return (
        {key: value for key, value in options.items() if key in LAUNCH_KEYS},
        {key: value for key, value in options.items() if key not in LAUNCH_KEYS},
    )


def _from_environment(variable: str) -> int | None:
    value = os.environ.get(variable)
    return integer(f"${variable}", value, bits=32) if value else None


def _complete_mode(mode: Typed | None, world_size: int) -> dict[str, Any]:
    keys: dict[str, Any] = {"type": mode} if isinstance(mode, str) else dict(mode or {})
    keys.setdefault("type", "sync" if world_size > 1 or "workers" in keys else "async")
    if str(keys["type"]).lower() == "sync":
        keys.setdefault("workers", world_size)
    return keys


def open_worker(
    *,
    address: Address | None = None,
    job: str = DEFAULT_JOB,
    rank: int | None = None,
    world_size: int | None = None,
    mode: Typed | None = None,
    rendezvous: Callable[[int | None, int], Rendezvous] | None = None,
    **arguments: Any,
) -> Worker:
    """`arguments` go to `Client.open_job`. `rendezvous` is called only if the ranks need one."""
    if rank is None:
        rank = _from_environment("RANK")
    if world_size is None:
        world_size = _from_environment("WORLD_SIZE") or 1
    world_size = integer("world_size", world_size, bits=32)
    if world_size < 1:
        raise InvalidArgumentError(f"world_size must be at least 1, but is {world_size}")
    if address is None:
        address = os.environ.get("PARAMD_ADDRESS") or None
    has_launcher = rendezvous is not None and world_size > 1 and "MASTER_ADDR" in os.environ

    creates_anew = arguments.get("if_exists", "resume") != "resume"
    if creates_anew and _from_environment("TORCHELASTIC_RESTART_COUNT"):
        # The job that exists is this launch's own.
        arguments["if_exists"], creates_anew = "resume", False
    needs_run_id = creates_anew and world_size > 1 and not arguments.get("run_id")
    if needs_run_id and not has_launcher:
        raise InvalidArgumentError(
            f"with if_exists={arguments['if_exists']!r}, the {world_size} workers need a run_id in "
            "common, so that only the first of them creates the job"
        )
    on_one_machine = has_launcher and _from_environment("LOCAL_WORLD_SIZE") == world_size
    if address is None and world_size > 1 and not on_one_machine:
        raise FailedPreconditionError(
            f"{world_size} workers need a server in common: start `paramd serve`, and give its "
            "address, or set PARAMD_ADDRESS"
        )
    ranks = None
    if rendezvous is not None and world_size > 1 and (address is None or needs_run_id):
        ranks = rendezvous(rank, world_size)
    if ranks is not None and needs_run_id:
        arguments["run_id"] = ranks.share("run_id", lambda: uuid.uuid4().hex)

    servers: list[LocalCluster] = []

    def start_server() -> str:
        servers.append(on_failure.enter_context(LocalCluster()))
        _log.warning(
            "paramd: no address was given and PARAMD_ADDRESS is not set, so a local server was "
            "started at %s; it ends with this process, and keeps no checkpoints",
            servers[0].address,
        )
        return servers[0].address

    with contextlib.ExitStack() as on_failure:
        if address is None:
            address = start_server() if ranks is None else ranks.share("address", start_server)
        if isinstance(address, LocalCluster):
            address = address.address
        client = address if isinstance(address, Client) else connect(address)
        if not creates_anew:
            _check_not_taken(client, job)
        keys = _complete_mode(mode, world_size)
        opened = client.open_job(job, mode=keys, rank=rank, **arguments)
        if ranks is not None:
            ranks.gather()
        on_failure.pop_all()
    is_sync = str(keys["type"]).lower() == "sync"
    step_timeout = float(arguments.get("step_timeout") or _DEFAULT_STEP_TIMEOUT)
    worker = Worker(
        opened, client, world_size, is_sync, servers[0] if servers else None, step_timeout
    )
    _open_workers.add(worker)
    if servers and world_size > 1:
        atexit.register(worker.close_shared_server)
    return worker
