"""How long a client waits for a shard, and what it says meanwhile."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import SPANNING, eventually, frozen, reserved_address, serving

import paramd

RECIPE = {
    "optimizer": {"type": "sgd", "lr": 1},
    "dense": {"w": np.zeros(SPANNING)},
    "tables": {"t": {"dim": 1, "init": "zeros"}},
    "durability": "log",
}
ONES = {"w": np.ones(SPANNING, np.float32)}
WAITING_PROGRAM = """
import sys, threading, paramd
job = paramd.connect(sys.argv[1]).open_job("j", optimizer="sgd", dense={"w": [0.0]})
print(flush=True)
input()
threading.Thread(target=job.pull, daemon=True).start()
try:
    job.push({"w": [1]})
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as threads:
        yield threads


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "paramd"]


def test_a_wait_that_begins_in_an_outage_has_its_whole_timeout_after_it(stored, pool):
    cluster, _ = stored(1)
    with paramd.connect(cluster.address).open_job("j", **RECIPE, step_timeout=3) as job:
        cluster.kill()
        waiting = pool.submit(job.wait_for_step, 1)
        time.sleep(3.5)
        cluster.restart()
        job.describe()
        time.sleep(0.7)
        job.push(ONES)
        assert waiting.result(60).step == 1


def test_every_call_outlasts_the_time_to_connect_but_a_wrong_address_does_not(
    stored, tmp_path, pool, caplog
):
    cluster, _ = stored(2)
    client = paramd.connect(cluster.address)
    job = client.open_job("j", **RECIPE, step_timeout=5)
    job.push(ONES)
    saved = client.open_checkpoint("j", job.checkpoint())
    watch = job.watch_learning_rate()
    next(watch)
    # It has never reached shard 1 when that goes away.
    half_absent, _ = stored(2, tmp_path / "other")
    paramd.connect(half_absent.address).open_job("j", **RECIPE)
    newcomer = paramd.connect(half_absent.address).open_job("j")
    half_absent.kill(1)
    cluster.kill()
    calls = [
        lambda: job.push(ONES).step == 2,
        lambda: job.pull()["w"].all(),
        lambda: not job.lookup("t", range(9)).any(),
        lambda: list(job.scan_rows("t")) == [],
        lambda: job.wait_for_step(2).step == 2,
        lambda: next(watch).step >= 1,
        lambda: job.checkpoint().step >= 1,
        lambda: job.report_metric(1).step >= 1,
        lambda: (saved.pull()["w"] == -1).all(),
        lambda: not client.open_job("j").created,
        lambda: client.export("j", tmp_path / "out").step >= 1,
        lambda: newcomer.push(ONES).step == 1,
    ]
    with job, newcomer, reserved_address() as first, reserved_address() as second:
        waiting = [pool.submit(call) for call in calls]
        with reserved_address() as nowhere:
            to_nowhere = pool.submit(paramd.connect, nowhere)
            peers = f"--peers={first},{second}"
            with serving(peers), serving(peers, "--shard=1", "--advertise", nowhere):
                misled = paramd.connect(first).open_job(
                    "j", optimizer="sgd", tables={"t": {"dim": 1}}
                )
                with pytest.raises(paramd.UnavailableError, match="the address that it advertises"):
                    misled.lookup("t", range(99))
            assert "retried for 30s" in str(to_nowhere.exception(10))
        time.sleep(2)
        early = [call.exception() for call in waiting if call.done()]
        cluster.restart()
        half_absent.restart(1)
        assert early == []
        assert [bool(call.result(60)) for call in waiting] == [True] * len(calls)
    assert "the timeout is 15m" in caplog.text


def test_the_log_has_the_latest_cause_and_the_end(stored, pool, caplog):
    cluster, _ = stored(2)
    with paramd.connect(cluster.address).open_job("j", **RECIPE) as job:
        cluster.kill()
        asking = pool.submit(job.learning_rate)
        eventually(lambda: lines(caplog))
        assert f"shard 0 ({cluster.address})" in lines(caplog)[0]
        cluster.restart(0)
        eventually(lambda: "shard 0: job 'j'" in lines(caplog)[-1])
        cluster.restart(1)
        assert asking.result(60) == 1
    assert "the wait is over" in lines(caplog)[-1]
    assert len(lines(caplog)) <= 4


