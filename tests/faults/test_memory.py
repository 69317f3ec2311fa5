"""Many workers, stalled clients and large tensors against the memory limit."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.common import eventually, memory_used, together
from support.stock_client import StockWorker

import paramd

SGD = {"type": "sgd", "lr": 1}


def peak_resident_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.measures_memory
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("mode", ["async", {"type": "sync", "workers": 64}], ids=["async", "sync"])
def test_64_workers_all_finish_under_a_small_limit(mode, shards, soak, monkeypatch):
    monkeypatch.delenv("PARAMD_CHECK_LOCK_ORDER")  # It is slow with so many threads.
    limit, steps = 256 * 2**20, 20 if soak else 2
    # All of their pushes at once would take twice the limit.
    ones = {"w": np.ones(shards * 2**21, np.float32)}
    with paramd.LocalCluster(shards, flags=[f"--memory-limit={limit}"]) as cluster:

        def work():
            job = paramd.connect(cluster.address).open_job(
                "j", optimizer=SGD, dense=ones, mode=mode
            )
            out = job.pull()
            for _ in range(steps):
                assert job.push_pull(ones, out=out).applied

        together(*[work] * 64)
        final = paramd.connect(cluster.address).open_job("j", role="observer").pull()["w"]
        assert (final == 1 - steps * (64 if mode == "async" else 1)).all()
        peaks = [peak_resident_bytes(pid) for pid in cluster.pids]
        print(f"resident at most {max(peaks) / 2**20:.0f} MiB")
        assert max(peaks) < limit


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sync_step_needs_no_more_than_the_job_set_aside(deterministic):
    ones = {"w": np.ones(2**20, np.float32)}
    mode = {"type": "sync", "workers": 6, "deterministic": deterministic}
    limit = 2 * (1 + (6 if deterministic else 2)) + 1
    with paramd.LocalCluster(2, flags=[f"--memory-limit={limit}MiB"]) as cluster:
        client = paramd.connect(cluster.address)
        recipe = {"optimizer": SGD, "dense": ones, "tables": {"t": {"dim": 1000}}, "mode": mode}
        jobs = [client.open_job("j", **recipe) for _ in range(6)]

        # Rows take all that is left, and cannot take what the step needs.
        def fill():
            for first in range(0, 10**6, 50):
                jobs[0].assign_rows("t", range(first, first + 50), np.ones((50, 1000)))

        with pytest.raises(paramd.ResourceExhaustedError, match=r"adding \d+ rows"):
            fill()
        together(*(partial(lambda job: [job.push(ones) for _ in range(5)], job) for job in jobs))
        assert (jobs[0].pull()["w"] == -4).all()


def test_a_stalled_writer_gives_way_to_those_who_wait_for_its_memory():
    ones = {"w": np.ones(2**20, np.float32)}
    with paramd.LocalCluster(flags=["--memory-limit=10MiB"]) as cluster:
        client = paramd.connect(cluster.address)
        job = client.open_job("j", optimizer=SGD, dense=ones)
        used = memory_used(client)
        [stalled] = StockWorker(cluster.address, "j").begin("w")
        eventually(lambda: memory_used(client) > used)
        assert not job.push_pull(ones).weights["w"].any()
        stalled.cancel()


def test_a_writer_that_never_commits_gives_way_too(soak):
    if not soak:
        pytest.skip("it waits for 15 s")
    ones = {"w": np.ones(2**21, np.float32)}
    with paramd.LocalCluster(2, flags=["--memory-limit=10MiB"]) as cluster:
        job = paramd.connect(cluster.address).open_job("j", optimizer=SGD, dense=ones)
        stalled = StockWorker(cluster.address, "j")
        streams = stalled.begin("w")
        stalled.stage(streams, "w", ones["w"])
        assert not job.push_pull(ones).weights["w"].any()
        for stream in streams:
            stream.cancel()


def test_an_open_step_holds_little_more_than_its_sum(clients):
    """Each push shares most of its rows and tensors with the others, and has a few of its own."""
    client, pushes = clients[1], 16
    dense = {"shared": np.zeros(10**5)} | {f"own{i}": np.zeros(3) for i in range(pushes)}
    recipe = {"dense": dense, "tables": {"t": {"dim": 64, "init": "zeros"}}}
    job = client.open_job("j", optimizer=SGD, mode={"accumulate": pushes}, **recipe)
    used = []
    for i in range(pushes):
        ids = [*range(2000), -1 - i, -1 - i // 2]
        own = {"shared": np.ones(10**5), f"own{i}": np.full(3, i)}
        job.push(own, {"t": (ids, np.ones((len(ids), 64)))})
        used.append(memory_used(client))
    assert used[-2] < 1.1 * used[0]
    assert [job.pull()[f"own{i}"][2] for i in range(pushes)] == [-i for i in range(pushes)]
    assert job.lookup("t", [0, -1, -8, -9, -16])[:, -1].tolist() == [-16, -3, -3, -1, -1]


def test_a_stalled_reader_holds_up_no_step(clients):
    ones = {"w": np.ones(2**23, np.float32)}
    job = clients[1].open_job("j", optimizer=SGD, dense=ones)
    reading = StockWorker(clients[1].address, "j").stubs[0].PullStream(job="j")
    next(reading)
    assert [job.push(ones).step for _ in range(3)] == [1, 2, 3]
    reading.cancel()


def test_a_large_tensor_is_pushed_pulled_saved_and_restored(stored, tmp_path, soak):
    size = 625_000_000 if soak else 5_000_000
    values = np.resize(np.arange(1, 1000, dtype=np.float32), size)
    cluster, client = stored(1, timeout=300)
    job = client.open_job("j", optimizer={"type": "sgd", "lr": 0.25}, dense={"w": values})
    out = {"w": np.empty_like(values)}
    job.push_pull({"w": values}, out=out)
    values *= 0.75
    assert np.array_equal(out["w"], values)
    cluster.close()

    cluster, client = stored(2, timeout=300)
    out["w"].fill(0)
    assert np.array_equal(client.open_job("j").pull(out=out)["w"], values)
    client.delete_job("j")
