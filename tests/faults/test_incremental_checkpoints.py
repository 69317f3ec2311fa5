"""Checkpoints that write only what has changed, and build on the files of earlier ones."""

import random
import shutil

import numpy as np
import pytest
from support import twins
from support.common import ROOT, eventually, normal
from support.states import assert_same_arrays
from support.tables import CHAINED_JOB, chained_changes, churn, held

import paramd


def folder_of(tmp_path, checkpoint):
    return tmp_path / "data/jobs" / checkpoint.job / "checkpoints" / checkpoint.id


def advance(jobs, turns):
    for turn in turns:
        for job in jobs:
            twins.change(job, turn)


@pytest.fixture
def twin(clients):
    """On three shards, in memory, and never saved."""
    return twins.open_twin(clients[3], "twin", tables=UNCAPPED)


# Which rows a cap keeps depends on the number of shards.
UNCAPPED = twins.TABLES | {"capped": {"dim": 3, "admit_after": 3}}


def open_saved(client, **options):
    job = twins.open_twin(client, "j", tables=UNCAPPED, **options)
    job.checkpoint()
    return job


def test_with_a_hundredth_of_the_rows_changed_it_writes_little_more_than_that(stored):
    _, client = stored(2)
    job = client.open_job("j", optimizer="adagrad", tables={"t": {"dim": 16}})
    churn(job, 0, 200_000, 50_000)
    whole = job.checkpoint()
    ids = np.random.default_rng(0).choice(200_000, 2000, replace=False)
    job.push(sparse={"t": (ids, np.ones((2000, 16)))})
    changes = job.checkpoint()
    assert changes.base_bytes == whole.bytes
    assert changes.bytes < 0.011 * whole.bytes
    assert job.checkpoint("tagged").base_bytes == 0


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_each_one_of_a_chain_is_the_job_and_a_recovery_goes_on_with_it(
    stored, twin, soak, durability
):
    cluster, client = stored(2)
    job = open_saved(client, durability=durability)
    draw, chained = random.Random(0), 0
    for first in range(0, 400 if soak else 24, 2):
        advance([job, twin], [first, first + 1])
        if first == 8:
            for one in (job, twin):
                one.extend(dense={"late": np.ones(2)}, tables={"added": {"dim": 2}})
                one.assign_rows("added", [5, 6], [[1, 2], [3, 4]])
        checkpoint = job.checkpoint()
        chained += checkpoint.base_bytes > 0
        if draw.random() < 0.3:
            twins.assert_same_jobs(client.open_checkpoint("j", checkpoint), twin)
        if first % 10 == 6:
            cluster.restart(draw.randrange(2))
            job = client.open_job("j")
    assert chained >= 8
    cluster.close()
    _, client = stored(3)
    twins.assert_same_jobs(client.open_job("j"), twin)


def test_its_folder_is_complete_after_all_earlier_ones_are_gone(stored, twin, tmp_path):
    _, client = stored(1)
    job = open_saved(client, checkpoints={"keep": 1})
    for turn in range(3):
        advance([job, twin], [turn])
        last = job.checkpoint()
    assert client.list_checkpoints("j") == [last]
    assert last.base_bytes > 0
    shutil.copytree(folder_of(tmp_path, last), tmp_path / "backup/jobs/k/checkpoints" / last.id)
    _, other = stored(2, tmp_path / "backup")
    twins.assert_same_jobs(other.open_job("k", from_checkpoint="latest"), twin)


def test_a_long_chain_is_compacted_in_the_background(stored, tmp_path):
    _, client = stored(1)
    job = open_saved(client)
    for _ in range(16):
        job.push({"w": np.ones(5)})
        last = job.checkpoint()
    assert len(list(folder_of(tmp_path, last).glob("*.safetensors"))) == 17
    eventually(lambda: client.list_checkpoints("j")[-1].base_bytes == 0)
    job.push({"w": np.ones(5)})
    assert len(list(folder_of(tmp_path, job.checkpoint()).glob("*.safetensors"))) == 2


