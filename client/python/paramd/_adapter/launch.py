"""Opens a job for a framework's optimizer, taking what it is not told from the launcher."""

import atexit
import contextlib
import functools
import inspect
import logging
import multiprocessing.util
import os
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, get_args

from paramd._adapter import job_names, probe, torchrun
from paramd._adapter.ranks import Placement, from_environment
from paramd._adapter.worker import Worker, WorkerJob
from paramd._arguments import Seconds, choice, seconds
from paramd._config import Config, Typed
from paramd.client import Client, IfExists, connect
from paramd.errors import Error, FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.local_cluster import LocalCluster

Address: TypeAlias = str | Sequence[str] | Client | LocalCluster

# What an adapter works out from the model, and so does not take from its user.
_FROM_MODEL = {"optimizer", "groups", "dense", "buffers", "tables", "rows", "role", "config"}
_JOB_KEYS = inspect.signature(Client.open_job).parameters.keys() - {"self", "name", *_FROM_MODEL}
_CONNECTION_KEYS = ("timeout", "credentials", "insecure")
_TLS_KEYS = ("credentials", "tls_ca", "tls_cert", "tls_key", "tls_server_name")
LAUNCH_KEYS = frozenset({"address", "job", "world_size", *_CONNECTION_KEYS, *_JOB_KEYS})
_POLL_SECONDS = 0.05
_QUIET_WAIT_SECONDS = 5
_DEFAULT_STEP_TIMEOUT = 600
# A server that an adapter starts does not come back, so it is not waited for at length.
_OWN_SERVER_TIMEOUT = 30
_DEFAULT_LEASE = 10

_log = logging.getLogger("paramd")


def address_text(address: Any) -> Any:
    """For a copy or a file. A pickled client would connect as it is loaded, and hold its token."""
    return address.address if isinstance(address, Client | LocalCluster) else address


def job_location(launch: Mapping[str, Any]) -> tuple[str, str] | None:
    """The address and the name of the job, if another optimizer could give the same."""
    address, job = launch.get("address") or os.environ.get("PARAMD_ADDRESS"), launch.get("job")
    return (str(address_text(address)), job) if address and job else None


def resumes(launch: Mapping[str, Any]) -> bool:
    """Whether a job that exists is joined."""
    return bool(launch.get("if_exists", "resume") == "resume")


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `open_worker`, and the rest, which are keys of the optimizer."""
    return (
        {key: value for key, value in options.items() if key in LAUNCH_KEYS},
        {key: value for key, value in options.items() if key not in LAUNCH_KEYS},
    )


def _connect(address: Address, timeout: Seconds | None = None, **security: Any) -> Client:
    if not isinstance(address, Client):
        return connect(address_text(address), timeout=timeout, **security)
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
    # The two are alike for a lone worker, but torchrun's may be joined by more.
    return [synchronous, asynchronous] if is_elastic else [asynchronous, synchronous]


def _open_job(
    client: Client,
    job: str,
    modes: list[dict[str, Any]],
    fallback: Config | None,
    arguments: Mapping[str, Any],
) -> tuple[Job, bool, bool]:
    """Also returns whether the job has the `fallback` optimizer, and whether it is sync."""
    refusals = {}
    for is_fallback in (False,) if fallback is None else (False, True):
        given = {**arguments, "optimizer": fallback} if is_fallback else arguments
        for mode in modes if resumes(arguments) else modes[:1]:
            is_sync = str(mode["type"]).lower() == "sync"
            try:
                return client.open_job(job, mode=mode, **given), is_fallback, is_sync
            except FailedPreconditionError as error:
                refusals[is_fallback, is_sync] = error
    first = next(iter(refusals.values()))
    if len(refusals) == 1 or (status := probe.job_status(client, job)) is None:
        raise first
    # The try with the job's own rule and mode names only what the user must change.
    is_fallback = fallback is not None and fallback["type"] == status.config["optimizer"]["type"]
    raise refusals.get((is_fallback, status.config["mode"]["type"] == "sync"), first)


def _check_alone(job: Job, lease: float) -> None:
    """Gives a worker that has died, such as this program's last process, time to be dropped."""

    def pushes() -> dict[int, int]:
        return {one.id: one.pushes for one in job.describe().workers if not one.observer}

    deadline = time.monotonic() + lease + 1
    first = present = pushes()
    while len(present) > 1:
        if time.monotonic() > deadline or not present.items() <= first.items():
            raise FailedPreconditionError(
                f"another worker is training job {job.name!r}; give each world_size=, so that they "
                "wait for each other, or mode='async' if they are not to"
            )
        time.sleep(_POLL_SECONDS)
        present = pushes()


def _check_may_start_server(place: Placement) -> None:
    local_size = from_environment("LOCAL_WORLD_SIZE") or place.world_size
    if place.world_size > 1 and (
        local_size != place.world_size or place.ranks is None or not place.ranks.share_loopback()
    ):
        raise FailedPreconditionError(
            f"{place.world_size} workers need a server in common: start `paramd serve`, and give "
            "its address, or set PARAMD_ADDRESS"
        )


