"""Real server processes on this machine, for trying things and for tests."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from paramd._arguments import integer, path
from paramd._local_etcd import LocalEtcd, find_etcd
from paramd.client import connect
from paramd.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError

_HOST = "127.0.0.1"
_START_SECONDS = 60
# A little above the servers' own --stop-timeout, in which they write their last checkpoints.
_STOP_SECONDS = 130
_MAX_SHARDS = 1024
_LEVELS = {"debug": logging.DEBUG, "warning": logging.WARNING, "error": logging.ERROR}
# These would contradict the flags that place a shard, or are meant for another cluster.
_FOREIGN_VARIABLES = (
    "PARAMD_LISTEN",
    "PARAMD_HTTP_LISTEN",
    "PARAMD_ADVERTISE",
    "PARAMD_DATA_DIR",
    "PARAMD_LOG_FORMAT",
    "PARAMD_CREDENTIALS",
    "PARAMD_HOSTS",
    "PARAMD_FOLLOW",
    "PARAMD_CLUSTER",
    "PARAMD_REPLICAS",
    "PARAMD_NODES",
    "PARAMD_PARTITIONS",
    "PARAMD_PEERS",
    "PARAMD_INSECURE",
    "PARAMD_TLS_",
)

_log = logging.getLogger("paramd.server")


def server_program() -> Path:
    """The `paramd` program that came with this package, unless $PARAMD_SERVER names another."""
    return Path(os.environ.get("PARAMD_SERVER") or Path(__file__).parent / "bin" / "paramd")


def _inherited() -> dict[str, str]:
    return {
        key: value for key, value in os.environ.items() if not key.startswith(_FOREIGN_VARIABLES)
    }


def _run(*arguments: str) -> None:
    command = [str(server_program()), *arguments]
    done = subprocess.run(command, env=_inherited(), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise FailedPreconditionError(done.stderr.removeprefix("paramd: ").strip())


def _count(name: str, value: int, least: int, most: int) -> int:
    count = integer(name, value)
    if not least <= count <= most:
        raise InvalidArgumentError(f"{name} must be in [{least}, {most}], but is {count}")
    return count


class _Shard:
    """One process, whose log goes to the logger "paramd.server"."""

    def __init__(self, command: Sequence[str]) -> None:
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="backslashreplace",
            # As a variable, it gives way to a --data-dir among the flags.
            env=_inherited() | {"PARAMD_IN_MEMORY": "1"},
            # So that Ctrl-C in the terminal interrupts the script without killing its weights.
            start_new_session=True,
        )
        self._last_lines: deque[str] = deque(maxlen=10)
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    def await_listening(self, address: str) -> None:
        port = int(address.rpartition(":")[2])
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection((_HOST, port), 1):
                return
            if time.monotonic() > deadline:
                raise UnavailableError(f"the server did not start within {_START_SECONDS} s")
            time.sleep(0.005)
        self._relay.join(1)
        raise UnavailableError(f"the server did not start: {' '.join(self._last_lines)}")

    def _relay_log(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as stream:
            for line in stream:
                self._last_lines.append(line.rstrip())
                # After the date and time come the level and the message.
                level, _, message = line.rstrip().split(" ", 2)[-1].partition(" ")
                if level == "info" or level in _LEVELS:
                    _log.log(_LEVELS.get(level, logging.INFO), "paramd %s", message)
                else:
                    _log.error("%s", line.rstrip())


def _stop(shards: list[_Shard], held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() != owner:  # A forked child is exiting.
        return
    for shard in shards:
        shard.process.terminate()
        shard.process.send_signal(signal.SIGCONT)  # In case it was frozen.
    deadline = time.monotonic() + _STOP_SECONDS
    for shard in shards:
        try:
            shard.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            shard.process.kill()
            shard.process.wait()
    held.close()


def _hold_port(held: contextlib.ExitStack) -> int:
    # A socket that is bound but not listening keeps its port from being handed out again, yet lets
    # the server bind it.
    placeholder = held.enter_context(socket.socket())
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind((_HOST, 0))
    port: int = placeholder.getsockname()[1]
    return port


class LocalCluster:
    """Starts `shards` servers on loopback. They stop with `close`, or when this process ends.

    Args:
        data_dir: A folder that they share for checkpoints and logs. The jobs in it are resumed.
            Without one they store nothing, and jobs end with them.
        replicas: With 2 or 3, all data is on so many of the servers, and jobs go on when one dies.
            Any number, even 1, allows `resize`. It needs the program `etcd`, and starts one of
            its own. Without `data_dir` it then stores in a temporary folder.
        http: Each also serves the web page, JSON and metrics, at its entry in `http_addresses`.
        flags: More flags for `paramd serve`, such as ["--memory-limit", "1GiB"].
    """

    def __init__(
        self,
        shards: int = 1,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        replicas: int | None = None,
        http: bool = False,
        flags: Sequence[str] = (),
    ) -> None:
        self._replicas = None if replicas is None else _count("replicas", replicas, 1, 3)
        count = _count("shards", shards, self._replicas or 1, _MAX_SHARDS)
        self._shards: list[_Shard] = []
        self._held = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _stop, self._shards, self._held, os.getpid())
        self._has_http = http
        self.addresses: list[str] = []
        self.http_addresses: list[str] = []
        try:
            for _ in range(count):
                self._add_address()
            folder = None
            if data_dir is not None:
                folder = Path(os.path.abspath(os.fsdecode(path("data_dir", data_dir))))
            self._command = [str(server_program()), "serve", f"--parent-pid={os.getpid()}", *flags]
            if self._replicas is None:
                self._command.append(f"--peers={','.join(self.addresses)}")
            else:
                folder = self._start_etcd(folder)
                self._command += [f"--replicas={self._replicas}", f"--nodes={count}"]
            if folder is not None:
                self._command.append(f"--data-dir={folder}")
            # In turn, so that no shard finds shard 0 missing and waits to try again.
            for number in range(count):
                self._start(number)
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        """For `connect`. With replicas it lists all servers, since any may be down."""
        return self.addresses[0] if self._replicas is None else ",".join(self.addresses)

    def _add_address(self) -> None:
        self.addresses.append(f"{_HOST}:{_hold_port(self._held)}")
        if self._has_http:
            self.http_addresses.append(f"{_HOST}:{_hold_port(self._held)}")

    def _start_etcd(self, folder: Path | None) -> Path:
        """Returns the data folder."""
        find_etcd()
        # Not a TemporaryDirectory, which a forked child would remove at its exit.
        scratch = Path(tempfile.mkdtemp(prefix="paramd-"))
        self._held.callback(shutil.rmtree, scratch, ignore_errors=True)
        folder = folder or scratch / "data"
        _run("credentials", str(scratch / "secrets"))
        ports = _hold_port(self._held), _hold_port(self._held)
        etcd = LocalEtcd(folder / "etcd", scratch / "secrets", *ports)
        self._held.callback(etcd.close)
        etcd.await_listening()
        self._command += etcd.flags
        return folder

    def resize(self, shards: int) -> None:
        """Starts or stops the last servers, and moves the data while jobs train."""
        self._chosen(())
        if self._replicas is None:
            raise FailedPreconditionError("only a cluster with `replicas`, even 1, can be resized")
        count = _count("shards", shards, self._replicas, _MAX_SHARDS)
        patience = f"--timeout={_START_SECONDS}"
        for address in self.addresses[count:]:
            _run("drain", address, "--no-wait", f"--address={self.address}", patience)
        for number in range(len(self._shards), count):
            self._add_address()
            self._start(number)
        deadline = time.monotonic() + _START_SECONDS
        while len(connect(self.address).describe_shards()) < count:
            if time.monotonic() > deadline:
                raise UnavailableError(f"fewer than {count} servers are up")
            time.sleep(0.05)
        _run("resize", str(count), f"--address={self.address}", patience)
        _stop(self._shards[count:], contextlib.ExitStack(), os.getpid())
        del self._shards[count:], self.addresses[count:], self.http_addresses[count:]

    @property
    def pids(self) -> list[int]:
        return [shard.process.pid for shard in self._shards]

    def kill(self, *shards: int) -> None:
        """Ends these shards, or all, with SIGKILL, as a crash would."""
        processes = [self._shards[number].process for number in self._chosen(shards)]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def restart(self, *shards: int) -> None:
        """Starts these shards, or all, again at the same addresses. It kills any that still run."""
        self.kill(*shards)
        for number in self._chosen(shards):
            self._start(number)

    def _start(self, number: int) -> None:
        command = [*self._command, f"--shard={number}", f"--listen={self.addresses[number]}"]
        if self._has_http:
            command.append(f"--http-listen={self.http_addresses[number]}")
        # Takes the place of the shard's last process, if it had one.
        self._shards[number : number + 1] = [_Shard(command)]
        # HTTP opens last.
        self._shards[number].await_listening((self.http_addresses or self.addresses)[number])

    def _chosen(self, shards: Sequence[int]) -> Sequence[int]:
        every = range(len(self._shards))
        if not self._finalizer.alive:
            raise FailedPreconditionError("the cluster is closed")
        if any(number not in every for number in shards):
            raise InvalidArgumentError(f"shards are 0 to {every[-1]}, but got {list(shards)}")
        return sorted(set(shards)) or every

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> "LocalCluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<paramd.LocalCluster {','.join(self.addresses)}>"
