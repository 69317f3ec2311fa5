"""Jobs that take the place of others, checkpoints from elsewhere, and shards that are full."""

import shutil
import time

import numpy as np
import pytest
from support.common import eventually

import paramd

SGD = {"type": "sgd", "lr": 1}
SMALL = {"optimizer": SGD, "dense": {"w": [0.0]}}


def listed(client):
    return [checkpoint.id for checkpoint in client.list_checkpoints("j")]


def push_and_save(job, tag=None):
    job.push({"w": [1]})
    return job.checkpoint(tag)


def test_the_newest_checkpoint_of_a_replaced_job_stays_until_the_next_replacement(stored):
    cluster, client = stored()
    old = client.open_job("j", **SMALL)
    _, newest = push_and_save(old), push_and_save(old)
    job = client.open_job("j", **SMALL, if_exists="replace", checkpoints={"keep": 1})
    assert listed(client) == [newest.id]
    cluster.restart()
    own = [push_and_save(job) for _ in range(3)]
    assert listed(client) == [newest.id, own[-1].id]

    back = client.open_job("j", from_checkpoint=newest, if_exists="replace")
    assert back.pull()["w"] == [-2]
    assert listed(client) == [newest.id, own[-1].id, back.checkpoint().id]
    # Its source goes once the log no longer reaches back to there.
    last = [push_and_save(back).id for _ in range(3)]
    assert listed(client) == [own[-1].id, *last]
    client.delete_job("j")
    with pytest.raises(paramd.NotFoundError):
        listed(client)


def test_a_job_without_a_checkpoint_gets_one_before_it_is_replaced(stored):
    _, client = stored()
    client.open_job("j", **SMALL).push({"w": [1]})
    client.open_job("j", **SMALL, if_exists="replace")
    [kept] = client.list_checkpoints("j")
    assert client.open_job("j", from_checkpoint=kept, if_exists="replace").pull()["w"] == [-1]


def test_a_job_without_a_checkpoint_cannot_be_rolled_back(stored):
    _, client = stored()
    job = client.open_job("j", **SMALL)
    job.push({"w": [1]})
    with pytest.raises(paramd.NotFoundError, match="has no checkpoints"):
        client.open_job("j", from_checkpoint="latest", if_exists="replace")
    assert job.push({"w": [1]}).step == 2


def test_a_replacement_whose_initial_values_are_refused_keeps_the_checkpoint(stored):
    _, client = stored(**FULL_SHARD)
    kept = push_and_save(client.open_job("j", **SMALL))
    too_many = {"t": (np.arange(10**6), np.ones((10**6, 8)))}
    for _ in range(2):
        with pytest.raises(paramd.ResourceExhaustedError):
            client.open_job("j", **TABLE, rows=too_many, if_exists="replace")
        assert listed(client) == [kept.id]
    with pytest.raises(paramd.FailedPreconditionError, match="give from_checkpoint"):
        client.open_job("j", **SMALL)


def test_a_backup_of_the_jobs_own_that_is_put_back_is_named_and_kept(stored, tmp_path):
    _, client = stored(1)
    job = client.open_job("j", **SMALL, checkpoints={"keep": 1})
    first = push_and_save(job)
    folder = tmp_path / "data/jobs/j/checkpoints" / first.id
    shutil.copytree(folder, tmp_path / "backup")
    push_and_save(job)
    eventually(lambda: not list(tmp_path.rglob(".freeing-*")))
    shutil.copytree(tmp_path / "backup", folder)
    last = push_and_save(job)
    assert listed(client) == [first.id, last.id]
    with pytest.warns(UserWarning, match=f"does not come from checkpoint '{first.id}'"):
        client.open_job("j")
    assert client.open_job("j", from_checkpoint=first, if_exists="replace").step == 1


def backup(stored, tmp_path, tag, name=None):
    _, client = stored(2, tmp_path / "source")
    taken = push_and_save(client.open_job("j", **SMALL), tag)
    source = tmp_path / "source/jobs/j/checkpoints" / taken.id
    shutil.copytree(source, tmp_path / "data/jobs/j/checkpoints" / (name or taken.id))
    return taken


