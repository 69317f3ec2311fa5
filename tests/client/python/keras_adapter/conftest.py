"""TensorFlow comes in through fixtures, so that a run of other tests does not import it."""

import importlib

import pytest

import paramd


@pytest.fixture(scope="session")
def tf():
    tensorflow = importlib.import_module("tensorflow")
    # Workers that are threads of one process each hold one of these while they wait.
    tensorflow.config.threading.set_inter_op_parallelism_threads(4)
    return tensorflow


@pytest.fixture(scope="session")
def keras(tf):
    return importlib.import_module("keras")


@pytest.fixture(scope="session")
def models(tf):
    return importlib.import_module("keras_models")


@pytest.fixture(scope="package")
def two_shards():
    with paramd.LocalCluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(two_shards):
    connected = paramd.connect(two_shards.address)
    yield connected
    for name in connected.list_jobs():
        connected.delete_job(name)


@pytest.fixture
def remote(tf, client):
    """Makes the optimizer of that name, for the test's job."""
    made = []

    def make(kind, *arguments, **options):
        options = {"address": client.address, "job": "j", "step_timeout": 60, **options}
        made.append(getattr(paramd.keras, kind)(*arguments, **options))
        return made[-1]

    yield make
    for optimizer in made:
        optimizer.close()
