import contextlib
import itertools
import os
import signal

import pytest
from support.unreliable_disk import UnreliableDisk

import paramd

_job_numbers = itertools.count()
# Servers then abort on a lock order that could deadlock.
os.environ["PARAMD_CHECK_LOCK_ORDER"] = "1"
# A shell starts background jobs with SIGINT ignored, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def clusters():
    """Clusters that tests share, by shard count."""
    with paramd.LocalCluster(1) as one, paramd.LocalCluster(3) as three:
        yield {1: one, 3: three}


@pytest.fixture
def clients(clusters):
    connected = {shards: paramd.connect(cluster.address) for shards, cluster in clusters.items()}
    yield connected
    for client in connected.values():
        for name in client.list_jobs():
            client.delete_job(name)


@pytest.fixture(params=[1, 3], ids=["1-shard", "3-shards"])
def client(request, clients):
    return clients[request.param]


@pytest.fixture
def new_job(client):
    """Opens a job of a fresh name. By default a push subtracts its gradient."""

    def open_job(**options):
        options.setdefault("optimizer", {"type": "sgd", "lr": 1})
        return client.open_job(f"job-{next(_job_numbers)}", **options)

    return open_job


@pytest.fixture
def stored(tmp_path):
    """Starts a cluster on the test's data folder, and returns it with a client."""
    with contextlib.ExitStack() as stack:

        def start(shards=2, folder=tmp_path / "data", timeout=30, **options):
            cluster = stack.enter_context(paramd.LocalCluster(shards, folder, **options))
            return cluster, paramd.connect(cluster.address, timeout=timeout)

        yield start


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Puts the test's data folder on a disk that can fail."""
    return UnreliableDisk(tmp_path, monkeypatch)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the long forms of the fault tests")


@pytest.fixture
def soak(request):
    return request.config.getoption("--soak")
