import itertools

import pytest

import paramd

_numbers = itertools.count()


@pytest.fixture(scope="session")
def two_shards():
    with paramd.LocalCluster(2) as cluster:
        yield cluster


@pytest.fixture
def place(two_shards):
    """The arguments that put an optimizer into a fresh job on two shards."""
    return {"address": two_shards.address, "job": f"torch-{next(_numbers)}", "step_timeout": 60}
