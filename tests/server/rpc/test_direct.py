"""Direct connections and shared memory: when they are used, and what a worker can do to them."""

import contextlib
import fcntl
import mmap
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from support.common import PATHS, SPANNING, assert_same_bits, eventually, memory_used
from support.direct_client import (
    HEADER,
    HEARTBEAT,
    MESSAGE,
    RELEASE,
    SLOT_BYTES,
    DirectConnection,
    message,
)
from support.proxy import Proxy
from support.secrets_folder import READ, WRITE, SecretsFolder
from support.web import Site

import paramd

SIZE = SPANNING
RECIPE = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": np.zeros(SIZE)}}
ONES = {"w": np.ones(SIZE, np.float32)}
SHARED_BYTES = 6 * SLOT_BYTES


def code_of(status):
    return next(code for code in grpc.StatusCode if code.value[0] == status.code).name


def push_of(gradient):
    chunk = {"dense": [{"name": "w", "data": gradient.tobytes()}]}
    header = {"job": "j", "tensors": ["w"]}
    return message("v1.WriteRequest", header=header, chunk=chunk, commit={}).SerializeToString()


def in_use(cluster):
    """Its direct connections, and how many of them have shared memory."""
    site = Site(cluster.http_addresses[0])
    shared = site.metric("paramd_shared_memory_bytes") / SHARED_BYTES
    return site.metric("paramd_direct_connections"), shared


def mappings(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:paramd")


@pytest.fixture
def cluster():
    with paramd.LocalCluster(http=True) as started:
        yield started


@pytest.fixture(autouse=True)
def default_paths(monkeypatch):
    for variable in ("PARAMD_DIRECT", "PARAMD_SHARED_MEMORY"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ({}, {}, (1, 1)),
        ({"shared_memory": False}, {}, (1, 0)),
        ({"direct": False}, {}, (0, 0)),
        ({}, {"PARAMD_SHARED_MEMORY": "0"}, (1, 0)),
        ({}, {"PARAMD_DIRECT": " Off "}, (0, 0)),
        ({"direct": True}, {"PARAMD_DIRECT": "0"}, (1, 1)),
    ],
)
def test_the_best_path_is_taken_unless_it_is_turned_off(
    cluster, monkeypatch, arguments, variables, expected
):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    client = pickle.loads(pickle.dumps(paramd.connect(cluster.address, **arguments)))
    job = client.open_job("j", **RECIPE)
    assert [job.push_pull(ONES).weights["w"][-1] for _ in range(3)] == [-1, -2, -3]
    assert in_use(cluster) == expected


def test_a_setting_that_is_no_flag_is_refused(cluster, monkeypatch):
    with pytest.raises(paramd.InvalidArgumentError, match="shared_memory must be True or False"):
        paramd.connect(cluster.address, shared_memory="false")
    monkeypatch.setenv("PARAMD_DIRECT", "perhaps")
    with pytest.raises(paramd.InvalidArgumentError, match="PARAMD_DIRECT must be 1 or 0"):
        paramd.connect(cluster.address)


@pytest.mark.parametrize(("only_grpc", "expected"), [(False, (1, 0)), (True, (0, 0))])
def test_nothing_goes_around_a_proxy(cluster, only_grpc, expected):
    with Proxy(cluster.address, only_grpc=only_grpc) as proxy:
        job = paramd.connect(proxy.address).open_job("j", **RECIPE)
        assert [job.push_pull(ONES).weights["w"][-1] for _ in range(3)] == [-1, -2, -3]
        assert in_use(cluster) == expected


def test_workers_beyond_the_share_of_memory_use_their_sockets():
    with paramd.LocalCluster(http=True, flags=["--memory-limit=512MiB"]) as cluster:
        jobs = [paramd.connect(cluster.address).open_job("j", **RECIPE) for _ in range(4)]
        assert [job.push_pull(ONES).weights["w"][-1] for job in jobs] == [-1, -2, -3, -4]
        assert in_use(cluster) == (4, 2)


