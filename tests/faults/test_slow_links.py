"""Compressed calls across broken connections, restarts and failovers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import BLOCK, assert_matches, assert_same_bits, eventually, normal
from support.machines import needs_etcd
from support.proxy import Proxy

import paramd

SIZE = 16 * BLOCK
JOB = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": np.zeros(SIZE)}}


def gradient(seed):
    return {"w": normal(np.random.default_rng(seed), SIZE)}


@pytest.mark.parametrize("lost", ["swallow_requests", "swallow_replies"])
def test_a_broken_connection_changes_no_bit_and_no_committed_push_is_sent_again(
    clusters, clients, lost
):
    calm = clients[1].open_job("calm", compression="int4", **JOB)
    with Proxy(clusters[1].address) as proxy, ThreadPoolExecutor() as pool:
        job = paramd.connect(proxy.address).open_job("cut", compression="int4", **JOB)
        out = job.pull()
        calm.pull()
        for seed in range(2):
            expected = calm.push_pull(gradient(seed)).weights
        job.push_pull(gradient(0), out=out)
        setattr(proxy, lost, True)
        before = proxy.sent
        pushing = pool.submit(job.push_pull, gradient(1), out=out)
        eventually(lambda: proxy.sent - before > SIZE / 2)
        if lost == "swallow_replies":
            eventually(lambda: clients[1].describe_job("cut").step == 2)
        proxy.cut()
        assert pushing.result().step == 2
        assert round((proxy.sent - before) / (SIZE / 2)) == (1 if lost == "swallow_replies" else 2)
        assert_same_bits(out["w"], expected["w"])
        assert_same_bits(job.residuals()["w"], calm.residuals()["w"])


def test_a_push_that_is_always_cut_ends_with_its_timeout(clusters, clients):
    clients[1].open_job("j", **JOB)
    with Proxy(clusters[1].address) as proxy:
        job = paramd.connect(proxy.address, timeout=3).open_job("j", compression="topk")
        proxy.longest_request = 4096
        with pytest.raises((paramd.UnavailableError, paramd.DeadlineExceededError)):
            job.push(gradient(0))


def test_a_pull_that_is_cut_goes_on_after_the_blocks_that_have_come(clusters, clients):
    writer = clients[1].open_job("j", **JOB)
    writer.push(gradient(0))
    with Proxy(clusters[1].address) as proxy:
        job = paramd.connect(proxy.address).open_job("j", compression="int4")
        proxy.cut_after_receiving = 3 * SIZE
        assert_same_bits(job.pull()["w"], writer.pull()["w"])
        assert proxy.cut_after_receiving is None
        assert proxy.received < 5.2 * SIZE


@pytest.mark.parametrize("kind", ["int4", "topk"])
def test_the_log_has_the_compressed_bytes_and_replays_them(stored, tmp_path, kind):
    cluster, client = stored()
    job = client.open_job("j", compression=kind, **JOB)

    def logged():
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        return sum(np.count_nonzero(np.fromfile(path, np.uint8)) for path in files)

    before = logged()
    for seed in range(4):
        job.push_pull(gradient(seed))
    assert logged() - before < 4 * 0.55 * SIZE
    weights = client.open_job("j", role="observer").pull()["w"]
    cluster.kill()
    cluster.restart()
    assert_same_bits(job.pull()["w"], weights)
    job.push(gradient(4))
    pushed = sum(gradient(seed)["w"] for seed in range(5))
    assert_matches(job.residuals()["w"] - job.pull(exact=True)["w"], pushed)


@needs_etcd
def test_standbys_decode_the_same_bits_as_their_primaries(stored, clients):
    cluster, client = stored(2, replicas=2)
    job, alone = (one.open_job("j", compression="topk", **JOB) for one in (client, clients[1]))
    for seed in range(4):
        if seed == 2:
            cluster.kill(0)
        job.push_pull(gradient(seed))
        alone.push(gradient(seed))
    assert_same_bits(job.pull(exact=True)["w"], alone.pull()["w"])
