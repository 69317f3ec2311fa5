"""Workers that die, lag, leave and come back."""

import threading
import time
from functools import partial

import numpy as np
import pytest
from support.common import SPANNING, assert_same_bits, eventually, frozen, normal, together
from support.crew import COUNTING, Crew
from support.stock_client import StockWorker

import paramd


def full(value):
    return {"w": np.full(SPANNING, value, np.float32)}


@pytest.fixture
def open_sync(client, new_job):
    def open_all(workers, opened=None, step_timeout=600, **mode):
        mode = {"type": "sync", "workers": workers, **mode}
        first = new_job(dense=full(0), mode=mode, step_timeout=step_timeout)
        others = range((opened or workers) - 1)
        return [first] + [client.open_job(first.name, step_timeout=step_timeout) for _ in others]

    return open_all


def test_a_killed_worker_is_dropped_and_rejoins_in_the_middle_of_warm_up(clients, tmp_path):
    client = clients[3]
    schedule = {"type": "warmup", "warmup_iters": 10**5, "warmup_factor": 0}
    mode = {"type": "sync", "workers": 3}
    client.open_job("j", **COUNTING, schedule=schedule, mode=mode).close()
    observer = client.open_job("j", role="observer")
    with Crew(client.address, tmp_path) as crew:
        for rank in range(3):
            crew.start(rank)
        eventually(lambda: len(crew.acknowledged(2)) > 5)
        crew.kill(2)
        before = len(crew.acknowledged(2))
        observer.wait_for_step(observer.step + 10, timeout=20)
        assert [worker.rank for worker in observer.describe().workers] == [0, 1, None]
        crew.start(2)
        eventually(lambda: len(crew.acknowledged(2)) > before)

    back = crew.acknowledged(2)[before]
    assert back.workers == 3
    assert back.lr == pytest.approx((back.step - 1) / 10**5, rel=1e-12)
    steady = crew.acknowledged(0)
    assert [push.step for push in steady] == list(range(1, len(steady) + 1))
    assert steady[0].workers == 3
    assert steady[back.step - 3].workers == 2


def test_a_worker_that_dies_halfway_through_its_push_leaves_no_trace(clients):
    client = clients[3]
    a = client.open_job("j", **COUNTING, mode={"type": "sync", "workers": 2})
    dying = StockWorker(client.address, "j", lease_seconds=0.5)
    streams = dying.begin("w")
    dying.stage(streams, "w", full(100)["w"])
    for stream in streams:
        stream.cancel()
    result = a.push_pull(full(1))
    assert (result.step, result.workers) == (1, 1)
    assert (result.weights["w"] == -1).all()


def test_a_slow_step_is_not_a_death(clients):
    a = clients[1].open_job("j", **COUNTING, mode={"type": "sync", "workers": 2}, lease=0.5)
    b = clients[1].open_job("j", lease=0.5)
    late = threading.Timer(1.5, lambda: b.push(full(1)))
    late.start()
    assert a.push(full(1)).workers == 2
    late.join()


def test_a_frozen_worker_is_dropped_and_takes_part_again_when_it_thaws(clients, tmp_path):
    clients[3].open_job("j", **COUNTING, mode={"type": "sync", "workers": 2}).close()
    with Crew(clients[3].address, tmp_path, lease=0.5) as crew:
        crew.start(0)
        crew.start(1)
        eventually(lambda: crew.acknowledged(0) and crew.acknowledged(1))
        with frozen(crew.processes[1].pid):
            eventually(lambda: crew.acknowledged(0)[-1].workers == 1)
        eventually(lambda: crew.acknowledged(0)[-1].workers == 2)


def test_a_frozen_shard_0_drops_nobody():
    with paramd.LocalCluster() as cluster:
        client = paramd.connect(cluster.address)
        a = client.open_job("j", **COUNTING, mode={"type": "sync", "workers": 2}, lease=0.5)
        b = client.open_job("j", lease=0.5)

        def freeze_then_push():
            eventually(lambda: b.describe().workers[0].pushes == 1)
            with frozen(cluster.pids[0]):
                time.sleep(1)
            time.sleep(0.3)
            return b.push(full(1))

        results = together(lambda: a.push(full(1)), freeze_then_push)
        assert [(result.step, result.workers) for result in results] == [(1, 2), (1, 2)]