WORKER = """
import os, sys, time, numpy, paramd
job = paramd.connect(sys.argv[1]).open_job("j")
ones = {"w": numpy.ones(job.pull()["w"].size, "f")}
if (child := os.fork()) == 0:
    sys.stdin.read()
    os._exit(0)
print(child, flush=True)
while True:
    job.push_pull(ones)
"""


def test_a_worker_that_is_killed_leaves_nothing_behind(cluster):
    client = paramd.connect(cluster.address, direct=False)
    job = client.open_job("j", **RECIPE | {"dense": {"w": np.zeros(20 * SIZE)}})
    [pid] = cluster.pids
    before = memory_used(client), len(os.listdir(f"/proc/{pid}/fd"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER, cluster.address], **pipes) as worker:
        child = int(worker.stdout.readline())
        job.wait_for_step(3)
        assert (mappings(pid), mappings(worker.pid), mappings(child)) == (1, 1, 0)
        worker.kill()
        # The child, as a data loader's would, lives on.
        eventually(lambda: in_use(cluster) == (0, 0))
        assert mappings(pid) == 0
    eventually(lambda: memory_used(client) == before[0])
    eventually(lambda: len(os.listdir(f"/proc/{pid}/fd")) <= before[1])
    assert np.unique(job.pull()["w"]).tolist() == [-job.step]


def test_a_worker_lets_go_of_a_dead_shard_s_memory_and_shares_the_next_one_s(stored):
    cluster, client = stored(1, http=True)
    job = client.open_job("j", **RECIPE)
    before = mappings(os.getpid())
    for step in range(1, 7, 2):
        cluster.restart()
        assert [job.push(ONES).step for _ in range(2)] == [step, step + 1]
        assert in_use(cluster) == (1, 1)
        assert mappings(os.getpid()) <= before


