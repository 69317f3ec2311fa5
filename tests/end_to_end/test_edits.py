"""How the edits and loads of several workers combine."""

import itertools
import multiprocessing
import os
import time

import numpy as np
import pytest
from support.common import SPANNING, assert_same_bits, normal, together
from support.states import assert_same_saved, load, save

import paramd
from paramd import OptimizerState

SGD = {"type": "sgd", "lr": 1, "momentum": 0}
ONE = np.ones(1, np.float32)


def workers(client, count=2, **options):
    """A push of `ONE` for `w` or for row 1 lowers it by one."""
    options = {"optimizer": SGD, "dense": {"w": [0]}, "lease": 0.5, **options}
    options["tables"] = {"t": {"dim": 1, "init": "zeros"}}
    return [client.open_job("j", rank=rank, **options) for rank in range(count)]


def sync(count=2):
    return {"type": "sync", "workers": count}


def w(job):
    return job.pull()["w"].item()


def set_w(job, before, after, **options):
    return job.edit({"w": ([before], [after])}, **options)


def rows(job, ids=(1, 2)):
    return job.lookup("t", ids).ravel().tolist()


def test_a_lone_worker_gets_its_exact_bits(client):
    rng = np.random.default_rng(0)
    options = {"dense": {"w": normal(rng, SPANNING)}, "pull_dtype": "bfloat16"}
    for _ in range(2):
        (job,) = workers(client, 1, **options)
        observer = client.open_job("j", role="observer")
        for _ in range(2):
            before, row = job.pull()["w"], job.lookup("t", [5])
            job.push({"w": normal(rng, SPANNING)})
            after, new_row = normal(rng, SPANNING) * 1e-4, normal(rng, 1, 1)
            assert job.edit({"w": (before, after)}, {"t": ([5], row, new_row)})
            assert_same_bits(observer.pull()["w"], after)
            assert_same_bits(observer.lookup("t", [5]), new_row)
        job.close()


def test_an_edit_erases_no_update_of_another_worker(client):
    first, second = workers(client, dense={"w": np.full(SPANNING, 1e8), "v": [1.0]})
    gradient = np.zeros(SPANNING)
    gradient[-1] = 64
    for _ in range(2):
        first.assign({"w": np.full(SPANNING, 1e8), "v": [1]}, {"t": ([1, 2], [[0], [0]])})
        read = first.pull()
        assert rows(first) == [0, 0]
        second.push({"w": gradient, "v": ONE}, {"t": ([1], [ONE])})
        edited = {"w": (read["w"], np.full(SPANNING, 0.1)), "v": ([1], [11])}
        assert not first.edit(edited, {"t": ([1, 2, 2], [[0]] * 3, [[10], [7], [20]])})
        now = second.pull()
        assert np.all(now["w"][:-1] == np.float32(0.1))
        assert (now["w"][-1], now["v"].item(), rows(second)) == (-64, 10, [9, 20])


def test_an_edit_builds_on_the_read_of_its_own_tensors_and_rows(client):
    first, second = workers(client, dense={"w": [0], "v": [0]})
    assert (w(first), rows(first, [1])) == (0, [0])
    second.push({"w": ONE}, {"t": ([1], [ONE])})
    first.pull(["v"])
    rows(first, [2])
    assert not set_w(first, 0, 100)
    assert not first.edit(sparse={"t": ([1], [[0]], [[100]])})
    assert (w(first), rows(first, [1])) == (99, [99])

    second.push({"w": ONE})
    assert w(first) == 98
    assert not set_w(first, 99, 199, base_step=1)
    newcomer = client.open_job("j")
    assert not set_w(newcomer, 99, 109, base_step=1)
    assert w(first) == 208


