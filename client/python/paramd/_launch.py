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
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from paramd import _torchrun
from paramd._arguments import Seconds, integer, seconds
from paramd._config import Typed
from paramd.client import Client, connect
from paramd.errors import Error, FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.local_cluster import LocalCluster

if TYPE_CHECKING:
    from paramd._rendezvous import Rendezvous

Address: TypeAlias = str | Sequence[str] | Client | LocalCluster

# What an adapter works out from the model, and so does not take from its user.
_FROM_MODEL = {"optimizer", "groups", "dense", "buffers", "tables", "rows", "role", "config"}
_JOB_KEYS = inspect.signature(Client.open_job).parameters.keys() - {"self", "name", *_FROM_MODEL}
_CONNECTION_KEYS = ("timeout", "credentials", "insecure")
_TLS_KEYS = ("credentials", "tls_ca", "tls_cert", "tls_key", "tls_server_name")
LAUNCH_KEYS = frozenset({"address", "job", "world_size", *_CONNECTION_KEYS, *_JOB_KEYS})
DEFAULT_JOB = "default"
_POLL_SECONDS = 0.05
_QUIET_WAIT_SECONDS = 5
_DEFAULT_STEP_TIMEOUT = 600
# A server that an adapter starts does not come back, so it is not waited for at length.
_OWN_SERVER_TIMEOUT = 30
_LAST_CALL_SECONDS = 2

_log = logging.getLogger("paramd")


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

    def is_worth_a_last_read(self) -> bool:
        """False if an exception is ending the program, and the job does not answer at once."""
        if sys.exception() is None:
            return True
        try:
            self.client._with_timeout(_LAST_CALL_SECONDS).describe_job(self.job.name)
        except Error:
            return False
        return True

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


def _connect(address: Address, timeout: Seconds | None = None, **security: Any) -> Client:
    if not isinstance(address, Client):
        listed = address.address if isinstance(address, LocalCluster) else address
        return connect(listed, timeout=timeout, **security)
    if security:
        raise InvalidArgumentError(
            f"the address is a Client, so give {next(iter(security))} to its paramd.connect"
        )
    return address if timeout is None else address._with_timeout(seconds("timeout", timeout))


def _modes(mode: Typed | None, world_size: int, is_elastic: bool) -> list[dict[str, Any]]:
    """The job's mode, and then any other in which it may be joined."""
    keys: dict[str, Any] = {"type": mode} if isinstance(mode, str) else dict(mode or {})
    synchronous = {"type": "sync", "workers": world_size} | keys
    if "type" in keys:
        return [synchronous if str(keys["type"]).lower() == "sync" else keys]
    if world_size > 1 or "workers" in keys:
        return [synchronous]
    asynchronous = {"type": "async"} | keys
    if "max_staleness" in keys:
        return [asynchronous]
    # The two are alike for a lone worker, but torchrun's may get company.
    return [synchronous, asynchronous] if is_elastic else [asynchronous, synchronous]


def _open_job(
    client: Client, job: str, modes: list[dict[str, Any]], arguments: Mapping[str, Any]
) -> tuple[Job, bool]:
    """Also returns whether the job is sync."""
    refusals = []
    for mode in modes if arguments.get("if_exists", "resume") == "resume" else modes[:1]:
        is_sync = str(mode["type"]).lower() == "sync"
        try:
            return client.open_job(job, mode=mode, **arguments), is_sync
        except FailedPreconditionError as error:
            refusals.append(error)
    # The one that does not complain of the mode too.
    raise min(refusals, key=lambda error: len(str(error)))


def _meet(rank: int | None, world_size: int, is_restart: bool) -> "Rendezvous":
    # Only here, since Keras needs PyTorch for nothing else.
    from paramd._rendezvous import Rendezvous

    return Rendezvous(rank, world_size, is_restart=is_restart)