def test_the_memory_cannot_be_resized_and_needs_the_secret(cluster):
    with DirectConnection(cluster.address) as stranger:
        assert not stranger.share(stranger.greet().offer, secret=bytes(16))
    with DirectConnection(cluster.address) as worker:
        assert worker.share(worker.greet().offer)
        for size in (0, SHARED_BYTES - 1, SHARED_BYTES + 1):
            with pytest.raises(PermissionError):
                os.ftruncate(worker.descriptor, size)
        with pytest.raises(PermissionError):
            fcntl.fcntl(worker.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        job = paramd.connect(cluster.address).open_job("j", **RECIPE)
        # Pages can be taken out, and read as zeros.
        worker.memory.madvise(mmap.MADV_REMOVE)
        worker.begin("Write")
        worker.point_at(SIZE)
        assert code_of(worker.status()) == "INVALID_ARGUMENT"
        assert job.push(ONES).step == 1


def scribbling(array, values):
    """Has a process write the values to the array in turn, for as long as the test's lives."""
    parent = os.getpid()
    if (child := os.fork()) == 0:
        while os.getppid() == parent:
            for value in values:
                array[...] = value
        os._exit(0)
    return child


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_a_worker_that_scribbles_gets_no_nan_past_the_check(stored, durability):
    cluster, client = stored(1)
    job = client.open_job("j", **RECIPE, durability=durability)
    request = push_of(ONES["w"])
    outcomes = []
    with DirectConnection(cluster.address) as worker:
        assert worker.share(worker.greet().offer)
        worker.memory[: len(request)] = request
        floats = np.frombuffer(worker.memory, "f", SIZE, request.index(ONES["w"].tobytes()))
        child = scribbling(floats[SIZE // 2 : SIZE // 2 + 1], [1, np.nan, 2, 1])
        try:
            while min(outcomes.count("OK"), outcomes.count("INVALID_ARGUMENT")) < 100:
                worker.begin("Write")
                worker.point_at(len(request))
                outcomes.append(code_of(worker.status()))
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    assert set(outcomes) == {"OK", "INVALID_ARGUMENT"}
    weights = job.pull()["w"]
    assert np.isfinite(weights).all()
    assert -weights[0] == job.step == outcomes.count("OK")
    if durability == "log":
        cluster.restart()
        assert_same_bits(job.pull()["w"], weights)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_scribbles_on_the_fields_does_no_harm(cluster):
    job = paramd.connect(cluster.address).open_job("j", **RECIPE)
    request = push_of(ONES["w"])
    fields = np.frombuffer(request, np.uint8, request.index(ONES["w"].tobytes()))
    rng = np.random.default_rng(0)
    variants = [fields] * 400
    for index in range(0, len(variants), 4):
        variants[index] = fields.copy()
        variants[index][rng.integers(len(fields))] = rng.integers(256)
    applied = 0
    with DirectConnection(cluster.address) as worker:
        assert worker.share(worker.greet().offer)
        worker.memory[: len(request)] = request
        child = scribbling(np.frombuffer(worker.memory, np.uint8, len(fields)), variants)
        try:
            for _ in range(1000):
                worker.begin("Write")
                worker.point_at(len(request))
                applied += code_of(worker.status()) == "OK"
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    assert job.step == applied
    assert np.isfinite(job.pull()["w"]).all()


@pytest.mark.parametrize(
    "place",
    [
        {"size": 8, "slot": 3},
        {"size": SLOT_BYTES + 1},
        {"size": 2, "offset": SLOT_BYTES - 1},
        {"size": 2**32 - 1, "offset": 2},
    ],
)
def test_a_frame_that_points_outside_the_memory_ends_the_connection(clients, place):
    with DirectConnection(clients[1].address) as worker:
        assert worker.share(worker.greet().offer)
        worker.begin("Write")
        worker.point_at(**place)
        assert worker.status() is None
    assert clients[1].open_job("j", **RECIPE).push(ONES).step == 1


def test_calls_that_are_refused_leave_the_connection_in_step(clients):
    job = clients[1].open_job("j", **RECIPE)
    with DirectConnection(clients[1].address) as worker:
        worker.greet()
        assert code_of(worker.call("DeleteJob", message("v1.DeleteJobRequest", job="j"))) == (
            "UNIMPLEMENTED"
        )
        assert code_of(worker.call("Write", b"\xff" * 5000)) == "INVALID_ARGUMENT"
        too_large = worker.call("Write", bytes(2**24 + 1))
        assert (code_of(too_large), too_large.message) == (
            "RESOURCE_EXHAUSTED",
            b"shard 0: a request has at most 16777216 bytes, but this one has 16777217",
        )
        assert code_of(worker.call("Write", push_of(ONES["w"]))) == "OK"
    assert job.step == 1


@pytest.mark.parametrize("kind", [RELEASE, HEARTBEAT])
def test_frames_that_ask_for_no_answer_cannot_keep_a_thread(clients, kind):
    with DirectConnection(clients[1].address) as stranger:
        stranger.send(kind)
        assert stranger.receive() is None


def test_random_frames_crash_nothing(cluster):
    job = paramd.connect(cluster.address, direct=False).open_job("j", **RECIPE)
    draw = random.Random(0)
    for _ in range(200):
        with DirectConnection(cluster.address) as worker:
            if draw.random() < 0.8:
                worker.greet()
            if draw.random() < 0.6:
                worker.begin(draw.choice(["Write", "LookupStream", "PullStream", "ScanRows"]))
            frames = b""
            for _ in range(4):
                kind = draw.choice([MESSAGE, draw.randrange(10)])
                size = draw.choice([0, 5, 9000])
                flags = (draw.random() < 0.2 for _ in range(3))
                claimed = draw.choice([size] * 5 + [2**32 - 1])
                frames += HEADER.pack(kind, *flags, 0, claimed) + draw.randbytes(size)
            worker.socket.send(frames)
    eventually(lambda: in_use(cluster) == (0, 0))
    assert job.push(ONES).step == 1


@pytest.fixture
def secrets(tmp_path):
    return SecretsFolder(tmp_path / "secrets")


@pytest.mark.parametrize("kinds", ["token", "token tls", "mutual"])
@pytest.mark.parametrize("path", ["shared-memory", "tcp"])
def test_they_work_under_credentials(secrets, kinds, path):
    with paramd.LocalCluster(flags=secrets.flags(*kinds.split())) as cluster:
        arguments = secrets.arguments(*kinds.split()) | PATHS[path]
        values = np.arange(9 * SIZE, dtype=np.float32)
        client = paramd.connect(cluster.address, **arguments)
        job = client.open_job("j", **RECIPE | {"dense": {"w": values}})
        sockets = subprocess.check_output(["ss", "-tnH", "dst", cluster.address], text=True)
        assert sockets.count("ESTAB") == 2
        assert_same_bits(job.push_pull({"w": -values}).weights["w"], 2 * values)
        assert mappings(cluster.pids[0]) == (path == "shared-memory")


def test_each_call_needs_a_token_that_is_still_accepted(secrets):
    with paramd.LocalCluster(flags=secrets.flags("token")) as cluster:
        job = paramd.connect(cluster.address, token=WRITE).open_job("j", **RECIPE)
        push, pull = push_of(ONES["w"]), message("v1.PullStreamRequest", job="j")
        with DirectConnection(cluster.address, "wrong") as stranger:
            assert stranger.greet() is None
        with DirectConnection(cluster.address, WRITE) as stranger:
            stranger.begin("Write")
            assert stranger.status() is None
        with DirectConnection(cluster.address, READ) as reader:
            reader.greet()
            assert code_of(reader.call("PullStream", pull)) == "OK"
            assert code_of(reader.call("Write", push)) == "PERMISSION_DENIED"
            secrets.update(read_token="# none\n")
            eventually(lambda: code_of(reader.call("PullStream", pull)) == "UNAUTHENTICATED")
        assert job.step == 0


def test_tls_and_a_certificate_are_not_optional(secrets):
    with paramd.LocalCluster(flags=secrets.flags("mutual")) as cluster:
        with DirectConnection(cluster.address) as plain:
            plain.send(1, bytes(40))
            assert plain.status() is None
        with DirectConnection(cluster.address, tls=secrets.context()) as anonymous:
            assert anonymous.greet() is None
        with DirectConnection(cluster.address, tls=secrets.context("client")) as known:
            assert known.greet().HasField("offer")


def test_heartbeats_keep_a_long_wait_going(soak):
    if not soak:
        pytest.skip("a client gives up after 30 s of silence")
    with paramd.LocalCluster(http=True) as cluster, ThreadPoolExecutor() as pool:
        client = paramd.connect(cluster.address)
        a, b = (client.open_job("j", **RECIPE, mode={"type": "sync", "workers": 2}) for _ in "ab")
        waiting = pool.submit(a.push, ONES)
        time.sleep(45)
        assert b.push(ONES).step == 1
        assert not waiting.result().repeated


def test_dialling_many_distant_shards_leaves_each_call_its_time():
    shards, pushes = 16, 1
    with paramd.LocalCluster(shards, http=True) as cluster, contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(one)) for one in cluster.addresses]
        paramd.connect(cluster.address).open_job("j", optimizer="sgd", tables={"t": {"dim": 1}})
        job = paramd.connect([proxy.address for proxy in proxies], timeout=4).open_job("j")
        sites = [Site(address) for address in cluster.http_addresses]
        # A first write asks its shards one by one for memory, so it has few.
        job.push(sparse={"t": ([0], [[1]])})
        # To dial them all now takes longer than one call has.
        for proxy in proxies:
            proxy.delay = 0.15
        while not all(site.metric("paramd_direct_connections") for site in sites):
            pushes += 1
            assert job.push(sparse={"t": (np.arange(200), np.ones((200, 1)))}).step == pushes
            assert pushes <= 2 * shards
