"""Signals, forks and exits."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.common import eventually, reserved_address, serving, together

import paramd

BARRIER = """
    import os, signal, sys, threading, paramd
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    cluster = paramd.LocalCluster(2)
    print(cluster.address, *cluster.pids, flush=True)
    client = paramd.connect(cluster.address)
    job = client.open_job(
        "j", optimizer="sgd", dense={"w": [0.0]}, mode={"type": "sync", "workers": 2}
    )
"""


@contextlib.contextmanager
def script(rest):
    """Runs BARRIER and `rest`. Gives the process, its cluster's address, and the servers' ids."""
    command = [sys.executable, "-c", textwrap.dedent(BARRIER) + textwrap.dedent(rest)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            address, *pids = process.stdout.readline().split()
            yield process, address, pids
        finally:
            process.kill()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def await_first_push(client):
    eventually(lambda: "j" in client.list_jobs())
    eventually(lambda: any(worker.pushes for worker in client.describe_job("j").workers))


def test_a_local_cluster_ends_when_its_parent_is_killed():
    with script("threading.Event().wait(60)") as (process, _, pids):
        assert all(map(is_running, pids))
        process.kill()
        eventually(lambda: not any(map(is_running, pids)))


def test_a_local_cluster_outlives_the_thread_that_made_it_and_ends_with_close():
    [cluster] = together(paramd.LocalCluster)
    assert paramd.connect(cluster.address).list_jobs() == []
    cluster.close()
    assert not is_running(cluster.pids[0])


def test_a_local_cluster_that_cannot_start_says_why():
    with pytest.raises(paramd.UnavailableError, match="'lots' is not a size"):
        paramd.LocalCluster(2, flags=["--memory-limit=lots"])


def test_ctrl_c_interrupts_a_wait_and_spares_the_servers():
    rest = """
        try:
            job.push({"w": [1]})
        except KeyboardInterrupt:
            client.open_job("j").push({"w": [1]})
            print(job.resolve().step)
    """
    with script(rest) as (process, address, _):
        await_first_push(paramd.connect(address))
        os.killpg(process.pid, signal.SIGINT)
        assert (process.communicate(timeout=30)[0], process.returncode) == ("1\n", 0)


def test_python_exits_cleanly_while_a_daemon_thread_waits():
    rest = """
        def wait():
            try:
                job.push({"w": [1]})
            except paramd.Error:
                pass
        threading.Thread(target=wait, daemon=True).start()
        while not job.describe().workers[0].pushes:
            pass
    """
    with script(rest) as (process, _, pids):
        assert process.wait(30) == 0
        assert not any(map(is_running, pids))


def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone():
    rest = """
        if os.fork() == 0:
            for call in (job.pull, job.skip, lambda: paramd.connect(cluster.address)):
                try:
                    call()
                except paramd.FailedPreconditionError as error:
                    print("spawn" in str(error))
            sys.exit()
        print(os.wait()[1], len(job.describe().workers))
    """
    with script(rest) as (process, _, _):
        assert process.communicate(timeout=30)[0].split() == ["True"] * 3 + ["0", "1"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_server_stops_cleanly_and_releases_those_who_wait(stop):
    with reserved_address() as address, serving("--listen", address) as server:
        client = paramd.connect(address, timeout=3)
        mode = {"type": "sync", "workers": 2}
        job = client.open_job("j", optimizer="sgd", dense={"w": [0.0]}, mode=mode)

        def stop_server():
            await_first_push(client)
            server.send_signal(stop)

        with pytest.raises(paramd.UnavailableError):
            together(lambda: job.push({"w": [1]}), stop_server)
        log = server.communicate(timeout=30)[1].splitlines()
    assert server.returncode == 0
    assert f"listens on {address}" in log[0]
    assert "job 'j' created at step 0: 1 tensor" in log[1]
    assert log[-1].endswith("info shard 0: stopped")


def test_a_wait_for_peers_ends_at_its_timeout_and_leaves_later_calls_alone(clients):
    mode = {"type": "sync", "workers": 2}
    job = clients[1].open_job("j", optimizer="sgd", dense={"w": [0.0]}, mode=mode)
    peer = clients[1].open_job("j")
    with pytest.raises(paramd.DeadlineExceededError, match="did not arrive within 100ms"):
        job._core.await_peers(0.1)
    with pytest.raises(paramd.DeadlineExceededError, match="did not reach step 1"):
        job.wait_for_step(1, timeout=0.2)
    peer._core.await_peers(20)  # The wait that ran out still counts as an arrival.
