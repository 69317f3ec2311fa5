"""Edits and loads across recoveries and checkpoints."""

import shutil
import threading

import numpy as np
import pytest
from support.common import ROOT, eventually, together
from support.states import (
    LOADING_JOB,
    assert_close_saved,
    assert_same_saved,
    changes,
    load,
    run,
    save,
)

import paramd
from paramd import OptimizerState


def test_each_kind_of_edit_and_load_is_replayed(stored, caplog):
    cluster, client = stored(2)
    job = client.open_job("j", **LOADING_JOB)
    for number, _ in enumerate(changes(job)):
        expected = save(job)
        cluster.kill(number % 2)
        cluster.restart(number % 2)
        assert_same_saved(save(job), expected)
    assert "was recovered" not in caplog.text
    undisturbed = client.open_job("k", **LOADING_JOB)
    list(changes(undisturbed))
    assert_same_saved(save(job), save(undisturbed))

    # The program that created it can join it, and go on from its checkpoint.
    assert not client.open_job("j", **LOADING_JOB).created
    copy = client.open_job("copy", tables=LOADING_JOB["tables"], from_checkpoint=job.checkpoint())
    assert_same_saved(save(copy), save(job))


def test_the_stored_fixture_has_its_edits_and_loads(stored, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/loading-format-2", tmp_path / "data")
    _, client = stored(2)
    expected = client.open_job("k", **LOADING_JOB)
    list(changes(expected))
    assert_close_saved(save(client.open_job("j")), save(expected))


def test_a_late_workers_load_counts_once_after_a_recovery(stored):
    cluster, client = stored(1)
    first = client.open_job("j", **LOADING_JOB)
    source = client.open_job("source", **LOADING_JOB)
    run(source, range(3))
    saved = save(source)
    load(first, saved)
    run(first, range(3, 5))
    first.checkpoint()
    expected = save(first)
    cluster.kill()
    cluster.restart()
    load(client.open_job("j"), saved)
    assert_same_saved(save(first), expected)


def test_a_load_of_a_table_outlasts_a_recovery(stored):
    cluster, client = stored(2)
    job = client.open_job("j", optimizer="sgd", tables={"t": {"dim": 1}}, durability="checkpoint")
    ids = np.arange(1_500_000)
    loaded = threading.Event()

    def interrupt():
        eventually(lambda: client.describe_job("j").tables["t"].rows > 0)
        cluster.kill(1)
        was_under_way = not loaded.is_set()
        cluster.restart(1)
        return was_under_way

    def load_rows():
        job.load_table("t", rows=(ids, ids[:, None]))
        loaded.set()

    was_under_way, _ = together(interrupt, load_rows)
    if not was_under_way:
        pytest.skip("the load was over before the shard was killed")
    np.testing.assert_array_equal(job.lookup("t", ids).ravel(), ids)


def test_a_checkpoint_that_is_being_written_misses_a_load(disk, stored):
    _, client = stored(1)
    job = client.open_job("j", **LOADING_JOB)
    run(job, range(3))
    older = save(job)
    run(job, range(3, 6))
    expected = save(job)
    taken = []
    writer = threading.Thread(target=lambda: taken.append(job.checkpoint()))
    with disk.held("safetensors"):
        writer.start()
        eventually(lambda: any(disk.path.rglob("*safetensors*")))
        load(job, older)
        job.load_table("t", init="zeros")
    writer.join()
    assert_same_saved(save(client.open_checkpoint("j", taken[0])), expected)


def test_the_checkpoint_policy_counts_from_the_loaded_step(stored):
    _, client = stored(1)
    job = client.open_job("j", **LOADING_JOB, checkpoints={"every_steps": 2}, start_step=10)
    job.load_optimizer_state(OptimizerState(1))
    run(job, [0])
    eventually(lambda: 2 in [checkpoint.step for checkpoint in client.list_checkpoints("j")])


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_a_worker_is_told_of_a_lost_load_but_not_of_anothers(stored, durability):
    cluster, client = stored(1)
    job = client.open_job("j", **LOADING_JOB, durability=durability)
    run(job, range(5))
    job.checkpoint()
    loader = job if durability == "checkpoint" else client.open_job("j")
    loader.load_optimizer_state(OptimizerState(1))
    cluster.kill()
    cluster.restart()
    result = job.push({"w": np.ones(4)})
    assert (result.step, result.steps_lost) == ((2, 0) if durability == "log" else (6, 1))


def test_a_load_without_room_changes_nothing():
    with paramd.LocalCluster(flags=["--memory-limit", "64MiB"]) as cluster:
        zeros = np.zeros(3_500_000, np.float32)
        job = paramd.connect(cluster.address).open_job("j", optimizer="adam", dense={"w": zeros})
        state = {"updates": 1, "exp_avg": zeros, "exp_avg_sq": zeros}
        with pytest.raises(paramd.ResourceExhaustedError):
            job.load_optimizer_state(OptimizerState(5, tensors={"w": state}))
        assert job.push({"w": zeros}).step == 1
