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
    for _ in range(2):
        load(first, saved)
    run(first, range(3, 5))
    first.checkpoint()
    expected = save(first)
    cluster.kill()
    cluster.restart()
    late = client.open_job("j")
    for _ in range(2):
        load(late, saved)
    assert_same_saved(save(first), expected)


@pytest.mark.parametrize("share", [0, 1], ids=["during-the-rows", "after-the-rows"])
def test_a_recovery_leaves_no_part_of_a_load_of_a_table(stored, share):
    cluster, client = stored(2)
    table = {"dim": 1, "init": "zeros"}
    job = client.open_job("j", optimizer="adagrad", tables={"t": table}, durability="checkpoint")
    ids = np.arange(500_000)
    ones = np.ones((ids.size, 1), np.float32)
    loaded = threading.Event()

    def interrupt():
        eventually(lambda: client.describe_job("j").tables["t"].rows >= max(share * ids.size, 1))
        cluster.kill(1)
        cluster.restart(1)
        return loaded.is_set()

    def load_table():
        job.load_table("t", rows=(ids, ones), state={"ids": ids, "updates": 1, "sum": ones})
        loaded.set()

    was_over, _ = together(interrupt, load_table)
    found = job.lookup("t", ids).sum(), job.optimizer_state().tables["t"]["sum"].sum()
    # One that was over before the kill is undone whole.
    assert found == (ids.size, ids.size) or (was_over and found == (0, 0))


def test_a_checkpoint_is_not_pruned_while_a_table_is_loaded_from_it(stored):
    _, client = stored(2)
    options = {"optimizer": "adagrad", "tables": {"t": {"dim": 4}}, "checkpoints": {"keep": 1}}
    source = client.open_job("source", **options)
    ids = np.arange(400_000)
    source.push(sparse={"t": (ids, np.ones((ids.size, 4)))})
    expected = source.lookup("t", ids)
    checkpoint = client.open_checkpoint("source", source.checkpoint())
    job = client.open_job("j", **options)

    def prune():
        source.load_table("t", rows=([], np.empty((0, 4))), state={})
        return source.checkpoint()

    def prune_during_the_load():
        eventually(lambda: client.describe_job("j").tables["t"].rows > 0)
        source.push(sparse={"t": ([0], np.ones((1, 4)))})
        source.checkpoint()

    together(prune_during_the_load, lambda: job.load_table("t", rows=checkpoint, state=checkpoint))
    np.testing.assert_array_equal(job.lookup("t", ids), expected)
    eventually(lambda: prune() and len(client.list_checkpoints("source")) == 1)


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


def test_rows_that_find_no_room_leave_the_trained_ones_as_they_were():
    with paramd.LocalCluster(flags=["--memory-limit", "64MiB"]) as cluster:
        tables = {"t": {"dim": 1000}}
        job = paramd.connect(cluster.address).open_job("j", optimizer="adagrad", tables=tables)
        ids, ones = np.arange(9000), np.ones((9000, 1000), np.float32)
        job.push(sparse={"t": (ids[:10], ones[:10])})
        expected = job.lookup("t", ids[:10])
        with pytest.raises(paramd.ResourceExhaustedError):
            job.load_table("t", rows=(ids + 10, ones))
        np.testing.assert_array_equal(job.lookup("t", ids[:10]), expected)


def test_a_load_that_moves_the_step_drops_the_bookmarks(stored):
    cluster, client = stored(1)
    job = client.open_job("j", **LOADING_JOB, rank=0)
    job.push({"w": np.ones(4)}, bookmark=b"one")
    for step, bookmark in [(1, b"one"), (0, None)]:
        job.load_optimizer_state(OptimizerState(step))
        job = client.open_job("j", rank=0)
        assert job.bookmark == bookmark
    cluster.kill()
    cluster.restart()
    assert client.open_job("j", rank=0).bookmark is None