@pytest.mark.parametrize("options", [{}, {"base_step": 1}], ids=str)
@pytest.mark.parametrize("loader", [0, 1])
def test_an_edit_after_a_rollback_erases_no_update(clients, loader, options):
    jobs = workers(clients[3])
    jobs[0].push({"w": 0 * ONE})
    assert w(jobs[0]) == 0
    jobs[1].push({"w": ONE})
    jobs[loader].load_optimizer_state(OptimizerState(0))
    assert jobs[0].push({"w": 0 * ONE}).step == 1
    assert not set_w(jobs[0], 0, 100, **options)
    assert w(jobs[0]) == 99


@pytest.mark.parametrize("base_step", [None, 2, 1], ids=["default", "read", "loaded"])
def test_a_lone_workers_edit_is_exact_after_its_load(clients, base_step):
    with workers(clients[3], 1)[0] as earlier_launch:
        for _ in range(2):
            earlier_launch.push({"w": ONE / 3})
    (job,) = workers(clients[3], 1, pull_dtype="bfloat16")
    before = w(job)
    job.load_optimizer_state(OptimizerState(1))
    assert set_w(job, before, 2**-20, base_step=base_step)
    assert w(job) == 2**-20


def test_a_stale_edit_that_is_refused_changes_nothing(client):
    first, second = workers(client, buffers={"n": np.int64(1)})
    second.push({"w": ONE})
    with pytest.raises(paramd.InvalidArgumentError, match="old or new value of tensor 'w'"):
        first.edit({"w": ([np.nan], [1]), "n": (1, 7)})
    assert (w(first), first.pull()["n"]) == (-1, 1)


def test_the_same_edit_counts_once(client):
    first, second = workers(client, buffers={"n": np.int64(0)})
    for job in (first, second):
        job.push_pull({"w": 0 * ONE}, out={})
    edit = {"w": ([w(first)], [5]), "n": (np.int64(0), np.int64(2**40 + 1))}
    assert w(second) == 0
    first.edit(edit, {"t": ([1], [[0]], [[3]])})
    first.push({"w": ONE})
    second.edit(edit, {"t": ([1], [[0]], [[3]])})
    assert (w(second), second.pull()["n"], rows(second)) == (4, 2**40 + 1, [3, 0])
    # It has seen the other's edit by now, so this one is its own.
    second.edit(edit | {"w": ([4], [5])})
    assert w(first) == 5


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)], ids=str)
def test_the_same_edit_is_exact_if_one_of_its_makers_has_read_every_update(client, order):
    jobs = workers(client, 3)
    read = [job.push_pull({"w": ONE}).weights["w"].item() for job in jobs]
    for rank in order:
        set_w(jobs[rank], read[rank], 5)
    assert w(jobs[0]) == 5


def test_a_worker_that_starts_late_does_not_undo_the_others_work(client):
    (first,) = workers(client, 1)
    saved = (
        {"w": 100 * ONE},
        {"t": (([1], [[100]]), "zeros")},
        OptimizerState(50, tensors={"w": {}}, tables={"t": {}}),
    )
    load(first, saved)
    first.push({"w": ONE}, {"t": ([1], [ONE])})
    set_w(first, w(first), 90)
    expected = save(first)
    late = client.open_job("j")
    load(late, saved)
    assert_same_saved(save(late), expected)

    # Once they have gone, it is a new launch that goes back.
    first.close()
    late.close()
    (again,) = workers(client, 1)
    load(again, saved)
    assert (again.step, w(again), rows(again)) == (50, 100, [100, 0])


@pytest.mark.parametrize("mode", [sync(1) | {"max_workers": 2}, None], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("early", "late"), [([5, 5], [5, 5]), ([5, 6, 5], [5, 6, 5]), ([5], [5, 5])], ids=str
)
def test_a_late_worker_may_repeat_its_loads(clients, mode, early, late):
    def start(job, values):
        applied = []
        for value in values:
            applied.append(set_w(job, w(job), value))
            applied.append(job.load_optimizer_state(OptimizerState(value, tensors={"w": {}})))
            applied.append(job.load_table("t", rows=([1], [[value]])))
        return applied

    (first,) = workers(clients[1], 1, mode=mode)
    assert all(start(first, early))
    first.push({"w": ONE}, {"t": ([1], [ONE])})
    assert not any(start(clients[1].open_job("j", rank=1), late))
    assert (first.step, w(first), rows(first)) == (6, 4, [4, 0])


