"""Tables that keep only some of their rows in memory."""

import contextlib
import random
import threading
from pathlib import Path

import numpy as np
import pytest
from support import states, twins
from support.common import assert_same_bits, eventually, memory_used, together
from support.tables import churn

import paramd
from paramd.local_cluster import server_program

SGD = {"type": "sgd", "lr": 1}
SMALL_LIMIT = ["--memory-limit=32MiB"]


def fill(job, first, count):
    """Makes every value of a row its id."""
    dim = job.describe().tables["t"].dim
    for start in range(first, first + count, 4000):
        ids = np.arange(start, min(start + 4000, first + count))
        job.push(sparse={"t": (ids, np.repeat(-ids[:, None], dim, 1))})


def assert_filled(source, count):
    ids, rows = states.rows_of(source, "t")
    np.testing.assert_array_equal(ids, np.arange(count))
    assert (rows == ids[:, None]).all()


def open_filled(client, count, name="j", **keys):
    job = client.open_job(name, optimizer=SGD, tables={"t": {"dim": 128, "init": "zeros", **keys}})
    fill(job, 0, count)
    return job


@pytest.mark.parametrize(("shards", "cache_bytes"), [(1, 1), (3, "80KiB")])
def test_every_result_has_the_bits_that_it_has_in_memory(stored, soak, shards, cache_bytes):
    cluster, client = stored(shards)
    on_disk = twins.open_twin(client, "disk", cache_bytes)
    in_memory = twins.open_twin(client, "memory")
    draw = random.Random(shards)
    for turn in range(600 if soak else 20):
        assert_same_bits(twins.change(on_disk, turn), twins.change(in_memory, turn))
        if draw.random() < 0.2:
            on_disk.checkpoint()
        if turn % 15 == 12:
            cluster.restart(draw.randrange(shards))
    assert sum(table.disk_rows for table in on_disk.describe().tables.values()) > 500
    twins.assert_same_jobs(on_disk, in_memory)
    twins.assert_same_jobs(client.open_checkpoint("disk", on_disk.checkpoint()), in_memory)


def test_a_simulated_gpu_spills_rows_but_stores_none_narrow(stored, monkeypatch):
    simulated = server_program().resolve().with_name("paramd_simulated")
    monkeypatch.setenv("PARAMD_SERVER", str(simulated))
    _, client = stored(1, flags=["--device=cuda"])
    with pytest.raises(paramd.FailedPreconditionError, match="GPU stores float32"):
        twins.open_twin(client, "narrow")
    tables = {name: table for name, table in twins.TABLES.items() if name != "narrow"}
    jobs = [twins.open_twin(client, f"j{cache}", cache, tables) for cache in (1, None)]
    for turn in range(4):
        assert_same_bits(*(twins.change(job, turn, tables) for job in jobs))
    assert jobs[0].describe().tables["plain"].disk_rows > 0
    twins.assert_same_jobs(*jobs)


