"""Stored files that are torn, corrupt or missing, and a log that cannot be written."""

import os
import shutil

import numpy as np
import pytest
from support.common import SPANNING, eventually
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
    job = client.open_job("j", **COUNTING)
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


def test_a_corrupt_log_is_kept_and_its_loss_is_told(stored, tmp_path, caplog):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, durability="log")
    for _ in range(5):
        job.push(ONES)
    cluster.kill()
    [path] = tmp_path.rglob("shard-1-*.log")
    # The initial values and five pushes take a sixth of it each.
    flip_a_bit(path, path.stat().st_size * 7 // 12)
    cluster.restart()
    result = job.push_pull(ONES)
    assert (result.step, result.steps_lost) == (3, 3)
    assert (result.weights["w"] == -3).all()
    assert f"{path.name}' is corrupt" in caplog.text
    assert path.with_suffix(".log.damaged").exists()
    cluster.restart()
    assert (job.pull()["w"] == -3).all()


def test_a_log_that_was_lost_once_does_not_cost_later_steps(stored, tmp_path):
    cluster, client = stored()
    job = client.open_job("j", **COUNTING, mode={"accumulate": 2}, durability="log")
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


def test_a_log_on_a_full_disk_acknowledges_nothing_until_there_is_room(disk, stored):
    _, client = stored(timeout=3)
    job = client.open_job("j", **COUNTING, durability="log")
    job.push(ONES)
    with disk.full("shard-1-of-2-"), pytest.raises(paramd.Error, match="No space left"):
        job.push(ONES)
    assert job.resolve() is None
    result = job.push_pull(ONES)
    assert (result.step, result.steps_lost) == (2, 0)
    assert (result.weights["w"] == -2).all()
