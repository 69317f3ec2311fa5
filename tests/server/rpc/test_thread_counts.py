"""A call that waits, and a job that is open, cost the server no thread."""

import os

import numpy as np
import pytest
from support.common import eventually
from support.stock_client import StockWorker, Stub

MANY = 100
# gRPC starts and ends a few threads of its own, for timers and name lookups.
GRPC_SPARES = 8
RECIPE = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": [0.0]}}
ONE = np.ones(1, np.float32)


def thread_count(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


@pytest.fixture(params=[1, 2], ids=["1-shard", "2-shards"])
def started(request, stored):
    """A client, and a check that no shard has gained threads since it served one job."""
    cluster, client = stored(request.param)
    client.open_job("first", **RECIPE, durability="log").push({"w": ONE})
    before = [thread_count(pid) for pid in cluster.pids]

    def check():
        gained = [thread_count(pid) - had for pid, had in zip(cluster.pids, before, strict=True)]
        assert max(gained) <= GRPC_SPARES

    return cluster, client, check


def test_sync_workers_wait_without_threads(started):
    cluster, client, check = started
    last = client.open_job("j", **RECIPE, mode={"type": "sync", "workers": MANY + 1})
    pushes = []
    for _ in range(MANY):
        worker = StockWorker(cluster.address, "j")
        streams = worker.begin("w")
        streams[0].send(commit={"receipts": worker.stage(streams, "w", ONE)})
        streams[0].close()
        assert next(streams[0].call).HasField("waiting")
        pushes.append(streams)
    eventually(lambda: sum(worker.pushes for worker in last.describe().workers) == MANY)
    check()
    assert last.push({"w": ONE}).step == 1
    assert [list(streams[0].call)[-1].result.step for streams in pushes] == [1] * MANY


def test_watchers_wait_without_threads(started):
    cluster, client, check = started
    job = client.open_job("j", **RECIPE, schedule={"type": "exponential", "gamma": 0.5})
    stubs = [Stub(address) for address in cluster.addresses]
    job.pull()  # Every shard then has the job.
    watchers = [stub.WatchLearningRate(job="j") for stub in stubs for _ in range(MANY)]
    assert {next(watcher).rates.step for watcher in watchers} == {0}
    check()
    job.push({"w": ONE})
    assert {next(watcher).rates.step for watcher in watchers} == {1}
    for watcher in watchers:
        watcher.cancel()


def test_logged_jobs_have_no_threads(started):
    _, client, check = started
    jobs = [client.open_job(f"j{i}", **RECIPE, durability="log") for i in range(MANY)]
    assert [job.push({"w": ONE}).step for job in jobs] == [1] * MANY
    check()
