import pytest

import paramd


@pytest.fixture(scope="module")
def cluster():
    with paramd.LocalCluster(2, http=True) as started:
        yield started
