"""A push that reads rows too, and large transfers, on each path."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import (
    PATHS,
    SPANNING,
    assert_same_bits,
    eventually,
    memory_used,
    normal,
    together,
)
from support.proxy import Proxy

import paramd

SGD = {"type": "sgd", "lr": 1}
ZEROS = {"dim": 2, "init": "zeros"}


@pytest.fixture(params=PATHS)
def connected(request, client):
    return paramd.connect(client.address, **PATHS[request.param])


def train(client, name, step, **options):
    """Steps of many chunks, with repeated ids, new ids, and rows as wide as a chunk."""
    rng = np.random.default_rng(0)
    dims = {"narrow": 3, "usual": 64, "wide": 2**18}
    counts = {"narrow": 90_000, "usual": 13_000, "wide": 3}
    weights = {"w": normal(rng, 7 * SPANNING), "b": normal(rng, 5)}
    tables = {table: {"dim": dim} for table, dim in dims.items()}
    job = client.open_job(name, optimizer="adam", dense=weights, tables=tables, seed=1, **options)
    ids = {table: rng.integers(0, count, count) for table, count in counts.items()}
    for _ in range(2):
        sparse = {table: (ids[table], normal(rng, counts[table], dims[table])) for table in dims}
        ids = {table: rng.integers(0, count, count) for table, count in counts.items()}
        dense = {tensor: normal(rng, values.size) for tensor, values in weights.items()}
        rows = step(job, dense, sparse, ids, weights)
    return weights | rows


def apart(job, dense, sparse, ids, out):
    job.push(dense, sparse)
    job.pull(out=out)
    return job.lookup(ids)


def in_one_call(job, dense, sparse, ids, out):
    return job.push_lookup(dense, sparse, lookup=ids, out=out)[1]


@pytest.mark.parametrize("wire", ["float32", "bfloat16"])
def test_every_path_and_shard_count_gives_the_same_bits(clients, stored, wire):
    options = {"push_dtype": wire, "pull_dtype": wire}
    plain = paramd.connect(clients[1].address, direct=False)
    expected = train(plain, "expected", apart, **options)
    for address in (clients[1].address, clients[3].address, stored(2)[0].address):
        for path, arguments in PATHS.items():
            found = train(paramd.connect(address, **arguments), path, in_one_call, **options)
            for name, values in expected.items():
                assert_same_bits(found[name], values)


def test_the_rows_are_those_after_the_push(connected):
    job = connected.open_job("j", optimizer=SGD, tables={"t": ZEROS, "u": ZEROS})
    given = np.full((3, 2), 9, np.float32)
    result, rows = job.push_lookup(
        sparse={"t": ([1, 2, 1], np.ones((3, 2)))},
        lookup={"t": [[2, 1], [7, 1]], "u": [1, 2, 3]},
        rows_out={"u": given},
    )
    assert (result.step, result.weights) == (1, {})
    assert rows["t"][..., 0].tolist() == [[-1, -2], [0, -2]]
    assert rows["u"] is given
    assert not given.any()
    assert job.push_lookup(lookup={"t": []})[1]["t"].shape == (0, 2)
    assert job.describe().tables["t"].rows == 2


def test_sync_ranks_read_the_whole_step_from_shards_that_they_did_not_push_to(connected):
    mode = {"type": "sync", "workers": 2}
    a, b = (connected.open_job("j", optimizer=SGD, tables={"t": ZEROS}, mode=mode) for _ in "ab")
    ids = np.arange(20)
    for step in (1, 2):
        (_, rows), _ = together(
            lambda: a.push_lookup(sparse={"t": ([0], [[0, 0]])}, lookup={"t": ids}),
            lambda: b.push(sparse={"t": (ids, np.full((20, 2), 2))}),
        )
        assert (rows["t"] == -step).all()


def test_it_counts_as_a_read_of_the_rows(client):
    mode = {"type": "async", "max_staleness": 0}
    job = client.open_job("j", optimizer=SGD, tables={"t": ZEROS}, mode=mode)
    push = {"t": ([1], [[1, 1]])}
    assert [job.push_lookup(sparse=push, lookup={"t": [1]})[0].late for _ in "abc"] == [False] * 3
    assert not job.push(sparse=push).late
    result, rows = job.push_lookup(sparse=push, lookup={"t": [1]})
    assert (result.late, rows["t"].tolist()) == (True, [[-4, -4]])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lookup": {"absent": [1]}}, "absent"),
        ({"lookup": {"t": [10]}}, "id 10"),
        ({"lookup": {"t": [0.5]}}, "must be integers"),
        ({"lookup": [1]}, "must be a dict"),
        ({"lookup": {"t": [1]}, "average": True}, "average"),
        ({"lookup": {"t": [1]}, "rows_out": {"u": np.zeros(2, "f")}}, "does not name"),
        ({"lookup": {"t": [1]}, "rows_out": {"t": np.zeros((1, 2))}}, "float32"),
        ({"lookup": {"t": [1]}, "rows_out": {"t": np.zeros((2, 2), "f")}}, "shape"),
    ],
)
def test_a_lookup_that_is_refused_takes_its_push_with_it(client, arguments, cause):
    job = client.open_job("j", optimizer=SGD, tables={"t": ZEROS | {"rows": 10}})
    with pytest.raises(paramd.Error, match=cause):
        job.push_lookup(sparse={"t": (range(10), np.ones((10, 2)))}, **arguments)
    assert job.step == 0
    assert not job.lookup("t", range(10)).any()


def test_a_lookup_may_have_more_ids_than_a_request_holds(clients):
    ids = np.arange(2_500_000) % 1000
    for path, arguments in PATHS.items():
        client = paramd.connect(clients[1].address, **arguments)
        job = client.open_job(path, optimizer=SGD, tables={"t": {"dim": 1, "init": "zeros"}})
        push = {"t": (range(1000), -np.arange(1000)[:, None])}
        assert (job.push_lookup(sparse=push, lookup={"t": ids})[1]["t"][:, 0] == ids).all()
        assert (job.lookup("t", ids)[:, 0] == ids).all()


def test_a_large_push_that_is_refused_leaves_the_connection_fit_for_use(connected):
    size = 30 * SPANNING
    job = connected.open_job("j", optimizer=SGD, dense={"w": np.zeros(size)})
    used = memory_used(connected)
    # No two chunks are alike, so one that took another's place would show.
    values = np.arange(size, dtype=np.float32) % 1021
    for step, place in enumerate([0, 2**18, size // 2, size - 1] * 3, 1):
        gradient = values.copy()
        gradient[place] = np.nan
        with pytest.raises(paramd.InvalidArgumentError, match=f"at element {place} is"):
            job.push({"w": gradient})
        assert (job.push_pull({"w": values}).weights["w"] == -step * values).all()
    assert memory_used(connected) == used


def test_readers_see_their_own_steps_while_records_are_held_back(clients):
    """Many pushes to one shard each, so that the others hear of them late unless they ask."""
    clients[3].open_job("j", optimizer=SGD, tables={"t": ZEROS | {"max_idle_steps": 10**6}})

    def work(row):
        job = paramd.connect(clients[3].address).open_job("j")
        for count in range(1, 301):
            job.push(sparse={"t": ([row], [[-1, -1]])})
            if count % 50 == 0:
                assert job.lookup("t", range(8))[row, 0] == count

    together(*(lambda row=row: work(row) for row in range(8)))
    assert (clients[3].open_job("j").lookup("t", range(8)) == 300).all()


@contextlib.contextmanager
def from_afar(cluster, **options):
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(one, delay=0.002)) for one in cluster.addresses]
        yield proxies, paramd.connect([proxy.address for proxy in proxies], **options)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_push_of_any_size_needs_no_answer_before_it_is_applied(clusters, clients, shards):
    """So on a direct connection it takes one round trip."""
    ones = {"w": np.ones(5 * SPANNING, np.float32)}
    near = clients[shards].open_job("j", optimizer=SGD, dense=ones, tables={"t": ZEROS})
    with from_afar(clusters[shards], direct=True) as (proxies, client):
        job = client.open_job("j")
        for _ in range(2):
            job.push(ones)
        for proxy in proxies:
            proxy.swallow_replies = True

        def cut_once_applied():
            near.wait_for_step(3, timeout=20)
            for proxy in proxies:
                proxy.cut()

        push = {"sparse": {"t": (range(9), np.ones((9, 2)))}, "lookup": {"t": range(9)}}
        (result, rows), _ = together(lambda: job.push_lookup(ones, **push), cut_once_applied)
    assert (result.step, result.repeated) == (3, True)
    assert (rows["t"] == -1).all()
    assert (near.pull()["w"] == -2).all()


def test_from_afar_a_part_that_is_refused_undoes_the_others(clusters, clients):
    near = clients[3].open_job("j", optimizer=SGD, dense={"w": np.zeros(SPANNING)})
    with from_afar(clusters[3]) as (_, client):
        job = client.open_job("j")
        for step, place in enumerate([0, 0, 2**16, 2**17], 1):
            gradient = np.ones(SPANNING, np.float32)
            assert job.push({"w": gradient}).step == step
            gradient[place] = np.inf
            with pytest.raises(paramd.InvalidArgumentError, match=f"at element {place} is"):
                job.push({"w": gradient})
            assert job.resolve() is None
    assert (near.pull()["w"] == -4).all()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_retry_sends_the_gradient_though_weights_have_come_into_its_array(disk, stored, shards):
    cluster, client = stored(shards)
    job = client.open_job("j", optimizer=SGD, dense={"w": np.full(SPANNING, 10)})
    job.push({"w": np.zeros(SPANNING)})
    shared = np.ones(SPANNING, np.float32)

    with ThreadPoolExecutor() as pool:
        with disk.held(".log"):
            pushing = pool.submit(job.push_pull, {"w": shared}, out={"w": shared})
            eventually(lambda: (shared == 9).any())
            cluster.kill()
        cluster.restart()
        result = pushing.result()
    assert (result.step, result.repeated) == (2, False)
    assert (shared == 9).all()
