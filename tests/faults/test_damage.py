"""Stored files that are torn, corrupt or missing."""

import os
import re
import shutil

import numpy as np
import pytest
from support.common import ROOT, SPANNING, eventually, run_paramd
from support.crew import COUNTING

import paramd

ONES = {"w": np.ones(SPANNING, np.float32)}


def flip_a_bit(path, at=-40):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped weight": ("shard-1-of-2.safetensors", flip_a_bit, "is corrupt"),
    "a torn file": ("shard-0-of-2.safetensors", lambda path: os.truncate(path, 99), "is torn"),
    "a missing file": ("shard-1-of-2.safetensors", os.remove, "is missing"),
    "a flipped manifest": ("manifest.json", flip_a_bit, "torn or corrupt"),
    "an empty manifest": ("manifest.json", lambda path: path.write_text(""), "torn or corrupt"),
    "a missing manifest": ("manifest.json", os.remove, "No such file"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("durability", ["checkpoint", "log"])
def test_damage_is_named_and_kept_and_the_checkpoint_before_is_used(
    stored, tmp_path, caplog, damage, durability
):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, durability=durability, checkpoints={"keep": 2})
    for _ in range(2):
        job.push(ONES)
        newest = job.checkpoint()
    cluster.kill()
    folder = tmp_path / "data/jobs/j/checkpoints" / newest.id
    name, spoil, words = DAMAGE[damage]
    spoil(folder / name)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    cluster.restart()

    assert job.push(ONES).steps_lost == (durability == "checkpoint")
    for _ in range(3):
        job.push(ONES)
        job.checkpoint()
    [damaged] = [one for one in client.list_checkpoints("j") if one.damage]
    assert damaged.id == newest.id
    assert name in damaged.damage
    assert words in damaged.damage
    assert damaged.damage in caplog.text
    assert all(path.read_bytes() == content for path, content in before.items())
    with pytest.raises(paramd.DataLossError, match=words):
        client.open_checkpoint("j", newest)
    client.delete_checkpoint("j", newest)
    eventually(lambda: not folder.exists())


def test_with_no_whole_checkpoint_the_job_is_lost_until_one_is_repaired(stored, tmp_path):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, checkpoints={"keep": 1})
    job.push(ONES)
    job.checkpoint()
    [path] = tmp_path.rglob("shard-1-of-2.safetensors")
    flip_a_bit(path)
    with pytest.raises(paramd.DataLossError, match="is corrupt"):
        client.open_checkpoint("j").pull()
    cluster.restart(1)
    with pytest.raises(paramd.DataLossError, match=r"shard-1-of-2\.safetensors' is corrupt"):
        job.pull()
    flip_a_bit(path)
    cluster.restart()
    assert job.step == 1
    assert client.list_checkpoints("j")[0].damage is None


def test_a_job_from_a_checkpoint_outlives_damage_to_its_own_first(stored, tmp_path):
    cluster, client = stored()
    job = client.open_job("j", from_checkpoint=client.open_job("source", **COUNTING).checkpoint())
    job.push(ONES)
    cluster.kill()
    flip_a_bit(next((tmp_path / "data/jobs/j").rglob("shard-1-*.safetensors")))
    cluster.restart()
    assert (job.push_pull(ONES).weights["w"] == -2).all()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


