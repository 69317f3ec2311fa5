"""Real server processes on this machine, for trying things and for tests."""

import contextlib
import logging
import os
import socket
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from paramd._arguments import integer
from paramd.errors import InvalidArgumentError, UnavailableError

_HOST = "127.0.0.1"
_START_SECONDS = 60
_STOP_SECONDS = 10
_MAX_SHARDS = 1024
_LEVELS = {"debug": logging.DEBUG, "warning": logging.WARNING, "error": logging.ERROR}
# These would contradict the flags that place a shard.
_PLACING_VARIABLES = ("PARAMD_LISTEN", "PARAMD_ADVERTISE")

_log = logging.getLogger("paramd.server")


def server_program() -> Path:
    """The `paramd` program that came with this package, unless $PARAMD_SERVER names another."""
    return Path(os.environ.get("PARAMD_SERVER") or Path(__file__).parent / "bin" / "paramd")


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
            env={key: value for key, value in os.environ.items() if key not in _PLACING_VARIABLES},
            # So that Ctrl-C in the terminal interrupts the script without killing its weights.
            start_new_session=True,
        )
        self._last_lines: deque[str] = deque(maxlen=10)
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    def await_listening(self, port: int, deadline: float) -> None:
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


def _stop(shards: list[_Shard], owner: int) -> None:
    if os.getpid() != owner:  # A forked child is exiting.
        return
    for shard in shards:
        shard.process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for shard in shards:
        try:
            shard.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            shard.process.kill()
            shard.process.wait()


class LocalCluster:
    """Starts `shards` servers on loopback. They stop with `close`, or when this process ends.

    Args:
        data_dir: Must be None: this release keeps jobs in memory only.
        flags: More flags for `paramd serve`, such as ["--memory-limit", "1GiB"].
    """

    def __init__(
        self,
        shards: int = 1,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        flags: Sequence[str] = (),
    ) -> None:
        count = integer("shards", shards)
        if not 1 <= count <= _MAX_SHARDS:
            raise InvalidArgumentError(f"shards must be in [1, {_MAX_SHARDS}], but is {count}")
        if data_dir is not None:
            raise InvalidArgumentError("data_dir must be None: this release has no checkpoints")
        self._shards: list[_Shard] = []
        self._finalizer = weakref.finalize(self, _stop, self._shards, os.getpid())
        try:
            ports = self._start(count, flags)
        except BaseException:
            self.close()
            raise
        self.addresses = [f"{_HOST}:{port}" for port in ports]
        self.address = self.addresses[0]
        self.pids = [shard.process.pid for shard in self._shards]

    def _start(self, count: int, flags: Sequence[str]) -> list[int]:
        with contextlib.ExitStack() as held:
            # A socket that is bound but not listening keeps its port from being handed out again,
            # yet lets the server bind it.
            ports = []
            for _ in range(count):
                placeholder = held.enter_context(socket.socket())
                placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                placeholder.bind((_HOST, 0))
                ports.append(placeholder.getsockname()[1])
            peers = ",".join(f"{_HOST}:{port}" for port in ports)
            common = [f"--peers={peers}", f"--parent-pid={os.getpid()}", *flags]
            deadline = time.monotonic() + _START_SECONDS
            # In turn, so that no shard finds shard 0 missing and waits to try again.
            for number, port in enumerate(ports):
                self._shards.append(
                    _Shard([str(server_program()), "serve", f"--shard={number}", *common])
                )
                self._shards[-1].await_listening(port, deadline)
        return ports

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> "LocalCluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<paramd.LocalCluster {','.join(self.addresses)}>"
