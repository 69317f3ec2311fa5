"""Admission, eviction, deletion and scans of table rows."""

import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.common import assert_same_bits, normal
from support.tables import churn, held

import paramd

EXTREME_IDS = [-(2**63), -1, 0, 1, 2**63 - 1]


def table(**keys):
    return {"t": {"dim": 2, "init": "zeros", **keys}}


def push(job, ids):
    job.push(sparse={"t": (ids, -np.ones((len(ids), 2)))})


def counts(job):
    """With the default optimizer, how many gradients each row has taken."""
    return {key: row[0] for key, row in held(job).items()}


def test_a_scan_gives_each_row_once(new_job):
    job = new_job(tables={"t": {"dim": 100}})
    ids = np.concatenate([EXTREME_IDS, np.arange(2, 9000)])
    rows = normal(np.random.default_rng(0), ids.size, 100)
    assert list(job.scan_rows("t")) == []
    job.assign_rows("t", ids, rows)
    batches = list(job.scan_rows("t"))
    found, values = map(np.concatenate, zip(*batches, strict=True))
    assert len(batches) > 1
    np.testing.assert_array_equal(np.sort(found), np.sort(ids))
    assert_same_bits(values[np.argsort(found)], rows[np.argsort(ids)])


def test_the_first_workers_initial_rows_win_and_bad_ones_replace_nothing(client):
    def open_with(ids, rows, **options):
        rows = {"t": (ids, rows)}
        return client.open_job("j", optimizer="sgd", tables=table(rows=9), rows=rows, **options)

    open_with([1, 2], [[1, 1], [2, 2]])
    for ids, rows in [([9], [[0, 0]]), ([1], [[0, 0, 0]]), ([1], [[0, np.nan]])]:
        with pytest.raises(paramd.InvalidArgumentError, match="table 't'"):
            open_with(ids, rows, if_exists="replace")
    assert counts(open_with([2, 3], [[7, 7], [7, 7]])) == {1: 1, 2: 2}


def test_a_deleted_row_starts_afresh(new_job):
    options = {"optimizer": {"type": "adan", "average": "ema"}, "tables": {"t": {"dim": 2}}}
    job, fresh = new_job(**options), new_job(**options)
    for _ in range(3):
        push(job, EXTREME_IDS)
    job.delete_rows("t", [*EXTREME_IDS[1:], 0, 77])
    assert list(held(job)) == EXTREME_IDS[:1]
    assert_same_bits(job.lookup("t", [0]), fresh.lookup("t", [0]))
    # Other ids take over the freed memory.
    for one in (job, fresh):
        push(one, [0, *range(100, 110)])
    for average in (False, True):
        ids = [0, *range(100, 110)]
        assert_same_bits(*(one.lookup("t", ids, average=average) for one in (job, fresh)))


def test_an_id_is_admitted_in_its_kth_step(new_job):
    job = new_job(tables=table(admit_after=3), mode={"accumulate": 2})
    for ids in ([1, 1, 2], [1, 2], [1], [3], [1], [2]):
        push(job, ids)
    assert counts(job) == {1: 1}
    assert job.describe().tables["t"].candidates == 2
    job.assign_rows("t", [3], [[5, 5]])
    job.delete_rows("t", [2])
    assert job.describe().tables["t"].candidates == 0
    for ids in ([2], [3]):
        push(job, ids)
    assert counts(job) == {1: 1, 3: 6}


def test_rows_and_candidates_are_evicted_when_idle(new_job):
    job = new_job(tables=table(max_idle_steps=2, admit_after=2))
    for ids in ([1, 2, 3], [1, 2], [1]):
        push(job, ids)
    assert counts(job) == {1: 2, 2: 1}
    job.lookup("t", [2])
    push(job, [3])
    assert counts(job) == {1: 2}
    job.push()
    status = job.describe().tables["t"]
    assert (status.rows, status.candidates, status.evicted_rows) == (0, 1, 2)


def test_a_frozen_table_does_not_grow_idle(new_job):
    job = new_job(tables=table(max_idle_steps=2), groups=[{"name": "g", "match": "t"}])
    push(job, [1])
    job.configure(group="g", frozen=True)
    for _ in range(5):
        push(job, [1])
    job.configure(group="g", frozen=False)
    job.push()
    assert counts(job) == {1: 1}


