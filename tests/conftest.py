import itertools

import pytest

import paramd

_job_numbers = itertools.count()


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