@pytest.mark.parametrize("tag", [None, "best"])
def test_a_checkpoint_that_is_copied_into_a_new_folder_is_not_passed_over(stored, tmp_path, tag):
    taken = backup(stored, tmp_path, tag)
    _, client = stored(1)
    with pytest.raises(paramd.FailedPreconditionError, match=f"{taken.id}; give from_checkpoint"):
        client.open_job("j", **SMALL)
    assert client.open_job("k", from_checkpoint=("j", 1)).pull()["w"] == [-1]
    assert client.open_job("j", **SMALL, from_checkpoint="latest").step == 1


def test_a_copy_under_another_name_is_not_passed_over(stored, tmp_path):
    backup(stored, tmp_path, "best", name="best")
    with pytest.raises(paramd.FailedPreconditionError, match="best' holds a checkpoint"):
        stored(1)[1].open_job("j", **SMALL)


def test_a_copy_beside_a_running_job_is_named_and_kept(stored, tmp_path):
    _, client = stored(1)
    job = client.open_job("j", **SMALL, checkpoints={"keep": 1})
    taken = backup(stored, tmp_path, None)
    push_and_save(job)
    assert taken.id in listed(client)
    with pytest.warns(UserWarning, match=f"does not come from checkpoint '{taken.id}'"):
        client.open_job("j")
    with pytest.warns(UserWarning, match=taken.id):
        client.open_job("j", **SMALL, if_exists="replace")
    assert taken.id in listed(client)


def test_the_tagged_checkpoints_of_a_deleted_job_leave_its_name_free(stored):
    _, client = stored()
    for tag in ("first", "second", "third"):
        job = client.open_job("j", **SMALL)
        assert client.open_job("j").step == 0
        push_and_save(job, tag)
        client.delete_job("j")


def fill(job, rows):
    for first in range(0, rows, 20_000):
        job.assign_rows("t", np.arange(first, first + 20_000), np.ones((20_000, 8)))
    assert job.describe().tables["t"].disk_rows > 0


FULL_SHARD = {"flags": ["--memory-limit=16MiB"]}
TABLE = {"optimizer": SGD, "dense": {"w": [0.0]}, "tables": {"t": {"dim": 8, "init": "zeros"}}}


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_full_shard_rolls_back_changes_its_cap_and_deletes(stored, durability, shards):
    cluster, client = stored(shards, **FULL_SHARD)
    job = client.open_job("j", **TABLE, durability=durability)
    rows = 160_000 * shards
    fill(job, rows)
    job.checkpoint()
    job.push({"w": [1]})

    job = client.open_job("j", from_checkpoint="latest", if_exists="replace")
    assert (job.step, job.describe().tables["t"].rows) == (0, rows)
    job.delete_rows("t", range(100_000))
    if durability == "log":
        cluster.restart()
    assert job.describe().tables["t"].rows == rows - 100_000

    capped = {"t": TABLE["tables"]["t"] | {"max_rows": 1000}}
    job = client.open_job("j", from_checkpoint="latest", if_exists="replace", tables=capped)
    job.push({"w": [1]})
    assert job.describe().tables["t"].rows == 1000


def test_refused_pushes_do_not_fill_the_disk(disk, stored):
    _, client = stored(1, flags=["--memory-limit=4MiB"])
    job = client.open_job("j", optimizer="adan", tables={"t": {"dim": 64}})
    with disk.free(16 * 2**20):
        for _ in range(40):
            with pytest.raises(paramd.ResourceExhaustedError, match="adding"):
                job.push(sparse={"t": (range(5000), np.ones((5000, 64)))})
            time.sleep(0.05)
        eventually(lambda: sum(path.stat().st_size for path in disk.path.rglob("*.log")) < 2**25)


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_a_rollback_that_fails_on_a_full_shard_leaves_the_job_as_it_was(stored, durability):
    _, client = stored(1, **FULL_SHARD)
    ones = {"w": np.ones(3 * 2**19, np.float32)}
    job = client.open_job("j", optimizer=SGD, dense=ones, durability=durability)
    job.checkpoint()
    job.push(ones)
    too_large = {"type": "sync", "workers": 4, "deterministic": True}
    with pytest.raises(paramd.ResourceExhaustedError, match="to stage a step"):
        client.open_job("j", from_checkpoint="latest", if_exists="replace", mode=too_large)
    result = job.push_pull(ones)
    assert (result.step, result.steps_lost, result.weights["w"][0]) == (2, 0, -1)
    assert client.open_job("j", from_checkpoint="latest", if_exists="replace").step == 0
