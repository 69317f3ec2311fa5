"""A distant worker spreads its calls over several TCP connections."""

import contextlib
import os
import signal
import socket
import subprocess

import numpy as np
import pytest
from support.common import assert_same_bits, eventually, normal, run_paramd, serving
from support.long_link import FAR, NEAR, long_link
from support.own_network import in_own_network

import paramd

PORT = 7070


def connections():
    command = ["ss", "-Htn", "state", "established", f"dport = :{PORT}"]
    return len(subprocess.check_output(command, text=True).splitlines())


@contextlib.contextmanager
def distant_job(*flags, **options):
    with (
        long_link(PORT, round_trip=0.045, bits_per_second=2e8),
        serving(f"--listen={NEAR}:{PORT}", *flags) as server,
    ):
        opening = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": np.zeros(1_500_001)}}
        # On a busy machine a dial can time out, and then that client does without.
        for _ in range(4):
            client = paramd.connect(f"{FAR}:{PORT}", shared_memory=False, timeout=60, **options)
            job = client.open_job("j", **opening)
            if connections() >= 6:
                break
            job.close()
            client = job = None
        yield server, job


def train(job, steps):
    rng, expected = np.random.default_rng(0), job.pull()["w"]
    for _ in range(steps):
        expected -= (gradient := normal(rng, expected.size))
        assert_same_bits(job.push_pull({"w": gradient}).weights["w"], expected)


@in_own_network
def test_weights_cross_stripes_whole_and_the_server_stops_with_them_open():
    with distant_job("--insecure") as (server, job):
        train(job, 2)
        # gRPC's, the direct one, and four stripes or more.
        assert connections() >= 6
        with pytest.raises(paramd.InvalidArgumentError, match="element 1000000 is NaN"):
            job.push({"w": np.where(np.arange(1_500_001) == 10**6, np.nan, 0)})
        with socket.create_connection((NEAR, PORT), timeout=30) as stranger:
            stranger.sendall(b"paramd-stripe/1\n" + bytes(17))
            assert stranger.recv(1) == b""
        train(job, 1)
        job.close()
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0


@in_own_network
def test_stripes_carry_tls_and_end_with_their_worker(tmp_path):
    run_paramd("credentials", tmp_path / "keys", "--hosts", f"{NEAR},{FAR}").check_returncode()
    keys = tmp_path / "keys"
    with distant_job(f"--credentials={keys}", credentials=keys) as (server, job):
        train(job, 2)
        assert connections() >= 6
        before = len(os.listdir(f"/proc/{server.pid}/fd"))
        job.close()
        job._client._core = job._core = job._source = None
        eventually(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) <= before - 5)
