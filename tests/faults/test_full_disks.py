"""Logs and checkpoints that cannot be written."""

import time

import numpy as np
import pytest
from support.common import SPANNING, eventually, run_paramd
from support.crew import COUNTING

import paramd

ONES = {"w": np.ones(SPANNING, np.float32)}
FULL = {
    "it says so": lambda disk: disk.free(0),
    "shard 1's writes fail": lambda disk: disk.full("shard-1-of-2-"),
    "shard 0's writes fail": lambda disk: disk.full("shard-0-of-2-"),
    "all writes fail": lambda disk: disk.full("/jobs/"),
}


def status(cluster):
    return run_paramd("status", "--address", cluster.address)


@pytest.mark.parametrize("how", FULL)
def test_a_job_whose_log_is_full_is_read_and_resolved_and_goes_on_later(disk, stored, how):
    cluster, client = stored(timeout=3)
    job = client.open_job("j", **COUNTING)
    job.push(ONES)
    with FULL[how](disk):
        time.sleep(0.15)  # For 0.1 s a shard believes what it last saw of the disk.
        with pytest.raises(paramd.UnavailableError, match="No space left"):
            job.push(ONES)
        assert job.resolve() is None
        assert (job.pull()["w"] == -1).all()
        assert client.open_job("j", role="observer").lookup("pushes", [1]) == 0
        shown = status(cluster)
        assert (shown.returncode, "log cannot be written" in shown.stdout) == (1, True)
    result = job.push_pull(ONES)
    assert (result.step, result.steps_lost) == (2, 0)
    assert status(cluster).returncode == 0
    cluster.restart()
    assert (job.pull()["w"] == -2).all()


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_shards_that_start_on_a_full_disk_serve_reads(disk, stored, durability):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, durability=durability)
    job.push(ONES)
    job.checkpoint()
    with disk.full("/jobs/"):
        cluster.restart()
        assert (job.pull()["w"] == -1).all()
        with pytest.raises(paramd.UnavailableError, match="No space left"):
            paramd.connect(cluster.address, timeout=0.5).open_job("j").report_metric(1)
    job.push(ONES)
    job.checkpoint()
    cluster.restart()
    assert job.step == 2


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_failing_checkpoints_reach_workers_and_status(disk, stored, caplog, durability):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, durability=durability, checkpoints={"every_steps": 1})
    with disk.full("shard-1-of-2.safetensors"):
        eventually(lambda: job.push(ONES).faults)
        [fault] = job.push(ONES).faults
        assert "checkpoint failed" in fault
        assert "No space left" in fault
        assert any(fault in one.message for one in caplog.records if one.levelname == "WARNING")
        shown = status(cluster)
        assert (shown.returncode, fault in shown.stdout) == (1, True)
    job.checkpoint()
    assert not job.push(ONES).faults
    assert status(cluster).returncode == 0


def test_logs_that_share_a_small_disk_keep_training(disk, stored):
    with disk.size(128 * 2**20):
        _, client = stored(2)
        jobs = [client.open_job(name, **COUNTING) for name in "abcd"]
        # Twice what the disk holds.
        for step in range(1, 86):
            assert [job.push(ONES).step for job in jobs] == [step] * 4


def test_a_checkpoint_that_would_fill_the_disk_is_not_begun(disk, stored):
    _, client = stored(1)
    # A log keeps as much free as it takes. So most of this job is state, which is not logged.
    mostly_state = {
        "optimizer": {"type": "adam", "average": "ema"},
        "dense": {"w": np.zeros(SPANNING // 4)},
    }
    job = client.open_job("j", **COUNTING | mostly_state)
    with disk.free(2**19):
        time.sleep(0.15)  # For 0.1 s a shard believes what it last saw of the disk.
        with pytest.raises(paramd.ResourceExhaustedError, match=r"takes 7\d\d.* has 512"):
            job.checkpoint()
        assert job.push(sparse={"pushes": ([1], [[1]])}).step == 1


def test_a_job_that_cannot_be_saved_is_not_reported_open(disk, stored):
    _, client = stored(timeout=1)
    refusal = pytest.raises(paramd.UnavailableError, match=r"first checkpoint.*No space left")
    with disk.full("safetensors"), refusal:
        client.open_job("j", **COUNTING, durability="checkpoint")
