"""The etcd in which a LocalCluster with replicas keeps its map."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

from paramd.errors import FailedPreconditionError, UnavailableError

_START_SECONDS = 60
# Ends etcd when the pipe to its input closes, so that it never outlives this process.
_SUPERVISOR = 'exec 3<&0; "$@" & etcd=$!; (read -r _ <&3; kill -KILL $etcd) & wait $etcd'


def find_etcd() -> str:
    program = shutil.which("etcd")
    if program is None:
        raise FailedPreconditionError(
            "replicas need the program etcd, which is not on the path; get it with "
            "`apt install etcd-server` or `conda install -c conda-forge etcd`"
        )
    return program


class LocalEtcd:
    """One member on loopback. Only who can read `secrets` can use it, as other users cannot."""

    def __init__(self, data: Path, secrets: Path, port: int, peer_port: int) -> None:
        ca, certificate, key = secrets / "ca.crt", secrets / "tls.crt", secrets / "tls.key"
        url, peer_url = f"https://127.0.0.1:{port}", f"https://127.0.0.1:{peer_port}"
        command = [find_etcd(), f"--data-dir={data}", f"--initial-cluster=default={peer_url}"]
        command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        command += [f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"]
        # A lone member waits for these before it elects itself.
        command += ["--heartbeat-interval=20", "--election-timeout=100"]
        command += ["--auto-compaction-mode=revision", "--auto-compaction-retention=100"]
        for side in ("--", "--peer-"):
            command += [f"{side}cert-file={certificate}", f"{side}key-file={key}"]
            command += [f"{side}trusted-ca-file={ca}", f"{side}client-cert-auth"]
        self.flags = [f"--cluster=etcds://127.0.0.1:{port}", f"--cluster-ca={ca}"]
        self.flags += [f"--cluster-cert={certificate}", f"--cluster-key={key}"]

        self._port, self._log = port, secrets / "etcd.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _SUPERVISOR, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={name: value for name, value in os.environ.items() if name[:5] != "ETCD_"},
                start_new_session=True,
            )

    def await_listening(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(0.01)
        last_lines = self._log.read_text(errors="backslashreplace").splitlines()[-3:]
        raise UnavailableError(f"etcd did not start: {' '.join(last_lines)}")

    def close(self) -> None:
        with self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