LOG_DAMAGE = {
    # The initial values and five pushes take a sixth of it each.
    "corrupt": (lambda path: flip_a_bit(path, path.stat().st_size * 7 // 12), 2),
    "without its last block": (lambda path: os.truncate(path, path.stat().st_size - 4096), 4),
    "cut": (lambda path: os.truncate(path, path.stat().st_size * 7 // 12), 2),
}


@pytest.mark.parametrize("damage", LOG_DAMAGE)
@pytest.mark.parametrize(("shards", "harmed"), [(1, 0), (2, 0), (2, 1)])
def test_a_job_waits_for_a_damaged_log_until_the_loss_is_accepted(
    stored, tmp_path, caplog, damage, shards, harmed
):
    cluster, client = stored(shards)
    job = client.open_job("j", **COUNTING)
    for _ in range(5):
        job.push(ONES)
    cluster.kill()
    [path] = tmp_path.rglob(f"shard-{harmed}-*.log")
    spoil, left = LOG_DAMAGE[damage]
    spoil(path)
    before = files_in(tmp_path / "data/jobs")
    cluster.restart()
    words = rf"step 5 were acknowledged, but on shard {harmed} .*{path.name}.*accept-loss"
    eventually(lambda: re.search(words, caplog.text))
    with pytest.raises(paramd.UnavailableError, match=words):
        paramd.connect(cluster.address, timeout=0.3).open_job("j")
    assert files_in(tmp_path / "data/jobs") == before

    accepted = client.accept_loss("j")
    assert (accepted.step, accepted.steps_lost) == (left, 5 - left)
    cluster.restart()
    result = job.push_pull(ONES)
    assert (result.step, result.steps_lost) == (left + 1, 5 - left)
    assert (result.weights["w"] == -left - 1).all()
    with pytest.raises(paramd.FailedPreconditionError, match="no loss to accept"):
        client.accept_loss("j")


@pytest.mark.parametrize("missing", ["shard-1-*.log", "shard-0-*.log", "log-*"])
@pytest.mark.parametrize("earlier_restart", [False, True])
def test_a_log_that_is_put_back_loses_nothing(stored, tmp_path, caplog, missing, earlier_restart):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING)
    job.checkpoint()
    for _ in range(4):
        job.push(ONES)
    if earlier_restart:
        cluster.restart()
        assert job.step == 4
    cluster.kill()
    moved = {path: tmp_path / path.name for path in (tmp_path / "data").rglob(missing)}
    for path, aside in moved.items():
        path.rename(aside)
    cluster.restart()
    eventually(lambda: "is missing" in caplog.text)
    cluster.restart(1)
    for path, aside in moved.items():
        aside.rename(path)
    result = job.push(ONES)
    assert (result.step, result.steps_lost) == (5, 0)


@pytest.mark.parametrize("spoil", [os.remove, lambda path: flip_a_bit(path, 100)])
def test_a_damaged_log_of_format_1_is_waited_for_too(stored, tmp_path, caplog, spoil):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "data")
    spoil(max(tmp_path.rglob("shard-1-*.log")))
    cluster, _ = stored()
    eventually(lambda: "paramd accept-loss" in caplog.text)
    assert run_paramd("accept-loss", "j", "--address", cluster.address).returncode == 0
    assert paramd.connect(cluster.address).open_job("j").step == 4


@pytest.mark.parametrize("read", ["pull", "lookup", "export", "fork"])
def test_a_file_that_is_damaged_after_its_first_read_is_not_served(stored, tmp_path, read):
    _, client = stored(1)
    job = client.open_job("j", **COUNTING)
    job.push(ONES, {"pushes": (range(10_000), np.full((10_000, 1), 2))})
    job.checkpoint()
    reads = {
        "pull": lambda: client.open_checkpoint("j").pull(),
        "lookup": lambda: client.open_checkpoint("j").lookup("pushes", range(10_000)),
        "export": lambda: client.export(
            "j", tmp_path / "export", checkpoint="latest", overwrite=True
        ),
        "fork": lambda: client.open_job("k", from_checkpoint=("j", 1), if_exists="replace"),
    }
    [path] = (tmp_path / "data").rglob("*.safetensors")
    reads[read]()
    weights = np.full(5000, -2 if read == "lookup" else -1, np.float32).tobytes()
    at = path.read_bytes().index(weights) + len(weights) - 1
    flip_a_bit(path, at)
    with pytest.raises(paramd.DataLossError, match="is corrupt"):
        reads[read]()
    flip_a_bit(path, at)
    reads[read]()


def test_a_log_that_was_lost_once_does_not_cost_later_steps(stored, tmp_path):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, mode={"accumulate": 2})
    for _ in range(3):
        job.push(ONES)
    job.checkpoint()
    cluster.kill()
    shutil.rmtree(next(tmp_path.glob("data/jobs/j/log-*")))
    cluster.restart()
    assert [job.push(ONES).step for _ in range(4)] == [1, 2, 2, 3]
    cluster.restart()
    assert job.step == 3


@pytest.mark.parametrize("spoil", [os.remove, flip_a_bit])
def test_the_checkpoints_outlive_their_job_file(stored, tmp_path, spoil):
    cluster, client = stored()
    client.open_job("j", **COUNTING).push(ONES)
    cluster.close()
    spoil(tmp_path / "data/jobs/j/job.json")
    _, client = stored()
    with pytest.raises(paramd.Error, match="from_checkpoint='latest'"):
        client.open_job("j", **COUNTING)
    job = client.open_job("j", from_checkpoint="latest", if_exists="replace")
    assert (job.pull()["w"] == -1).all()