def _is_restart(opening: _torchrun.Opening | None, arguments: Mapping[str, Any]) -> bool:
    """Whether this worker knows that its launch has created the job already."""
    if opening is not None:
        return opening.has_succeeded
    if "TORCHELASTIC_ERROR_FILE" in os.environ and not arguments.get("run_id"):
        raise InvalidArgumentError(
            f"with if_exists={arguments['if_exists']!r}, a restart cannot be told from a new "
            "launch while torchrun keeps no log folder; leave out its --log-dir, or give a run_id"
        )
    return bool(_from_environment("TORCHELASTIC_RESTART_COUNT"))


def open_worker(
    *,
    address: Address | None = None,
    job: str = DEFAULT_JOB,
    rank: int | None = None,
    world_size: int | None = None,
    mode: Typed | None = None,
    is_torch: bool = False,
    **arguments: Any,
) -> Worker:
    """`arguments` go to `connect` and `Client.open_job`.

    With `is_torch`, $MASTER_ADDR is taken for PyTorch's store even without torchrun.
    """
    given = {key: arguments.pop(key, None) for key in _CONNECTION_KEYS}
    connection = {key: value for key, value in given.items() if value is not None}
    if rank is None:
        rank = _from_environment("RANK")
    launch_size = _from_environment("WORLD_SIZE") or 1
    world_size = integer("world_size", launch_size if world_size is None else world_size, bits=32)
    if world_size < 1:
        raise InvalidArgumentError(f"world_size must be at least 1, but is {world_size}")
    if address is None:
        address = os.environ.get("PARAMD_ADDRESS") or None
    is_elastic = _torchrun.is_launcher() and world_size == launch_size
    can_meet = (is_torch or is_elastic) and world_size > 1 and "MASTER_ADDR" in os.environ

    creates_anew = arguments.get("if_exists", "resume") != "resume"
    opening = _torchrun.Opening.of(job) if creates_anew else None
    is_restart = creates_anew and _is_restart(opening, arguments)
    needs_run_id = creates_anew and not arguments.get("run_id")
    if needs_run_id and world_size > 1 and not can_meet and not is_restart:
        raise InvalidArgumentError(
            f"with if_exists={arguments['if_exists']!r}, the {world_size} workers need a run_id in "
            "common, so that only the first of them creates the job"
        )
    on_one_machine = can_meet and _from_environment("LOCAL_WORLD_SIZE") == world_size
    if address is None and world_size > 1 and not on_one_machine:
        raise FailedPreconditionError(
            f"{world_size} workers need a server in common: start `paramd serve`, and give its "
            "address, or set PARAMD_ADDRESS"
        )
    ranks = None
    if can_meet and (address is None or needs_run_id):
        ranks = _meet(rank, world_size, is_restart)
        is_restart = ranks.is_restart
    if needs_run_id:
        run_id = uuid.uuid4().hex if opening is None else opening.run_id
        arguments["run_id"] = run_id if ranks is None else ranks.share("run_id", lambda: run_id)
    if is_restart:
        arguments["if_exists"] = "resume"
    arguments = {"rank": rank, "resize": is_elastic, **arguments}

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
            # It has no TLS, whatever is set for other servers.
            connection |= dict.fromkeys(_TLS_KEYS, "")
            if not os.environ.get("PARAMD_TIMEOUT"):
                connection.setdefault("timeout", _OWN_SERVER_TIMEOUT)
        client = _connect(address, **connection)
        if not creates_anew:
            _check_not_taken(client, job)
        opened, is_sync = _open_job(client, job, _modes(mode, world_size, is_elastic), arguments)
        if opening is not None:
            opening.note_success()
        if ranks is not None:
            ranks.gather()
        on_failure.pop_all()
    step_timeout = seconds("step_timeout", arguments.get("step_timeout") or _DEFAULT_STEP_TIMEOUT)
    worker = Worker(
        opened, client, world_size, is_sync, servers[0] if servers else None, step_timeout
    )
    _open_workers.add(worker)
    if servers and world_size > 1:
        atexit.register(worker.close_shared_server)
    return worker