def test_a_table_is_frozen_for_a_step_whose_pushes_all_say_so(new_job):
    job = new_job(tables=table(max_idle_steps=2), mode={"type": "async", "accumulate": 2})
    push(job, [1])
    job.push(frozen_tables=["t"])
    for _ in range(6):
        job.push(sparse={"t": ([1, 2], np.ones((2, 2)))}, frozen_tables=["t", "t"])
    assert job.describe().tables["t"].rows == 1
    for frozen in (["t"], [], [], ["t"]):
        assert counts(job) == {1: 1}
        job.push(frozen_tables=frozen)
    assert counts(job) == {}
    for wrong, message in (
        (["u"], "unknown table 'u'"),
        ("t", "a list of names"),
        ([1], "be text"),
    ):
        with pytest.raises(paramd.Error, match=message):
            job.push(frozen_tables=wrong)
    assert job.step == 6


def test_a_frozen_table_outlasts_skipped_steps_and_a_replay(stored):
    cluster, client = stored()
    mode = {"type": "sync", "workers": 1}
    job = client.open_job("j", optimizer="sgd", tables=table(max_idle_steps=2), mode=mode)
    push(job, range(8))
    job.push(frozen_tables=["t"])
    for _ in range(3):
        job.skip()
    cluster.kill(1)
    cluster.restart(1)
    job.push(frozen_tables=["t"])
    assert (job.step, job.describe().tables["t"].rows) == (6, 8)


@pytest.mark.parametrize("seed", range(3))
def test_admission_and_idle_eviction_follow_a_model(new_job, seed):
    job = new_job(tables=table(admit_after=2, max_idle_steps=4))
    rng = np.random.default_rng(seed)
    seen, rows, last = {}, {}, {}
    for step in range(60):
        ids = np.unique(rng.integers(-400, 400, 150)).tolist()
        push(job, ids)
        for key in ids:
            last[key] = step
            seen[key] = seen.get(key, 0) + 1
            if seen[key] >= 2:
                rows[key] = rows.get(key, 0) + 1
        gone = [key for key in last if step - last[key] >= 4]
        deleted = rng.integers(-400, 400, 5).tolist()
        job.delete_rows("t", deleted)
        for key in gone + deleted:
            for known in (seen, rows, last):
                known.pop(key, None)
        assert counts(job) == rows


def test_a_cap_keeps_the_rows_written_last(new_job):
    job = new_job(tables=table(max_rows=600))
    for step in range(20):
        push(job, [-1, *range(100 * step, 100 * step + 100)])
        assert job.describe().tables["t"].rows <= 600
    rows = counts(job)
    assert len(rows) == 600
    assert rows[-1] == 20
    assert set(range(1600, 2000)) <= rows.keys() <= {-1, *range(1200, 2000)}
    job.push()  # Age counts in steps, so the last one's rows would tie with those assigned.
    job.assign_rows("t", np.arange(5000, 7000), np.ones((2000, 2)))
    assert len(counts(job)) == 600
    assert min(counts(job)) >= 5000


@pytest.mark.parametrize("admit_after", [1, 2])
@pytest.mark.parametrize(("size", "most"), [("64KiB", 65536), ("0.05 mb", 50000), (3e4, 30000)])
def test_a_byte_cap_counts_state_and_candidates(new_job, size, most, admit_after):
    job = new_job(optimizer="adan", tables=table(max_bytes=size, admit_after=admit_after))
    for step in range(30):
        push(job, np.arange(100 * step, 100 * step + 200))
        assert job.describe().tables["t"].memory_bytes <= most
    push(job, np.arange(-5000, 0))
    assert job.describe().tables["t"].memory_bytes > 0.95 * most


def test_a_row_costs_at_most_24_bytes_more_than_its_floats(new_job):
    job = new_job(optimizer="adam", tables=table(max_idle_steps=9))
    push(job, np.arange(1000))
    assert job.describe().tables["t"].memory_bytes <= 1000 * (3 * 2 * 4 + 24)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"admit_after": 0}, "'admit_after' must be"),
        ({"max_rows": -1}, "'max_rows' must be"),
        ({"max_idle_steps": 1.5}, "'max_idle_steps' must be"),
        ({"max_bytes": "8 gallons"}, "a size such as"),
        ({"max_bytes": "GiB"}, "a size such as"),
        ({"max_bytes": -1}, "a size such as"),
        ({"max_bytes": 10}, "one row takes 32 bytes"),
        ({"max_idle": 3}, "max_idle_steps"),
    ],
)
def test_a_bad_policy_is_explained(new_job, keys, complaint):
    with pytest.raises(paramd.InvalidArgumentError, match=complaint):
        new_job(tables=table(**keys))