@pytest.mark.measures_memory
def test_a_table_that_outgrows_the_limit_spills_by_itself_and_comes_back(stored):
    cluster, client = stored(1, flags=SMALL_LIMIT)
    job = open_filled(client, 150_000)
    job.checkpoint()
    fill(job, 150_000, 50_000)
    table = job.describe().tables["t"]
    assert (table.rows, table.disk_rows > 140_000) == (200_000, True)
    status = Path(f"/proc/{cluster.pids[0]}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) < (32 + 64) * 1024
    cluster.restart()
    assert_filled(job, 200_000)
    cluster.close()
    _, client = stored(2, flags=SMALL_LIMIT)
    assert_filled(client.open_job("j"), 200_000)


def test_rows_make_way_for_another_job_and_their_files_go_with_theirs(stored, tmp_path):
    _, client = stored(1, flags=SMALL_LIMIT)
    job = open_filled(client, 40_000)
    dense = client.open_job("dense", optimizer=SGD, dense={"w": np.zeros(2**21)})
    dense.push({"w": np.ones(2**21)})
    assert_filled(job, 40_000)
    assert list((tmp_path / "data/shard-0.rows").rglob("*.sst"))
    for name in ("j", "dense"):
        client.delete_job(name)
    eventually(lambda: not list((tmp_path / "data/shard-0.rows").iterdir()))
    eventually(lambda: memory_used(client) == 0)


def test_cache_bytes_bounds_the_memory_and_rows_in_use_stay_there(stored):
    _, client = stored(1)
    job = open_filled(client, 30_000, cache_bytes="4MiB")
    for first in range(0, 12_000, 200):
        job.lookup("t", np.concatenate([np.arange(-1000, 0) % 30_000, first + np.arange(200)]))
    table = job.describe().tables["t"]
    assert 3 * 2**20 < table.memory_bytes <= 4 * 2**20
    assert table.disk_reads < 12_000 + 2 * 1000


def test_workers_readers_and_checkpoints_share_a_table_on_disk(stored):
    _, client = stored(2)
    tables = {"t": {"dim": 16, "init": "zeros", "cache_bytes": "64KiB"}}
    jobs = [client.open_job("j", optimizer=SGD, tables=tables) for _ in range(4)]
    batches = np.random.default_rng(0).integers(5000, size=(3, 60, 300))
    done = threading.Event()

    def push(job, own):
        for ids in own:
            job.push(sparse={"t": (ids, -np.ones((300, 16)))})
            assert (job.lookup("t", ids) >= 1).all()
        done.set()

    def read():
        while not done.is_set():
            saved = client.open_checkpoint("j", jobs[3].checkpoint())
            assert states.rows_of(saved, "t")[1][:, 0].sum() == 300 * saved.step
            ids, rows = states.rows_of(jobs[3], "t")
            assert len(set(ids)) == len(ids)
            assert (rows == rows[:, :1]).all()

    together(read, *(lambda i=i: push(jobs[i], batches[i]) for i in range(3)))
    np.testing.assert_array_equal(
        jobs[0].lookup("t", np.arange(5000))[:, 0], np.bincount(batches.ravel(), minlength=5000)
    )


def test_an_id_is_never_both_evicted_and_admitted_twice_by_racing_pushes(stored, soak):
    _, client = stored(1)
    tables = {"t": {"dim": 2, "admit_after": 3, "max_rows": 40, "cache_bytes": 1}}
    jobs = [client.open_job("j", optimizer=SGD, tables=tables) for _ in range(6)]

    def push(rank):
        for ids in np.random.default_rng(rank).integers(120, size=(3000 if soak else 200, 30)):
            jobs[rank].push(sparse={"t": (ids, np.ones((30, 2)))})

    together(*(lambda rank=rank: push(rank) for rank in range(6)))
    twins.assert_same_jobs(client.open_checkpoint("j", jobs[0].checkpoint()), jobs[0])


@pytest.mark.parametrize("mebibytes", [13, 13.6])
def test_a_table_beside_a_tensor_that_nearly_fills_the_shard_grows_and_comes_back(
    stored, mebibytes
):
    cluster, client = stored(1, flags=SMALL_LIMIT)
    job = open_filled(client, 8000)
    job.extend(dense={"w": np.zeros(int(mebibytes * 2**18))})
    job.checkpoint()
    fill(job, 8000, 10)
    cluster.restart()
    ids = np.arange(8010)
    assert (job.lookup("t", ids)[:, 0] == ids).all()


def test_a_deleted_job_frees_the_disk_also_beside_one_that_stays(stored, tmp_path):
    _, client = stored(1, flags=SMALL_LIMIT)
    small = open_filled(client, 2000, name="small", cache_bytes=1)
    open_filled(client, 60_000, cache_bytes=1)
    client.delete_job("j")
    rows = tmp_path / "data/shard-0.rows"
    eventually(lambda: sum(path.stat().st_size for path in rows.rglob("*.sst")) < 8 * 2**20)
    assert_filled(small, 2000)


@pytest.mark.parametrize("shortage", ["writes fail", "no room to compact"])
def test_a_full_disk_refuses_pushes_with_its_cause_and_loses_nothing(disk, stored, shortage):
    _, client = stored(1, flags=SMALL_LIMIT)
    tables = {"t": {"dim": 128, "init": "zeros", "cache_bytes": "1MiB"}}
    job, count = client.open_job("j", optimizer=SGD, tables=tables, durability="checkpoint"), 8000
    fill(job, 0, count)
    hasty = client._with_timeout(3).open_job("j")
    with disk.full("shard-0.rows") if shortage == "writes fail" else disk.free(2**20):
        for _ in range(100):
            try:
                fill(hasty, count, 1000)
            except paramd.UnavailableError as error:
                refusal = str(error)
                break
            count += 1000
        assert "table 't' cannot use its disk" in refusal
        assert "No space left" in refusal
        assert hasty.resolve() is None
        assert (job.lookup("t", np.arange(count))[:, 0] == np.arange(count)).all()
    fill(job, count, 20_000)
    assert_filled(job, count + 20_000)


@pytest.mark.parametrize("harm", ["overwritten", "cut short"])
def test_damaged_rows_on_disk_are_rebuilt_from_the_checkpoint_and_log(stored, tmp_path, harm):
    _, client = stored(1, flags=SMALL_LIMIT)
    job = open_filled(client, 20_000, cache_bytes="1MiB")
    files = list((tmp_path / "data/shard-0.rows").rglob("*.sst"))
    assert files
    for path in files:
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            file.write(bytes(path.stat().st_size)) if harm == "overwritten" else file.truncate(9)
    ids = np.arange(20_000)
    assert (job.lookup("t", ids)[:, 0] == ids).all()
    fill(job, 20_000, 1000)
    assert_filled(job, 21_000)


def test_without_a_data_folder_cache_bytes_is_refused(new_job):
    with pytest.raises(paramd.FailedPreconditionError, match="needs a data folder"):
        new_job(tables={"t": {"dim": 2, "cache_bytes": "1MiB"}})


@pytest.mark.parametrize("removal", ["deletion", "eviction"])
def test_the_memory_of_removed_rows_goes_back_to_the_shard(removal):
    with paramd.LocalCluster(flags=SMALL_LIMIT) as cluster:
        client = paramd.connect(cluster.address)
        tables = {"t": {"dim": 128, "max_idle_steps": 20}}
        job = client.open_job("j", optimizer=SGD, tables=tables)
        churn(job, 0, 40_000, 4000)
        kept = np.arange(0, 40_000, 100)
        before = job.lookup("t", kept)
        if removal == "deletion":
            job.delete_rows("t", np.setdiff1d(np.arange(40_000), kept))
        for _ in range(20 if removal == "eviction" else 0):
            job.push(sparse={"t": (kept, np.zeros((400, 128)))})
        assert memory_used(client) < 2**20
        assert_same_bits(job.lookup("t", kept), before)
        assert_filled(open_filled(client, 40_000, name="other"), 40_000)
