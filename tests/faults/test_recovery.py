"""Shards that stop or crash, and what comes back."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import SPANNING, eventually, frozen, together
from support.crew import COUNTING, Crew
from support.proxy import Proxy
from support.recipes import assert_same_weights, gradient, rich_job, train, weights, wide_rows_job

import paramd

ONES = {"w": np.ones(SPANNING, np.float32)}
UNLOGGED = COUNTING | {"durability": "checkpoint"}
WHO_DIES = pytest.mark.parametrize("dying", [(0,), (1,), (0, 1)], ids=["0", "1", "both"])


@WHO_DIES
def test_a_worker_carries_on_and_is_told_what_was_lost(stored, dying, caplog):
    cluster, client = stored()
    job = client.open_job("j", **UNLOGGED, rank=0)
    for step in range(1, 11):
        job.push(ONES, bookmark=b"batch %d" % step)
        if step == 6:
            job.checkpoint()
    cluster.restart(*dying)

    result = job.push_pull(ONES)
    assert (result.step, result.steps_lost, result.bookmark) == (7, 4, b"batch 6")
    assert (result.weights["w"] == -7).all()
    assert "undid 4 steps" in caplog.text
    result = job.push(ONES)
    assert (result.step, result.steps_lost, result.bookmark) == (8, 0, None)
    assert client.open_job("j", rank=0).bookmark == b"batch 6"
    assert client.open_job("j", rank=1).bookmark is None


def test_a_loss_is_told_even_after_reads_and_a_second_recovery(stored):
    cluster, client = stored()
    job, other = client.open_job("j", **UNLOGGED), client.open_job("j")
    job.checkpoint()
    for _ in range(3):
        job.push(ONES)
    cluster.restart(1)
    for _ in range(5):
        other.push(ONES)
    other.checkpoint()
    cluster.restart()
    assert job.step == 5
    assert job.push(ONES).steps_lost == 3


def test_accumulated_pushes_that_are_lost_are_told_too(stored):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, mode={"accumulate": 3})
    results = [job.push(ONES) for _ in range(5)]
    cluster.restart(1)
    results += [job.push(ONES) for _ in range(3)]
    assert [result.pushes_lost for result in results] == [0, 0, 0, 0, 0, 2, 0, 0]
    assert (job.step, job.pull()["w"][0]) == (2, -6)


@pytest.mark.parametrize("saved_by", ["log", "checkpoint", "nothing"])
def test_a_push_whose_reply_is_lost_across_a_restart_is_applied_once(stored, saved_by):
    cluster, client = stored(1)
    direct = client.open_job(
        "j", **COUNTING, durability=None if saved_by == "log" else "checkpoint"
    )
    direct.checkpoint()
    with Proxy(cluster.address) as proxy:
        job = paramd.connect(proxy.address).open_job("j")
        proxy.swallow_replies = True

        def crash_once_applied():
            direct.wait_for_step(1)
            if saved_by == "checkpoint":
                direct.checkpoint()
            direct.report_metric(0)  # With a log, this is acknowledged after the push is synced.
            cluster.kill()
            proxy.cut()
            cluster.restart()

        result, _ = together(lambda: job.push(ONES), crash_once_applied)
        assert (result.step, result.steps_lost) == (1, 0)
        assert result.repeated == (saved_by != "nothing")
        assert (job.pull()["w"] == -1).all()


@WHO_DIES
@pytest.mark.parametrize("recipe", [rich_job, wide_rows_job])
def test_the_log_replays_every_kind_of_change(stored, dying, recipe):
    def run(job, crash):
        train(job, range(2))
        job.assign({"scalar": 5}, {"users": ([1, 2], np.ones((2, 5)))})
        crash()
        job.configure(optimizer={"lr": 0.02}, group="default")
        job.push(**gradient(job, 2), loss_scale=8, weight=3)
        job.checkpoint()
        job.extend(dense={"late": [1, 2]}, tables={"more": {"dim": 2}})
        train(job, range(3, 7))
        crash()
        crash()
        assert job.push({"late": [1, 1]}).steps_lost == 0
        return weights(job, averages=recipe is rich_job), job.learning_rates(0, 9).tolist()

    cluster, client = stored()
    expected, rates = run(client.open_job("calm", **recipe()), lambda: None)
    client.delete_job("calm")
    job = client.open_job("j", **recipe())
    actual, actual_rates = run(job, lambda: (cluster.restart(*dying), job.step))
    assert_same_weights(actual, expected)
    assert actual_rates == rates


def test_a_checkpoint_in_the_middle_of_a_step_loses_none_of_its_pushes(stored):
    cluster, client = stored()
    options = {"mode": {"accumulate": 3}, "checkpoints": {"keep": 1}}
    job = client.open_job("j", **COUNTING, **options)
    for value in (1, 2, 4, 8, 16, 32):
        job.push({"w": ONES["w"] * value})
        if value in (8, 16):
            job.checkpoint()
    assert (client.open_checkpoint("j").pull()["w"] == -7).all()
    cluster.restart()
    assert (job.pull()["w"] == -63).all()


def test_a_schedule_only_job_keeps_its_step(stored):
    cluster, client = stored()
    schedule = {"type": "step", "step_size": 10}
    job = client.open_job("j", optimizer={"lr": 1}, schedule=schedule)
    job.advance_to(15)
    watching = job.watch_learning_rate(timeout=30)
    assert next(watching).step == 15
    cluster.restart()
    job.advance_to(16)
    assert next(rates for rates in watching if rates.step == 16).lr == pytest.approx(0.1)


def test_a_change_that_was_undone_can_be_made_again(stored):
    cluster, client = stored()
    job = client.open_job("j", **UNLOGGED)
    job.checkpoint()
    job.extend(dense={"a": [1], "b": [2]})
    cluster.restart(1)
    job.push(ONES)
    assert list(job.pull()) == ["w"]
    job.extend(dense={"b": [3]})
    assert job.pull("b")["b"] == [3]


def test_sync_workers_all_come_back_into_the_same_step(stored):
    cluster, client = stored()
    mode = {"type": "sync", "workers": 2}
    a, b = (client.open_job("j", **COUNTING, mode=mode) for _ in range(2))

    def crash_then_push():
        eventually(lambda: b.describe().workers[0].pushes == 1)
        cluster.restart()
        time.sleep(0.3)
        return b.push(ONES)

    results = together(lambda: a.push(ONES), crash_then_push)
    assert [(result.step, result.workers) for result in results] == [(1, 2), (1, 2)]


def test_a_fenced_worker_stays_fenced_after_a_recovery(stored):
    cluster, client = stored()
    old = client.open_job("j", **COUNTING, rank=0)
    new = client.open_job("j", rank=0)
    cluster.restart()
    new.push(ONES)
    with pytest.raises(paramd.FailedPreconditionError, match="fenced"):
        old.push(ONES)


@pytest.mark.parametrize("stopping", [(0,), (1,), (0, 1, 2)], ids=["0", "1", "all"])
def test_sigterm_under_load_loses_no_step(stored, tmp_path, stopping):
    cluster, client = stored(3)
    job = client.open_job("j", **UNLOGGED)
    with Crew(cluster.address, tmp_path) as crew:
        crew.start(0)
        job.wait_for_step(10)
        for shard in stopping:
            os.kill(cluster.pids[shard], signal.SIGTERM)
        for shard in stopping:
            ended = os.waitid(os.P_PID, cluster.pids[shard], os.WEXITED | os.WNOWAIT)
            assert (ended.si_code, ended.si_status) == (os.CLD_EXITED, 0)
        cluster.restart(*stopping)
        job.wait_for_step(job.step + 10)
    steps = [push.step for push in crew.acknowledged()]
    assert steps == list(range(1, len(steps) + 1))


def test_a_stop_waits_no_longer_than_its_timeout_for_a_frozen_shard(stored, caplog):
    cluster, client = stored(flags=["--stop-timeout=0.5"])
    client.open_job("j", **COUNTING).close()
    with frozen(cluster.pids[1]):
        os.kill(cluster.pids[0], signal.SIGTERM)
        assert os.waitid(os.P_PID, cluster.pids[0], os.WEXITED | os.WNOWAIT).si_status == 1
    eventually(lambda: "stopped without a last checkpoint" in caplog.text)


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
@pytest.mark.parametrize("start", ["values", "no values", "checkpoint"])
def test_a_job_outlives_a_loss_of_power_from_the_moment_that_it_is_open(
    disk, stored, durability, start
):
    cluster, client = stored()
    recipe = {"optimizer": "sgd", "tables": {"t": {"dim": 1, "init": "zeros"}}}
    if start != "no values":
        recipe |= {"dense": ONES, "rows": {"t": ([1, 2], [[3], [4]])}}
    if start == "checkpoint":
        recipe = {"from_checkpoint": client.open_job("source", **recipe).checkpoint()}
    job = client.open_job("j", **recipe, durability=durability)
    cluster.kill()
    disk.lose_power(random.Random(0))
    cluster.restart()
    expected = [0, 0] if start == "no values" else [3, 4]
    assert job.lookup("t", [1, 2])[:, 0].tolist() == expected
    assert all((values == 1).all() for values in job.pull().values())
    assert job.push(sparse={"t": ([1], [[1]])}).step == 1


def test_a_rollback_that_is_killed_before_its_own_checkpoint_is_recovered(disk, stored):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING)
    job.push(ONES)
    first = job.checkpoint()
    job.push(ONES)
    job.checkpoint()
    with ThreadPoolExecutor() as pool:
        with disk.held(".safetensors.tmp"):
            opening = pool.submit(
                client.open_job, "j", from_checkpoint=first, if_exists="replace", run_id="back"
            )
            eventually(lambda: list(disk.path.rglob("*.safetensors.tmp")))
            cluster.kill()
        cluster.restart()
        assert (opening.result().push_pull(ONES).weights["w"] == -2).all()


def test_a_job_that_is_killed_before_its_initial_values_are_saved_leaves_nothing(disk, stored):
    cluster, client = stored()
    with ThreadPoolExecutor() as pool:
        with disk.held(".safetensors.tmp"):
            opening = pool.submit(client.open_job, "j", **UNLOGGED)
            eventually(lambda: list(disk.path.rglob("*.safetensors.tmp")))
            cluster.kill()
        cluster.restart()
        with pytest.raises(paramd.NotFoundError):
            opening.result()
    assert client.open_job("j", **UNLOGGED).created


def test_a_deleted_job_stays_deleted(stored):
    cluster, client = stored()
    client.open_job("j", **COUNTING).checkpoint("kept")
    client.delete_job("j")
    cluster.restart()
    assert client.list_jobs() == []


def test_a_log_keeps_its_shard_count_until_a_checkpoint_covers_it(stored):
    cluster, client = stored(2)
    client.open_job("j", **COUNTING).push(ONES)
    cluster.kill()
    cluster, client = stored(3, timeout=1)
    with pytest.raises(paramd.UnavailableError, match="only 2 shards can replay"):
        client.open_job("j")
    cluster.close()

    cluster, client = stored(2)
    client.open_job("j").push(ONES)
    cluster.close()
    cluster, client = stored(3)
    job = client.open_job("j")
    job.push(ONES)
    cluster.restart()
    assert (job.pull()["w"] == -3).all()


def test_too_little_memory_does_not_cost_a_checkpoint(stored):
    cluster, client = stored(1)
    client.open_job("j", **rich_job()).close()
    cluster.close()
    cluster, client = stored(1, timeout=1, flags=["--memory-limit=1MiB"])
    with pytest.raises(paramd.UnavailableError, match=r"cannot be recovered yet: .* of 1\.0 MiB"):
        client.open_job("j")
    cluster.close()
    assert stored(1)[1].open_job("j").step == 0


def test_a_sync_worker_goes_back_to_its_bookmark_and_repeats_the_run_exactly(stored):
    cluster, client = stored()
    job = client.open_job("j", **UNLOGGED, mode={"type": "sync", "workers": 1})
    batch, crashed = 0, False
    while batch < 8:
        batch += 1
        result = job.push({"w": ONES["w"] * 2**batch}, bookmark=bytes([batch]))
        if result.steps_lost:
            assert (result.late, result.steps_lost) == (True, 3)
            batch = result.bookmark[0]
        elif batch == 2:
            job.checkpoint()
        elif batch == 5 and not crashed:
            cluster.restart(1)
            crashed = True
    assert (job.step, job.pull()["w"][0]) == (8, -510)


def test_a_push_from_undone_weights_stores_no_bookmark(stored):
    cluster, client = stored()
    job = client.open_job("j", **UNLOGGED, rank=0)
    job.push(ONES, bookmark=b"1")
    job.checkpoint()
    job.push(ONES, bookmark=b"2")
    cluster.restart()
    assert job.push(ONES, bookmark=b"3").applied
    assert client.open_job("j", rank=0).bookmark == b"1"


@pytest.mark.parametrize("last_call", ["checkpoint", "pull"])
def test_a_script_that_only_saves_or_reads_after_a_loss_is_told(stored, caplog, last_call):
    cluster, client = stored()
    job = client.open_job("j", **UNLOGGED)
    job.checkpoint()
    job.push(ONES)
    cluster.restart()
    getattr(job, last_call)()
    assert "from step 1 back to 0" in caplog.text


def test_a_state_larger_than_a_request_is_recovered(stored):
    cluster, client = stored()
    client.open_job("j", optimizer="sgd", dense={"w": [0]})
    for rank in range(1100):
        with client.open_job("j", rank=rank) as job:
            job.push({"w": [1]}, bookmark=bytes(2**14))
    client.open_job("j").checkpoint()
    cluster.restart()
    assert client.open_job("j", rank=7).bookmark == bytes(2**14)


def test_a_new_worker_is_not_told_of_a_step_that_is_not_in_the_log(disk, stored):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING)
    with ThreadPoolExecutor() as pool:
        with disk.held("shard-1-of-2-"):
            pushing = pool.submit(job.push, ONES)
            job.wait_for_step(1)
            with pytest.raises(paramd.DeadlineExceededError, match=r"shard 1 .* to sync its log"):
                paramd.connect(cluster.address, timeout=1).open_job("j")
            assert not pushing.done()
        assert pushing.result().step == 1