def test_a_refused_deletion_changes_nothing(client, new_job):
    job = new_job(tables=table(rows=10))
    push(job, [1, 2, 3])
    with pytest.raises(paramd.InvalidArgumentError, match="10"):
        job.delete_rows("t", [1, 2, 3, 10])
    with pytest.raises(paramd.PermissionDeniedError):
        client.open_job(job.name, role="observer").delete_rows("t", [1])
    with pytest.raises(paramd.InvalidArgumentError, match="'u'"):
        next(job.scan_rows("u"))
    assert len(counts(job)) == 3


def test_a_row_deleted_under_an_open_step_comes_back(new_job):
    job = new_job(tables=table(), mode={"accumulate": 2})
    ids = np.arange(5000)
    job.assign_rows("t", ids, np.full((5000, 2), 9))
    push(job, ids)
    job.delete_rows("t", ids)
    push(job, ids + 5000)
    assert counts(job) == dict.fromkeys(range(10000), 1)


def test_scans_and_exports_of_a_churning_table_keep_its_lasting_rows(client, new_job, tmp_path):
    job = new_job(tables=table(max_idle_steps=2))
    lasting, stop = np.arange(-3000, 0), threading.Event()

    def keep_pushing():
        for step in range(10**6):
            push(job, np.concatenate([lasting, np.arange(3000) + 3000 * step]))
            if stop.is_set():
                return

    pusher = threading.Thread(target=keep_pushing)
    pusher.start()
    try:
        job.wait_for_step(1)
        for _ in range(5):
            rows = counts(job)
            assert min(rows.values()) >= 1
            client.export(job.name, tmp_path, overwrite=True)
            exported = load_file(tmp_path / "model.safetensors")["t.ids"]
            assert len(set(exported)) == len(exported)
            assert set(lasting) <= set(exported) & rows.keys()
    finally:
        stop.set()
        pusher.join()


@pytest.mark.measures_memory
def test_memory_stays_flat_while_ids_churn_through_a_capped_table():
    capacity, batch = 200_000, 10_000
    with paramd.LocalCluster() as cluster:

        def resident():
            return 4096 * int(Path(f"/proc/{cluster.pids[0]}/statm").read_text().split()[1])

        job = paramd.connect(cluster.address).open_job(
            "churn", optimizer="adam", tables={"t": {"dim": 32, "max_rows": capacity}}
        )
        empty, sizes = resident(), []
        for turnover in range(12):
            churn(job, turnover * capacity, capacity, batch)
            sizes.append(resident())
        print("MiB resident, empty and after each turnover:", [n >> 20 for n in [empty, *sizes]])
        assert job.describe().tables["t"].evicted_rows == 11 * capacity
        assert max(sizes[2:]) - sizes[1] < 0.1 * (sizes[1] - empty)


@pytest.mark.measures_memory
@pytest.mark.parametrize("write", ["push", "assign", "delete"])
def test_the_largest_write_of_narrow_rows_stays_within_the_memory_limit(write):
    with paramd.LocalCluster(flags=["--memory-limit=128MiB"]) as cluster:
        job = paramd.connect(cluster.address).open_job("j", optimizer="sgd", tables=table(dim=1))

        def is_taken(count):
            ids, rows = np.arange(count), np.ones((count, 1), np.float32)
            try:
                if write == "delete":
                    job.delete_rows("t", ids)
                else:
                    getattr(job, write)(sparse={"t": (ids, rows)})
            except paramd.ResourceExhaustedError:
                return False
            return True

        assert any(is_taken(int(16e6 * 0.8**i)) for i in range(15))
        status = Path(f"/proc/{cluster.pids[0]}/status").read_text()
        peak, code = (int(status.split(f"{key}:")[1].split()[0]) for key in ("VmHWM", "RssFile"))
        # The pages of the program and its libraries are not the job's, and can be dropped.
        assert peak - code < (128 + 3) * 1024, (peak, code)
