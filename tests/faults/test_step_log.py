"""The step log: who has one, what it holds, and how long it grows."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import SPANNING, assert_same_bits, eventually, normal, run_paramd
from support.crew import COUNTING
from support.stock_client import StockWorker

import paramd

ONES = {"w": np.ones(SPANNING, np.float32)}
SGD = {"type": "sgd", "lr": 1}


def log_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.log"))


def durability_of(job):
    return job.describe().config["durability"]


def test_a_new_job_logs_and_a_stored_one_keeps_its_choice(stored, clients):
    assert durability_of(clients[1].open_job("j", **COUNTING)) == "checkpoint"
    cluster, client = stored()
    assert durability_of(client.open_job("j", **COUNTING)) == "log"
    client.open_job("k", **COUNTING, durability="checkpoint").checkpoint()
    cluster.restart()
    assert durability_of(client.open_job("k", **COUNTING)) == "checkpoint"
    with pytest.raises(paramd.FailedPreconditionError, match="durability is checkpoint"):
        client.open_job("k", **COUNTING, durability="log")
    assert durability_of(client.open_job("fork", from_checkpoint=("k", "latest"))) == "log"
    rolled_back = client.open_job("k", from_checkpoint="latest", if_exists="replace")
    assert durability_of(rolled_back) == "checkpoint"


@pytest.mark.parametrize("wire", ["bfloat16", "float16"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_narrow_pushes_stay_narrow_and_replay_to_the_bit(stored, tmp_path, wire, accumulate):
    cluster, client = stored()
    rng = np.random.default_rng(0)
    recipe = {"optimizer": "adan", "dense": {"w": normal(rng, 10**6)}, "tables": {"t": {"dim": 64}}}
    job = client.open_job("j", **recipe, mode={"accumulate": accumulate}, push_dtype=wire)
    before = log_bytes(tmp_path)
    for _ in range(4):
        rows = (rng.integers(0, 500, 1000), normal(rng, 1000, 64))
        job.push({"w": normal(rng, 10**6)}, {"t": rows}, loss_scale=3, weight=7)
    assert log_bytes(tmp_path) - before < 4 * 2.1 * (10**6 + 64_000)
    reader = client.open_job("j", role="observer")
    expected = reader.pull()["w"], reader.lookup("t", range(500))
    cluster.restart()
    assert_same_bits(reader.pull()["w"], expected[0])
    assert_same_bits(reader.lookup("t", range(500)), expected[1])


def test_spent_segments_are_used_again_and_what_they_held_is_not_replayed(stored, tmp_path):
    cluster, client = stored(1)
    job = client.open_job("j", **COUNTING, checkpoints={"keep": 1})
    for _ in range(6):
        job.push(ONES)
    job.checkpoint()
    eventually(lambda: list(tmp_path.rglob("*.spare")))
    [spare] = tmp_path.rglob("*.spare")
    size = spare.stat().st_size
    job.push(ONES)
    job.checkpoint()
    job.push(ONES)
    eventually(lambda: len(list(tmp_path.rglob("*.log"))) == 1)
    assert log_bytes(tmp_path) == size
    cluster.restart()
    assert (job.step, job.pull()["w"][-1]) == (8, -8)


def test_a_part_that_was_staged_before_checkpoints_is_replayed_after_them(stored):
    cluster, client = stored()
    ones = np.ones(2**19, np.float32)
    job = client.open_job("j", optimizer=SGD, dense={"w": 0 * ones}, checkpoints={"keep": 1})
    slow = StockWorker(cluster.address, "j")
    streams = slow.begin("w")
    receipts = slow.stage(streams, "w", 100 * ones)
    for _ in range(3):
        job.push({"w": ones})
        job.checkpoint()
    slow.commit(streams, receipts)
    job.push({"w": ones})
    cluster.restart()
    assert (job.pull()["w"] == -104).all()


def test_a_long_log_calls_for_checkpoints_that_push_out_none_of_the_users(disk, stored):
    # A segment may take a sixteenth of the disk.
    with disk.free(128 * 2**20):
        cluster, client = stored(1)
        job = client.open_job("j", **COUNTING, checkpoints={"keep": 2, "every_seconds": 0})
        own = job.checkpoint()
        seen = set()
        while len(seen) < 5:
            assert job.push(ONES).step < 1000
            seen |= {one.id for one in client.list_checkpoints("j")}
        eventually(lambda: len(client.list_checkpoints("j")) == 3)
        assert client.list_checkpoints("j")[0] == own
        assert client.open_checkpoint("j").step == 0
        step = job.step
        cluster.restart()
        assert (job.pull()["w"] == -step).all()


def test_a_log_that_is_slow_to_replay_calls_for_a_checkpoint_and_callers_see_the_replay(
    disk, stored
):
    cluster, client = stored(1)
    # Narrow rows are much work for few bytes.
    job = client.open_job("j", optimizer="adan", tables={"t": {"dim": 1}})
    rng = np.random.default_rng(0)
    with disk.held("safetensors"):
        while not list(disk.path.rglob("*.safetensors.tmp")):
            step = job.push(sparse={"t": (rng.integers(0, 10**6, 10**5), np.ones((10**5, 1)))}).step
            assert log_bytes(disk.path) < 2**31
        cluster.kill()
    cluster.restart()
    impatient, causes = paramd.connect(cluster.address, timeout=1), ""
    while True:
        try:
            assert impatient.open_job("j").step == step
            break
        except (paramd.UnavailableError, paramd.DeadlineExceededError) as error:
            causes += str(error)
    assert re.search(r"shard 0 is replaying the log: .* of .*, at step \d+", causes)


def test_a_finished_job_gives_up_its_log(stored, tmp_path, soak):
    if not soak:
        pytest.skip("it waits for three minutes")
    cluster, client = stored()
    job = client.open_job("j", **COUNTING)
    for _ in range(50):
        job.push(ONES)
    eventually(lambda: log_bytes(tmp_path) < 2**20 and not list(tmp_path.rglob("*.spare")), 240)
    cluster.restart()
    assert (job.pull()["w"] == -50).all()


def test_status_says_when_a_job_waits_for_its_disk(disk, stored):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING)
    with ThreadPoolExecutor() as pool, disk.held("shard-1-of-2-"):
        pool.submit(job.push, ONES)
        eventually(lambda: client.describe_job("j").disk_wait > 0.5)
        status = run_paramd("status", "--address", cluster.address)
        assert (status.returncode, "waits for the disk" in status.stdout) == (0, True)
        status = run_paramd("status", "--json", "--address", cluster.address)
        assert json.loads(status.stdout)["jobs"][0]["disk_wait"] > 0.5