def test_a_worker_that_leaves_stalls_nobody(open_sync):
    a, b = open_sync(2)

    def leave():
        eventually(lambda: b.describe().workers[0].pushes == 1)
        b.close()

    result, _ = together(lambda: a.push_pull(full(2)), leave)
    assert (result.step, result.workers, result.weights["w"][-1]) == (1, 1, -2)
    assert a.push(full(1)).step == 2


def test_no_step_closes_with_fewer_than_min_workers(client, open_sync):
    a, b = open_sync(2, min_workers=2, step_timeout=0.3)
    b.close()
    with pytest.raises(paramd.DeadlineExceededError, match=r"for rank 1 \(no worker\)"):
        a.push(full(1))


def test_the_first_step_waits_for_all_workers_but_not_for_ever(client, open_sync):
    [a] = open_sync(2, opened=1)

    def join_late():
        time.sleep(0.3)
        return client.open_job(a.name).push(full(3))

    assert [result.workers for result in together(lambda: a.push(full(1)), join_late)] == [2, 2]
    [alone] = open_sync(2, opened=1, start_timeout=0.2)
    assert alone.push(full(1)).workers == 1


def test_workers_join_mid_run_up_to_max_workers(client, open_sync):
    [a] = open_sync(1, max_workers=2)
    assert a.push(full(1)).workers == 1
    b = client.open_job(a.name)
    results = together(lambda: a.push_pull(full(1)), lambda: b.push(full(3)))
    assert [(result.step, result.workers) for result in results] == [(2, 2), (2, 2)]
    assert (results[0].weights["w"] == -3).all()
    with pytest.raises(paramd.FailedPreconditionError, match="all 2 seats"):
        client.open_job(a.name)


@pytest.mark.parametrize("rule", [{"quorum": 2}, {"round_timeout": 0.3, "min_workers": 2}], ids=str)
def test_a_step_closes_without_a_slow_worker_who_is_told_and_gets_fresh_weights(open_sync, rule):
    a, b, slow = open_sync(3, **rule)
    results = together(lambda: a.push(full(1)), lambda: b.push(full(3)))
    assert [(result.step, result.workers) for result in results] == [(1, 2), (1, 2)]
    late = slow.push_pull(full(100))
    assert (late.late, late.applied, late.step) == (True, False, 1)
    assert (late.weights["w"] == -2).all()
    together(lambda: a.push(full(1)), lambda: slow.push(full(1)))
    assert (a.pull()["w"] == -3).all()


def test_a_rank_that_is_cut_off_while_accumulating_counts_for_its_share(open_sync):
    a, b = open_sync(2, accumulate=2, quorum=1)
    b.push(full(1))
    a.push(full(1))
    assert (a.push_pull(full(1)).weights["w"] == -2).all()


def test_deterministic_sums_do_not_depend_on_the_order_of_arrival(client):
    rng = np.random.default_rng(1)
    pushes = [
        ({"w": normal(rng, SPANNING)}, {"pushes": ([5], normal(rng, 1, 1))}) for _ in range(3)
    ]

    def run(order):
        mode = {"type": "sync", "workers": 3, "deterministic": True}
        name = f"order-{order}"
        jobs = [client.open_job(name, **COUNTING, mode=mode) for _ in range(3)]

        def push(place):
            eventually(lambda: sum(one.pushes for one in jobs[0].describe().workers) == place)
            jobs[order[place]].push(*pushes[order[place]])

        together(*(partial(push, place) for place in range(3)))
        return jobs[0].pull()["w"]

    expected = -((pushes[0][0]["w"] + pushes[1][0]["w"] + pushes[2][0]["w"]) * np.float32(1 / 3))
    for order in [(0, 1, 2), (2, 1, 0), (1, 2, 0)]:
        assert_same_bits(run(order), expected)


def test_an_async_push_that_is_too_stale_is_dropped(client, new_job):
    fast = new_job(dense=full(0), mode={"max_staleness": 2})
    slow = client.open_job(fast.name)
    for _ in range(2):
        fast.push_pull(full(1))
    assert slow.push(full(1)).applied
    late = slow.push_pull(full(100))
    assert (late.late, late.applied, late.step, late.weights["w"][0]) == (True, False, 3, -3)
    assert slow.push(full(1)).applied
    assert slow.push(full(1), base_step=0).late