def load_train_and_die(address):
    job = paramd.connect(address).open_job("j", lease=1)
    job.load_optimizer_state(OptimizerState(50))
    job.push({"w": ONE})
    os._exit(0)


def test_the_load_of_a_worker_that_was_killed_does_not_count_for_its_successor(clusters, clients):
    workers(clients[1], 1)[0].close()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=load_train_and_die, args=(clusters[1].address,))
    process.start()
    process.join()
    job = clients[1].open_job("j")
    assert job.step == 51
    job.load_optimizer_state(OptimizerState(50))
    assert job.step == 50


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_lowest_rank_wins(clients, order):
    jobs = workers(clients[3], 3, mode=sync(3), optimizer=SGD | {"momentum": 0.5})
    for first_step in (10, 20):
        read = [w(job) for job in jobs]
        for rank in order:
            value = first_step + rank
            state = {"w": {"updates": 1, "momentum_buffer": [2 * value]}}
            jobs[rank].load_optimizer_state(OptimizerState(value, tensors=state))
            set_w(jobs[rank], read[rank], 100 + value)
            jobs[rank].load_table("t", rows=([rank], [[value]]))
        results = together(*[lambda job=job: job.push({"w": 0 * ONE}) for job in jobs])
        assert [(result.step, result.late) for result in results] == [(first_step + 1, False)] * 3
        assert (w(jobs[2]), rows(jobs[2], [0, 1, 2])) == (100, [first_step, 0, 0])


def test_an_outranked_load_returns_when_the_winners_is_complete(clients):
    winner, loser = workers(clients[1], mode=sync())
    ids = np.arange(600_000)

    def load_meanwhile():
        while not any(rows(loser, [0])):
            time.sleep(0.001)
        assert not loser.load_table("t", rows=([0], [[2]]))
        assert rows(loser, ids[[0, -1]]) == [1, 1]

    together(lambda: winner.load_table("t", rows=(ids, np.ones((ids.size, 1)))), load_meanwhile)


def test_a_rank_reads_its_second_load_before_the_lowest_has_made_it(client):
    jobs = workers(client, mode=sync())
    for rank, value in [(0, 1), (1, 1), (1, 2), (0, 2)]:
        jobs[rank].load_table("t", rows=([1], [[value]]))
        assert rows(jobs[rank]) == [value, 0]


def test_ranks_that_await_their_peers_do_not_read_each_others_edits(client):
    jobs = workers(client, 3, mode=sync(3))
    jobs[0].assign_rows("t", [1], [[16]])

    def halve_and_push(job):
        for _ in range(2):
            time.sleep(0.05 * job.rank)
            # The last rank edits nothing, and its push stands in for the call.
            if job.rank < 2:
                before = job.lookup("t", [1])
                job.await_peers()
                job.edit(sparse={"t": ([1], before, before / 2)})
            job.push({"w": ONE})

    together(*[lambda job=job: halve_and_push(job) for job in jobs])
    assert rows(jobs[0]) == [4, 0]


def test_a_wait_for_peers_is_bounded(clients):
    first, second = workers(clients[1], mode=sync(), step_timeout=0.2)
    with pytest.raises(paramd.DeadlineExceededError, match="rank 1 to reach step 0"):
        first.await_peers()
    second.close()
    first.await_peers()


def test_ranks_load_a_table_while_others_read_it(client):
    jobs = workers(client, 3, mode=sync(3))
    ids = np.arange(400_000)
    jobs[0].assign_rows("t", -ids[:1000] - 1, np.ones((1000, 1)))

    def load_and_read(job):
        job.load_table("t", rows=(ids, ids[:, None]))
        return job.lookup("t", np.arange(-1000, ids.size, 7)).ravel()

    for found in together(*[lambda job=job: load_and_read(job) for job in jobs]):
        np.testing.assert_array_equal(found, np.arange(-1000, ids.size, 7).clip(0))