def _create_once(
    job: str, place: Placement, arguments: dict[str, Any]
) -> torchrun.CreateCall | None:
    """Changes `arguments` so that one rank creates the job, and no restart does so again."""
    if_exists, run_id = arguments["if_exists"], arguments.get("run_id")
    if not run_id and torchrun.hides_restarts():
        raise InvalidArgumentError(
            f"with if_exists={if_exists!r}, a restart cannot be told from a new launch while "
            "torchrun keeps no log folder; leave out its --log-dir, or give a run_id"
        )
    creation = torchrun.CreateCall.of(job)
    if creation is None:
        is_restart = bool(from_environment("TORCHELASTIC_RESTART_COUNT"))
    else:
        is_restart = creation.has_succeeded
    if not run_id:
        arguments["run_id"] = own = uuid.uuid4().hex if creation is None else creation.run_id
        if place.ranks is not None:
            is_restart = place.ranks.any_rank("restart", is_restart)
            arguments["run_id"] = place.ranks.share("run_id", lambda: own)
        elif place.world_size > 1 and not is_restart:
            raise InvalidArgumentError(
                f"with if_exists={if_exists!r}, the {place.world_size} workers need a run_id in "
                "common, so that only the first of them creates the job"
            )
    if is_restart:
        arguments["if_exists"] = "resume"
    return creation


def _close_shared_server(worker: Worker, server: LocalCluster) -> None:
    if worker.is_forked:
        return
    worker.close()
    # After a crash, the launcher stops the other ranks.
    if not hasattr(sys, "last_value") and sys.exception() is None:
        with contextlib.suppress(Error):
            _await_other_ranks(worker)
    server.close()


def _await_other_ranks(worker: Worker) -> None:
    step, moved_at, has_warned = -1, 0.0, False
    while True:
        job = worker.client.describe_job(worker.job.name)
        if job.step != step:
            step, moved_at = job.step, time.monotonic()
        idle_seconds = time.monotonic() - moved_at
        if all(peer.observer for peer in job.workers) or idle_seconds > worker.step_timeout:
            return
        if idle_seconds > _QUIET_WAIT_SECONDS and not has_warned:
            has_warned = True
            _log.warning(
                "paramd: this rank is done, but keeps its local server until the others are, or "
                "have made no step for %g s",
                worker.step_timeout,
            )
        time.sleep(_POLL_SECONDS)


def _at_exit(call: Callable[[], None]) -> None:
    if multiprocessing.parent_process() is None:
        atexit.register(call)
    else:  # One that was forked does not run `atexit`.
        multiprocessing.util.Finalize(None, call, exitpriority=0)


def open_worker(
    *,
    address: Address | None = None,
    job: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    mode: Typed | None = None,
    is_torch: bool = False,
    needs_world_size: bool = False,
    fallback_optimizer: Config | None = None,
    **arguments: Any,
) -> Worker:
    """`arguments` go to `connect` and `Client.open_job`.

    Without `job`, each call makes a job of its own, which the other ranks of the launch join. With
    `needs_world_size`, a worker that takes itself to be alone does not join others unless `mode`
    says so. `fallback_optimizer` is tried if the job or its checkpoint refuses `optimizer`.
    """
    given = {key: arguments.pop(key, None) for key in _CONNECTION_KEYS}
    connection = {key: value for key, value in given.items() if value is not None}
    place = Placement(rank, world_size, is_torch=is_torch)
    modes = _modes(mode, place.world_size, place.is_elastic)
    if address is None:
        address = os.environ.get("PARAMD_ADDRESS") or None
    if is_unnamed := job is None:
        job_names.check_needs_no_name(arguments)
    if not (is_shared := address is not None):
        _check_may_start_server(place)

    servers: list[LocalCluster] = []

    def start_server() -> str:
        servers.append(on_failure.enter_context(LocalCluster()))
        _log.warning(
            "paramd: no address was given and PARAMD_ADDRESS is not set, so a local server was "
            "started at %s for job %r; it ends with this process, and keeps no checkpoints",
            servers[0].address,
            job,
        )
        return servers[0].address

    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as while_opening:
        creation = None
        if job is None:
            # Whatever it says, the job is joined: only this launch can have made it.
            choice("if_exists", arguments.pop("if_exists", "resume"), get_args(IfExists))
            if run_id := arguments.get("run_id"):
                job = while_opening.enter_context(job_names.of_run(run_id, place.rank))
            else:
                job = job_names.of_launch(place, outlives_restarts=is_shared)
        elif not resumes(arguments):
            creation = _create_once(job, place, arguments)
        if address is None:
            ranks = place.ranks
            address = start_server() if ranks is None else ranks.share("address", start_server)
            # It has no TLS, whatever is set for other servers.
            connection |= dict.fromkeys(_TLS_KEYS, "")
            if not os.environ.get("PARAMD_TIMEOUT"):
                connection.setdefault("timeout", _OWN_SERVER_TIMEOUT)
        client = _connect(address, **connection)
        while_opening.enter_context(job_names.explaining_full_server(client))
        arguments = {"rank": place.rank, "resize": place.is_elastic, **arguments}
        opened, is_fallback, is_sync = _open_job(client, job, modes, fallback_optimizer, arguments)
        on_failure.callback(opened.close)
        if creation is not None:
            creation.note_success()
        if needs_world_size and len(modes) > 1 and not (is_sync or opened.created):
            _check_alone(opened, seconds("lease", arguments.get("lease", _DEFAULT_LEASE)))
        place.barrier()
        on_failure.pop_all()
    if is_unnamed and opened.created and is_shared:
        _log.warning(
            "paramd: no job= was given, so this run has the new job %r, which stays on the server "
            "until it is deleted",
            job,
        )
    worker = Worker(
        WorkerJob(opened),
        client,
        place.world_size,
        is_sync,
        servers[0] if servers else None,
        seconds("step_timeout", arguments.get("step_timeout") or _DEFAULT_STEP_TIMEOUT),
        any(arguments.get(key) is not None for key in ("from_weights", "from_checkpoint")),
        is_fallback,
    )
    if servers and place.world_size > 1:
        _at_exit(functools.partial(_close_shared_server, worker, servers[0]))
    return worker