def test_a_frozen_shard_is_named_while_the_push_waits(stored, pool, caplog):
    cluster, _ = stored(2)
    job = paramd.connect(cluster.address).open_job("j", **RECIPE)
    with frozen(cluster.pids[1]):
        pushing = pool.submit(job.push, ONES)
        eventually(lambda: f"shard 1 ({cluster.addresses[1]}) does not answer" in caplog.text)
    assert pushing.result(60).step == 1
    assert "the wait is over" in lines(caplog)[-1]


def test_a_scan_goes_on_after_a_restart_and_gives_no_row_twice(stored):
    cluster, client = stored(1)
    ids = np.arange(40_000)
    job = client.open_job("j", **RECIPE | {"tables": {"t": {"dim": 256}}})
    job.assign_rows("t", ids, np.repeat(ids[:, None], 256, axis=1))
    scan = job.scan_rows("t")
    batches = [next(scan)]
    cluster.restart()
    batches += scan
    assert np.array_equal(np.sort(np.concatenate([got for got, _ in batches])), ids)
    assert all((rows == got[:, None]).all() for got, rows in batches)


def test_a_timeout_that_is_given_bounds_the_wait(monkeypatch):
    with paramd.LocalCluster() as cluster:
        patient = paramd.connect(cluster.address).open_job("j", optimizer="sgd")
        monkeypatch.setenv("PARAMD_TIMEOUT", " 0.5")
        by_variable = paramd.connect(cluster.address)
        by_argument = paramd.connect(cluster.address, timeout=0.7)
        cluster.kill()
        for client, shown in [(by_variable, "500ms"), (by_argument, "700ms")]:
            with pytest.raises(paramd.UnavailableError, match=f"retried for {shown}"):
                client.list_jobs()
        with pytest.raises(paramd.UnavailableError, match=r"retried for [56]s"):
            patient.wait_for_step(1, timeout=0)
    for wrong in ("15m", "0", "-1", "nan"):
        monkeypatch.setenv("PARAMD_TIMEOUT", wrong)
        with pytest.raises(paramd.InvalidArgumentError, match=f"PARAMD_TIMEOUT .* is '{wrong}'"):
            paramd.connect(cluster.address)


def test_closing_a_job_ends_its_waits(pool):
    with paramd.LocalCluster() as cluster:
        job = paramd.connect(cluster.address).open_job("j", optimizer="sgd", dense={"w": [0.0]})
        cluster.kill()
        waiting = [pool.submit(job.pull), pool.submit(job.push, {"w": [1]})]
        time.sleep(0.2)
        job.close()
        assert ["is closed" in str(call.exception(10)) for call in waiting] == [True] * 2


def test_ctrl_c_ends_a_wait_for_a_shard_and_the_process_exits():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with paramd.LocalCluster() as cluster:
        command = [sys.executable, "-c", WAITING_PROGRAM, cluster.address]
        with subprocess.Popen(command, text=True, **pipes) as process:
            try:
                process.stdout.readline()
                cluster.kill()
                print(file=process.stdin, flush=True)
                assert process.stderr.readline().startswith("paramd: waiting (2s so far")
                os.kill(process.pid, signal.SIGINT)
                assert process.communicate(timeout=20)[0] == "interrupted\n"
                assert process.returncode == 0
            finally:
                process.kill()


def test_failing_checkpoints_reach_the_worker(disk, stored, caplog):
    _, client = stored()
    job = client.open_job("j", **RECIPE, checkpoints={"every_steps": 1})
    with disk.full("manifest"):
        eventually(lambda: job.push(ONES).faults)
        for _ in range(20):
            assert "No space left" in job.push(ONES).faults[0]
        assert "No space left" in job.describe().faults[0]
    [warning] = lines(caplog)
    assert "job 'j' has trouble being saved" in warning
    assert "No space left" in warning
    job.checkpoint()
    eventually(lambda: not job.push(ONES).faults)
    assert lines(caplog)[-1] == "paramd: job 'j' is being saved again"
