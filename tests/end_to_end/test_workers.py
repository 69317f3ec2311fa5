"""Several workers: sync steps, accumulation, seats and observers."""

import threading
from functools import partial

import numpy as np
import pytest
from support.common import BLOCK, SPANNING, eventually, memory_used, together

import paramd


def full(value):
    return {"w": np.full(SPANNING, value, np.float32)}


@pytest.fixture
def open_ranks(client, new_job):
    def open_all(workers, accumulate=1, **options):
        mode = {"type": "sync", "workers": workers, "accumulate": accumulate}
        tables = {"t": {"dim": 1, "init": "zeros"}}
        first = new_job(dense=full(0), tables=tables, mode=mode, **options)
        return [first] + [client.open_job(first.name, **options) for _ in range(workers - 1)]

    return open_all


def test_a_sync_step_applies_the_mean_and_all_see_that_step(open_ranks):
    jobs = open_ranks(3)
    assert [job.rank for job in jobs] == [0, 1, 2]

    def work(job):
        for step in range(1, 21):
            result = job.push_pull(full(3 * job.rank), {"t": ([job.rank, 9], [[3], [3]])})
            assert (result.step, result.applied) == (step, True)
            assert (result.weights["w"] == -3 * step).all()

    together(*(partial(work, job) for job in jobs))
    assert jobs[0].lookup("t", [0, 1, 2, 9]).ravel().tolist() == [-20, -20, -20, -60]


def test_weights_give_a_weighted_mean(open_ranks):
    a, b = open_ranks(2)
    together(
        lambda: a.push(full(4), weight=3), lambda: b.push(full(8 * 64), weight=1, loss_scale=64)
    )
    assert (a.pull()["w"] == -5).all()


def test_a_skip_lets_the_step_close_and_is_left_out_of_the_mean(open_ranks):
    a, b = open_ranks(2)
    _, skipped = together(lambda: a.push(full(2)), lambda: b.skip(out=full(7)))
    assert skipped.step == 1
    assert (skipped.weights["w"] == -2).all()
    assert [result.step for result in together(a.skip, b.skip)] == [2, 2]


def test_an_async_skip_does_nothing(new_job):
    result = new_job(dense=full(0)).skip()
    assert (result.step, result.applied) == (0, False)


def test_accumulated_pushes_are_summed_into_one_step(new_job):
    job = new_job(dense=full(0), mode={"accumulate": 3})
    results = [job.push_pull(full(value)) for value in (1, 2, 4)]
    assert [(r.step, r.applied, r.weights["w"][-1]) for r in results] == [
        (0, False, 0),
        (0, False, 0),
        (1, True, -7),
    ]


def test_an_open_step_holds_one_gradient_however_many_have_pushed(client, new_job):
    job = new_job(dense=full(0), mode={"accumulate": 10})
    job.push(full(1))
    used = memory_used(client)
    for _ in range(8):
        job.push(full(1))
    assert memory_used(client) == used


def test_step_timeout_names_the_missing_rank_and_applies_nothing(client, open_ranks):
    a, b = open_ranks(2, step_timeout=0.3)
    with pytest.raises(paramd.DeadlineExceededError, match=r"step 0 .* 300ms .* for rank 1; none"):
        a.push(full(100))
    assert a.resolve() is None
    a, b = (client.open_job(a.name, rank=rank) for rank in (0, 1))
    together(lambda: a.push(full(1)), lambda: b.push(full(3)))
    assert (a.pull()["w"] == -2).all()


def test_waiting_for_ranks_is_not_bound_by_the_call_timeout(client, open_ranks):
    a, b = open_ranks(2)
    hasty = paramd.connect(client.address, timeout=1).open_job(a.name, rank=0)
    late = threading.Timer(1.5, lambda: b.push(full(1)))
    late.start()
    assert hasty.push(full(1)).step == 1
    late.join()


def test_pushes_of_one_step_must_agree_on_their_rate(open_ranks):
    [job] = open_ranks(1, accumulate=2)
    job.push(full(1), lr=0.5)
    with pytest.raises(
        paramd.InvalidArgumentError, match=r"0\.25 .* another in its step brought 0\.5"
    ):
        job.push(full(1), lr=0.25)
    assert job.push_pull(full(1)).weights["w"][0] == -1


def test_a_newer_worker_fences_the_one_in_its_seat(client, open_ranks):
    [old] = open_ranks(1)
    with pytest.raises(paramd.FailedPreconditionError, match=r"seats .* are taken"):
        client.open_job(old.name)
    with pytest.raises(paramd.InvalidArgumentError, match="ranks are 0 to 0, but got 1"):
        client.open_job(old.name, rank=1)
    new = client.open_job(old.name, rank=0)
    with pytest.raises(paramd.FailedPreconditionError, match="fenced"):
        old.push(full(1))
    assert new.push(full(1)).step == 1
    new.close()
    assert client.open_job(old.name).rank == 0


def test_an_observer_reads_and_waits_but_cannot_write(client, open_ranks):
    [worker] = open_ranks(1)
    observer = client.open_job(worker.name, role="observer")
    assert observer.rank is None
    for write in (
        lambda: observer.push(full(1)),
        lambda: observer.assign(full(1)),
        lambda: observer.configure(optimizer={"lr": 2}),
        lambda: observer.extend(dense={"b": [0]}),
    ):
        with pytest.raises(paramd.PermissionDeniedError):
            write()
    with pytest.raises(paramd.DeadlineExceededError, match=r"not reach step 2 .* at step 0"):
        observer.wait_for_step(2, timeout=0.1)

    def evaluate():
        observer.wait_for_step(2)
        return observer.pull()["w"]

    weights, _ = together(evaluate, lambda: [worker.push(full(1)) for _ in range(2)])
    assert (weights == -2).all()


def test_async_pushes_all_count_and_reads_never_show_half_a_block_or_row(client, new_job):
    first = new_job(dense=full(0), tables={"t": {"dim": 999, "init": "zeros"}})
    ids = np.arange(12)

    def work():
        job = client.open_job(first.name)
        steps = []
        for _ in range(25):
            steps.append(job.push(full(1), {"t": (ids, np.ones((12, 999)))}).step)
            blocks = job.pull()["w"][: 3 * BLOCK].reshape(3, BLOCK)
            for read in (blocks, job.lookup("t", ids)):
                assert (read == read[:, :1]).all()
                assert (read <= -steps[-1]).all()
        return steps

    steps = together(*[work] * 4)
    assert sorted(step for own in steps for step in own) == list(range(1, 101))
    assert (first.pull()["w"] == -100).all()
    assert (first.lookup("t", ids) == -100).all()


def test_threads_can_share_a_job(new_job):
    job = new_job(dense=full(0))
    together(*[lambda: [job.push(full(1)) for _ in range(10)]] * 4)
    assert (job.pull()["w"] == -40).all()


def test_deleting_a_job_ends_the_wait_at_its_barrier(client, open_ranks):
    a, _b = open_ranks(2)

    def delete():
        eventually(lambda: a.describe().workers[0].pushes == 1)
        client.delete_job(a.name)

    with pytest.raises(paramd.NotFoundError, match="was deleted"):
        together(lambda: a.push(full(1)), delete)
    eventually(lambda: memory_used(client) == 0)