def test_eight_clients_on_the_same_rows_equal_a_serial_replay(clients, soak):
    recipe = {"optimizer": {"type": "adan", "lr": 0.1}, "tables": {"t": {"dim": 7}}}

    def work(seed):
        rng = np.random.default_rng(seed)
        job = paramd.connect(clients[3].address).open_job("shared", **recipe)
        pushes = [
            (rng.integers(12, size=9), normal(rng, 9, 7)) for _ in range(1000 if soak else 30)
        ]
        return [(job.push(sparse={"t": push}).step, push) for push in pushes]

    by_step = dict(
        entry for own in together(*(partial(work, i) for i in range(8))) for entry in own
    )
    serial = clients[1].open_job("serial", **recipe)
    for step in range(1, len(by_step) + 1):
        serial.push(sparse={"t": by_step[step]})
    assert len(by_step) == 8 * (1000 if soak else 30)
    shared = clients[3].open_job("shared")
    assert_same_bits(shared.lookup("t", range(12)), serial.lookup("t", range(12)))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"mode": {"type": "sync", "workers": 2, "min_workers": 3}}, r"'min_workers' .* \[1, 2\]"),
        ({"mode": {"type": "sync", "workers": 2, "max_workers": 1}}, r"'max_workers' .* \[2, "),
        ({"mode": {"type": "sync", "workers": 2, "quorum": 3}}, r"'quorum' .* \[1, 2\]"),
        ({"mode": {"type": "sync", "workers": 2, "round_timeout": -1}}, "'round_timeout' must be"),
        ({"mode": {"type": "sync", "workers": 2, "max_staleness": 1}}, "needs the type 'async'"),
        ({"mode": {"quorum": 1}}, "'quorum' needs the type 'sync'"),
        ({"lease": 0.01}, r"a lease must be at least 0\.2"),
        ({"lease": 0}, "the lease must be above 0"),
        ({"durability": "logg"}, "'log'"),
        ({"checkpoints": {"every_step": 1}}, "did you mean 'every_steps'"),
        ({"checkpoints": {"keep": 0}}, "'keep'"),
    ],
)
def test_wrong_settings_are_named(clients, options, complaint):
    with pytest.raises(paramd.InvalidArgumentError, match=complaint):
        clients[1].open_job("j", optimizer="sgd", **options)
    assert clients[1].list_jobs() == []


def test_a_long_wait_at_the_barrier_is_not_cut_off_for_its_pings(clients, soak):
    if not soak:
        pytest.skip("takes a minute")
    a = clients[3].open_job("j", **COUNTING, mode={"type": "sync", "workers": 2})
    b = clients[3].open_job("j")
    threading.Timer(65, lambda: b.push(full(1))).start()
    result = a.push(full(1))
    assert (result.workers, result.repeated) == (2, False)


def test_a_new_worker_goes_on_after_its_predecessors_push_that_is_still_waiting(client, open_sync):
    a, b, c = open_sync(3)

    def replace_b_then_close_the_step():
        eventually(lambda: sum(worker.pushes for worker in c.describe().workers) == 2)
        heir = client.open_job(c.name, rank=1)
        assert c.push(full(1)).workers == 3
        return heir.bookmark

    pushes = [partial(job.push, full(1), bookmark=b"batch 1") for job in (a, b)]
    assert together(replace_b_then_close_the_step, *pushes)[0] == b"batch 1"


def test_a_resized_job_waits_for_its_new_workers_and_drops_what_the_old_ones_began(stored):
    cluster, client = stored()
    ones = np.ones(4, np.float32)
    recipe = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": 0 * ones}}
    old = [
        client.open_job("j", **recipe, mode={"type": "sync", "workers": 2, "accumulate": 2})
        for _ in range(2)
    ]
    old[0].push({"w": 100 * ones})
    spec = StockWorker(cluster.address, "j", role="ROLE_OBSERVER").opened.layout.spec

    def launch(size):
        spec.mode.synchronous.workers = spec.mode.synchronous.max_workers = size
        return [
            StockWorker(cluster.address, "j", spec=spec, rank=rank, resize=True)
            for rank in range(size)
        ]

    for step, size in enumerate([3, 1, 2], start=1):
        workers = launch(size)
        for _ in range(2):
            results = together(*(partial(one.write, "w", ones) for one in workers))
        assert {(result.step, result.workers) for result in results} == {(step, size)}
        with pytest.raises(paramd.Error):
            old[1].push({"w": ones})
        cluster.restart(1)
        observer = client.open_job("j", role="observer")
        assert observer.describe().config["mode"]["workers"] == size
        assert (observer.pull()["w"] == -2 * step).all()