@pytest.mark.parametrize("link", ["base-0.safetensors", "base-2.safetensors", "of-1.safetensors"])
def test_after_damage_to_any_link_the_log_brings_back_every_step(stored, twin, tmp_path, link):
    cluster, client = stored(1)
    job = open_saved(client, checkpoints={"keep": 2})
    advance([job, twin], [0])
    job.checkpoint()
    advance([job, twin], [1])
    job.checkpoint("whole")
    for turn in range(2, 5):
        advance([job, twin], [turn])
        last = job.checkpoint()
    advance([job, twin], [5])
    cluster.kill()
    [path] = folder_of(tmp_path, last).glob(f"*{link}")
    corrupt(path)
    cluster.restart()
    twins.assert_same_jobs(job, twin)
    [damaged] = [one for one in client.list_checkpoints("j") if one.id == last.id]
    assert f"{link}' is corrupt" in damaged.damage
    advance([job, twin], [6])
    twins.assert_same_jobs(client.open_checkpoint("j", job.checkpoint()), twin)


def corrupt(path):
    with path.open("r+b") as file:
        file.seek(-1, 2)
        file.write(bytes([path.read_bytes()[-1] ^ 1]))


def test_after_a_reader_has_met_damage_the_next_checkpoint_is_whole(stored, twin, tmp_path):
    _, client = stored(1)
    job = open_saved(client)
    advance([job, twin], [0])
    [base] = folder_of(tmp_path, job.checkpoint()).glob("*.base-0.*")
    corrupt(base)
    with pytest.raises(paramd.DataLossError):
        client.open_checkpoint("j").pull()
    advance([job, twin], [1])
    twins.assert_same_jobs(client.open_checkpoint("j", job.checkpoint()), twin)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_job_without_a_log_outlives_damage_to_its_base(stored, tmp_path, end):
    cluster, client = stored(1)
    job = client.open_job("j", optimizer="sgd", tables={"t": {"dim": 64}}, durability="checkpoint")
    churn(job, 0, 10_000, 10_000)
    for _ in range(6):
        churn(job, 0, 10, 10)
        last = job.checkpoint()
    churn(job, 0, 10, 10)
    corrupt(folder_of(tmp_path, last) / "shard-0-of-1.base-0.safetensors")
    cluster.close() if end == "stop" else cluster.kill()
    _, client = stored(1)
    step = client.open_job("j").step
    assert step == 8 if end == "stop" else 3 <= step < 7


def test_a_checkpoint_is_whole_if_the_files_of_the_last_have_been_removed(stored, twin, tmp_path):
    _, client = stored(1)
    job = open_saved(client)
    shutil.rmtree(folder_of(tmp_path, client.list_checkpoints("j")[-1]))
    advance([job, twin], [0])
    checkpoint = job.checkpoint()
    assert checkpoint.base_bytes == 0
    twins.assert_same_jobs(client.open_checkpoint("j", checkpoint), twin)


def test_the_log_stays_short_though_checkpoints_have_only_changes(stored, tmp_path):
    _, client = stored(1)
    job = client.open_job("j", optimizer="sgd", tables={"t": {"dim": 64}})
    churn(job, 0, 10_000, 10_000)
    gradient = (np.arange(500), normal(np.random.default_rng(0), 500, 64))
    for _ in range(12):
        for _ in range(20):
            job.push(sparse={"t": gradient})
        job.checkpoint()
    # 31 MB have been logged, and the model takes 2.8 MB.
    logs = tmp_path / "data/jobs/j"
    eventually(lambda: sum(path.stat().st_size for path in logs.rglob("*.log")) < 16e6)


def test_the_stored_fixture_opens_with_its_bases(stored, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/chained-format-3", tmp_path / "data")
    _, client = stored(1)
    [checkpoint] = client.list_checkpoints("j")
    assert checkpoint.base_bytes > 0
    expected = client.open_job("k", **CHAINED_JOB)
    list(chained_changes(expected))
    for source in (client.open_job("j"), client.open_checkpoint("j")):
        assert_same_arrays(source.pull(), expected.pull())
        assert held(source) == held(expected) != {}
