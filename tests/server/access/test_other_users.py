"""Without credentials, a shard serves only the user who started it."""

import contextlib
import os
import socket
import subprocess

import pytest
from support.common import eventually
from support.own_network import in_own_network
from support.secrets_folder import WRITE

from paramd.local_cluster import server_program

OWNER, STRANGER = 40001, 40002

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can play several users")


@contextlib.contextmanager
def started_by(user, *arguments, **variables):
    # Through a descriptor, since that user may not be allowed into the checkout.
    with (
        open(server_program(), "rb") as program,
        subprocess.Popen(
            [f"/proc/self/fd/{program.fileno()}", *arguments],
            pass_fds=[program.fileno()],
            user=user,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def output_for(user, *arguments, **variables):
    with started_by(user, *arguments, **variables) as process:
        return process.communicate(timeout=60)[0]


def http_status_for(user, host, path):
    family, *_, address = socket.getaddrinfo(host.strip("[]"), 7071)[0]
    os.seteuid(user)
    try:
        connection = socket.socket(family)
    finally:
        os.seteuid(0)
    with connection, contextlib.suppress(ConnectionRefusedError):
        connection.connect(address)
        connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return int(connection.recv(100).split()[1])


@in_own_network
def test_another_user_gets_only_the_probes():
    for host in ("127.0.0.1", "127.0.0.9", "[::1]", "localhost"):
        place = [f"--listen={host}:7070", f"--http-listen={host}:7071"]
        with started_by(OWNER, "serve", "--in-memory", *place):
            eventually(lambda host=host: http_status_for(STRANGER, host, "/readyz") == 200)
            assert output_for(STRANGER, "health", place[0]) == "ok\n"
            status = ["status", f"--address={host}:7070"]
            assert "serves only the user who started it" in output_for(STRANGER, *status)
            assert http_status_for(STRANGER, host, "/v1/jobs") == 403
            for user in (OWNER, 0):
                assert "no jobs" in output_for(user, *status)
                assert http_status_for(user, host, "/v1/jobs") == 200


@in_own_network
def test_a_token_or_consent_lets_other_users_in():
    for variables in ({"PARAMD_TOKEN": WRITE}, {"PARAMD_INSECURE": "1"}):
        with started_by(OWNER, "serve", "--in-memory", **variables):
            assert "no jobs" in output_for(STRANGER, "status", **variables)