@pytest.mark.parametrize("step", [1, 50])
@pytest.mark.parametrize("loaders", [[0], [1, 0]], ids=["one-loads", "both-load"])
def test_a_load_makes_no_push_late_and_drops_none(client, caplog, step, loaders):
    jobs = workers(client, mode=sync() | {"accumulate": 2}, pull_dtype="bfloat16")

    def push_all(*counts):
        def run(job, count):
            return [job.push({"w": ONE}) for _ in range(count)][-1]

        return together(*[lambda j=j, n=n: run(j, n) for j, n in zip(jobs, counts, strict=True)])

    push_all(6, 6)
    assert w(jobs[0]) == -6
    if 1 in loaders:
        jobs[1].load_optimizer_state(OptimizerState(step))
    jobs[1].push({"w": ONE})
    with pytest.raises(paramd.FailedPreconditionError, match="rank 1 has accumulated pushes"):
        jobs[1].load_optimizer_state(OptimizerState(7))
    jobs[0].load_optimizer_state(OptimizerState(step))
    assert set_w(jobs[0], -6, 0)
    assert [result.step for result in push_all(2, 1)] == [step + 1] * 2
    assert not any(result.late for result in together(*[job.skip for job in jobs]))
    assert [result.step for result in push_all(1, 1)] == [step + 2] * 2
    assert w(jobs[1]) == -3
    assert "recovered" not in caplog.text


@pytest.mark.parametrize("mode", [sync(1), {"type": "async"}], ids=["sync", "async"])
def test_a_load_of_a_step_drops_the_pushes_being_accumulated(client, mode):
    (job,) = workers(client, 1, mode=mode | {"accumulate": 2})
    job.push({"w": 100 * ONE})
    job.load_optimizer_state(OptimizerState(5))
    assert [job.push({"w": ONE}).step for _ in range(2)] == [5, 6]
    assert w(job) == -2


def test_a_worker_is_told_of_the_pushes_that_anothers_load_drops(client):
    first, second = workers(client, mode={"type": "async", "accumulate": 4})
    for job in (first, second, second):
        job.push({"w": ONE})
    first.load_optimizer_state(OptimizerState(5))
    assert [job.push({"w": ONE}).pushes_lost for job in (first, second, second)] == [0, 2, 0]


def test_staleness_counts_updates_across_a_load(client):
    first, second = workers(client, mode={"type": "async", "max_staleness": 1})
    first.load_optimizer_state(OptimizerState(50))
    assert not second.push({"w": ONE}).late
    second.push_pull({"w": ONE})
    assert first.push({"w": ONE}).late


def test_saving_asks_for_pending_edits_first(stored, tmp_path):
    _, client = stored(1)
    (job,) = workers(client, 1)
    job.before_saving = lambda: set_w(job, w(job), w(job) + 1)
    assert w(client.open_checkpoint("j", job.checkpoint())) == 1
    client.export("j", tmp_path / "out")
    assert w(client.open_job("k", optimizer=SGD, from_weights=tmp_path / "out")) == 2
    job.close()
    client.export("j", tmp_path / "closed")


def test_a_bad_edit_changes_nothing(client):
    (job,) = workers(client, 1)
    for dense, sparse, message in [
        ({"w": [1]}, None, r"must be \(before, after\)"),
        ({"w": ([0, 0], [1])}, None, "'w' has shape"),
        ({"w": ([0], [1])}, {"t": ([1], [[0]], [[np.nan]])}, "table 't' at id 1"),
        ({"w": ([0], [1])}, {"t": ([1], [[0, 0]], [[1]])}, "width 1"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=message):
            job.edit(dense, sparse)
    assert w(job) == 0
