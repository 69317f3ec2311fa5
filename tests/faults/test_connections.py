"""Lost connections, and shards that freeze or restart."""

import contextlib
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import SPANNING, eventually, frozen, reserved_address, serving, together
from support.proxy import Proxy
from support.web import Site

import paramd

RECIPE = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": np.zeros(SPANNING)}}
ONES = {"w": np.ones(SPANNING, np.float32)}


@pytest.mark.parametrize("mode", ["async", {"type": "sync", "workers": 1}], ids=["async", "sync"])
def test_a_push_whose_reply_is_lost_is_retried_and_applied_once(client, mode):
    direct = client.open_job("j", **RECIPE, tables={"t": {"dim": 1, "init": "zeros"}}, mode=mode)
    with Proxy(client.address) as proxy:
        job = paramd.connect(proxy.address).open_job("j", rank=0)
        job.assign()  # A worker's first write waits for an answer before it sends anything.
        proxy.swallow_replies = True

        def cut_once_applied():
            direct.wait_for_step(1)
            proxy.cut()

        push = {"sparse": {"t": (range(9), np.ones((9, 1)))}, "out": {"w": np.ones(SPANNING, "f")}}
        result, _ = together(lambda: job.push_pull(**push), cut_once_applied)
        assert (result.step, result.repeated, job.step) == (1, True, 1)
        assert not result.weights["w"].any()
        assert (job.lookup("t", range(9)) == -1).all()


@pytest.mark.parametrize("lost", ["swallow_replies", "swallow_requests"])
def test_resolve_settles_a_push_that_timed_out(clients, lost):
    clients[1].open_job("j", optimizer="sgd", dense={"w": [0.0]})
    with Proxy(clients[1].address) as proxy:
        job = paramd.connect(proxy.address, timeout=1).open_job("j")
        setattr(proxy, lost, True)
        with pytest.raises(paramd.DeadlineExceededError, match="may or may not have been applied"):
            job.push({"w": [1]})
        proxy.cut()
        applied = job.resolve() is not None
        assert applied == (lost == "swallow_replies")
        assert job.push({"w": [1]}).step == 1 + applied


def test_nothing_is_lost_when_the_link_between_shards_breaks():
    with reserved_address() as first, reserved_address() as second, Proxy(first) as link:
        peers = f"--peers={link.address},{second}"
        with (
            serving(peers, "--listen", first, "--advertise", first),
            serving(peers, "--shard=1"),
        ):
            optimizer = {"type": "sgd", "lr": 1, "clipnorm": 1e6}  # So that steps exchange norms.
            job = paramd.connect(first).open_job("j", **RECIPE | {"optimizer": optimizer})

            def keep_cutting():
                for step in range(10, 100, 10):
                    job.wait_for_step(step)
                    link.cut()

            steps, _ = together(lambda: [job.push(ONES).step for _ in range(100)], keep_cutting)
            assert steps == list(range(1, 101))
            assert (job.pull()["w"] == -100).all()


def test_a_frozen_shard_is_named_by_the_deadline_and_training_goes_on_after():
    with paramd.LocalCluster(3) as cluster:
        job = paramd.connect(cluster.address, timeout=1).open_job("j", **RECIPE)
        with frozen(cluster.pids[2]):
            with pytest.raises(paramd.DeadlineExceededError, match=r"^shard 2 .*nothing was writ"):
                job.push(ONES)
            with pytest.raises(paramd.DeadlineExceededError, match=r"^shard 2 "):
                job.pull()
        assert (job.push_pull(ONES).weights["w"] == -1).all()


def test_a_restarted_shard_loses_the_job_loudly():
    with paramd.LocalCluster(2) as cluster:
        client = paramd.connect(cluster.address, timeout=2)
        job = client.open_job("j", **RECIPE)
        os.kill(cluster.pids[1], signal.SIGKILL)
        with pytest.raises(paramd.UnavailableError, match=r"shard 1 \("):
            job.push(ONES)

        with serving("--shard=1", f"--peers={','.join(cluster.addresses)}") as restarted:
            eventually(lambda: "joined shard 0" in restarted.stderr.readline())
            with pytest.raises(paramd.DataLossError, match=r"shard 1 .* restarted"):
                job.learning_rate()
            client = paramd.connect(cluster.address)
            with pytest.raises(paramd.DataLossError):
                client.open_job("j", **RECIPE)
            assert client.open_job("j", **RECIPE, if_exists="replace").push(ONES).step == 1


def test_an_address_where_nothing_listens():
    with reserved_address() as address, pytest.raises(paramd.UnavailableError, match=address):
        paramd.connect(address, timeout=0.5)


def test_keepalive_ends_a_long_wait_on_a_frozen_shard(soak):
    if not soak:
        pytest.skip("keepalive takes 30 s")
    with paramd.LocalCluster() as cluster:
        client = paramd.connect(cluster.address, timeout=2)
        a, b = (client.open_job("j", **RECIPE, mode={"type": "sync", "workers": 2}) for _ in "ab")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(a.push, ONES)
            eventually(lambda: b.describe().workers[0].pushes == 1)
            with frozen(cluster.pids[0]), pytest.raises(paramd.Error, match=r"^shard 0 "):
                waiting.result(60)
        assert b.push(ONES).step == a.resolve().step == 1


@pytest.mark.parametrize("port", ["addresses", "http_addresses"])
def test_more_connections_than_descriptors_stop_neither_checkpoints_nor_the_port(
    tmp_path, port, caplog
):
    with paramd.LocalCluster(1, tmp_path, http=True) as cluster:
        job = paramd.connect(cluster.address).open_job("j", **RECIPE)
        resource.prlimit(cluster.pids[0], resource.RLIMIT_NOFILE, (100, 100))
        host, number = getattr(cluster, port)[0].split(":")
        with contextlib.ExitStack() as crowd:
            for _ in range(150):
                crowd.enter_context(socket.create_connection((host, number), 10))
            eventually(lambda: "turning connections away" in caplog.text)
            job.push(ONES)
            assert job.checkpoint().step == 1
        assert paramd.connect(cluster.address).list_jobs() == ["j"]
        assert Site(cluster.http_addresses[0]).get("/healthz").status == 200


def test_a_shard_listens_again_after_it_had_no_descriptor_at_all(caplog):
    with paramd.LocalCluster() as cluster:
        soft, hard = resource.prlimit(cluster.pids[0], resource.RLIMIT_NOFILE)
        assert soft == hard
        resource.prlimit(cluster.pids[0], resource.RLIMIT_NOFILE, (3, hard))
        with socket.create_connection(tuple(cluster.address.split(":")), 10):
            eventually(lambda: "turning connections away" in caplog.text)
        resource.prlimit(cluster.pids[0], resource.RLIMIT_NOFILE, (hard, hard))
        assert paramd.connect(cluster.address).list_jobs() == []


def test_a_hangup_does_not_end_a_shard():
    with paramd.LocalCluster() as cluster:
        job = paramd.connect(cluster.address, timeout=5).open_job("j", **RECIPE)
        os.kill(cluster.pids[0], signal.SIGHUP)
        assert job.push(ONES).step == 1
