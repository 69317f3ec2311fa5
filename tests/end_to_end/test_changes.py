"""A job's changes, read by `job.changes` and exported as deltas."""

import json
import subprocess
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from support.common import SPANNING, assert_same_bits, memory_used, run_paramd, together
from support.copies import Copy, change_somehow, changing_job, ids_in
from support.recipes import rich_job, train
from support.stock_client import StockWorker
from support.tables import churn

import paramd

TABLE = {"t": {"dim": 2, "init": "zeros"}}


def push_ones(job, ids, dim=2):
    return job.push(sparse={"t": (ids, np.ones((len(ids), dim), np.float32))})


def test_first_all_of_the_job_comes_and_then_only_what_has_changed(new_job):
    buffers = {"odd": np.int8([1, 2, 3]), "wide": np.complex128([1j]), "none": np.zeros(0, bool)}
    job = new_job(dense={"w": np.zeros(SPANNING), "still": 1.0}, buffers=buffers, tables=TABLE)
    push_ones(job, range(100))
    copy = Copy()
    assert copy.catch_up(job)[0].reset == "no_cursor"
    copy.assert_equals(job)

    [nothing] = copy.catch_up(job)
    assert (nothing.reset, nothing.dense, nothing.rows, nothing.deleted) == (None, {}, {}, {})

    push_ones(job, [5, 200, 201])
    job.push({"w": np.arange(SPANNING)})
    job.assign_rows("t", [6], [[7, 7]])
    job.delete_rows("t", [7, 8, 201])
    push_ones(job, [8])
    [change] = copy.catch_up(job)
    assert (change.reset, list(change.dense)) == (None, ["w"])
    assert ids_in([change]) == ([5, 6, 8, 200], [7, 201])
    copy.assert_equals(job)


@pytest.mark.parametrize("keys", [{}, {"dtype": "bfloat16"}], ids=["float32", "bfloat16"])
def test_copies_agree_with_the_job_after_any_kind_of_change(client, new_job, tmp_path, keys, soak):
    for seed in range(20 if soak else 1):
        job, rng = new_job(**changing_job(keys)), np.random.default_rng(seed)
        often, seldom, exported = Copy(), Copy(), Copy()
        for turn in range(40):
            change_somehow(job, rng)
            for copy in [often] + [seldom] * (turn % 8 == 0):
                assert copy.catch_up(job)[0].reset == (None if turn else "no_cursor")
                copy.assert_equals(job)
            if turn % 5 == 0:
                delta = client.export(job.name, tmp_path, since=exported.cursor, overwrite=True)
                assert delta.reset is None
                exported.apply_export(delta, job.describe().tables)
                exported.assert_equals(job)


def test_averages_and_a_narrow_pull_type(clients):
    job = clients[3].open_job("j", **rich_job(1000))
    narrow = clients[3].open_job("j", role="observer", pull_dtype="bfloat16")
    averages, rounded = Copy(), Copy()
    for step in range(3):
        train(job, [step])
        averages.catch_up(job, average=True)
        rounded.catch_up(narrow)
    for name, values in job.pull(average=True).items():
        assert_same_bits(averages.dense[name], values)
    for table, rows in averages.tables.items():
        assert job.lookup(table, list(rows), average=True).tolist() == list(rows.values())
    rounded.assert_equals(narrow)
    assert (rounded.dense["w"] == job.pull()["w"].astype(ml_dtypes.bfloat16)).all()


def test_a_follower_sees_whole_steps_of_a_job_that_trains(client, new_job):
    """Step s takes 1 from all weights, and makes row s. A row lasts for three steps."""
    job = new_job(dense={"w": np.zeros(SPANNING)}, tables={"t": TABLE["t"] | {"max_idle_steps": 3}})
    done, copy, steps = threading.Event(), Copy(), set()

    def train_on():
        ones, step = np.ones(SPANNING, np.float32), 0
        while not done.is_set():
            step = job.push({"w": ones}, {"t": ([step + 1], [[1, 1]])}).step

    def follow():
        try:
            for change in client.open_job(job.name, role="observer").changes(follow=True):
                if copy.apply(change).complete:
                    assert (copy.dense["w"] == -copy.step).all()
                    assert sorted(copy.tables["t"]) == list(range(1, copy.step + 1))[-3:]
                    steps.add(copy.step)
                if len(steps) == 8:
                    return
        finally:
            done.set()

    together(train_on, follow)
    assert len(steps) == 8


def test_closing_its_job_ends_a_follower_that_waits(new_job):
    job = new_job(tables=TABLE)
    changes = job.changes(follow=True)
    assert next(changes).complete
    threading.Timer(0.1, job.close).start()
    with pytest.raises(paramd.FailedPreconditionError, match="is closed"):
        next(changes)


def test_a_reader_that_stalls_holds_up_nothing_and_still_gets_its_step(stored):
    _, client = stored(2)
    tables = {"t": {"dim": 256, "init": "zeros"}}
    job = client.open_job(
        "j", optimizer={"type": "sgd", "lr": 1}, tables=tables, durability="checkpoint"
    )
    ids = np.arange(40_000)
    push_ones(job, ids, 256)
    before = memory_used(client)

    changes = job.changes()
    batches = [next(changes)]
    for _ in range(3):
        push_ones(job, ids, 256)
    job.delete_rows("t", ids[:10])
    # The table has 40 MiB.
    assert memory_used(client) < before + 8 * 2**20
    batches += changes
    assert [batch.cursor is None for batch in batches[-2:]] == [True, False]
    assert ids_in(batches) == (ids.tolist(), [])
    for batch in batches:
        rows = batch.rows["t"][1] if batch.rows else np.empty(0)
        assert batch.step == 1
        assert (rows == -1).all()
        assert rows.nbytes < 6 * 2**20


READER = """
import re, sys, paramd

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

client = paramd.connect(sys.argv[1])
job = client.open_job("j", role="observer")
before = peak()
scanned = sum(len(ids) for ids, _ in job.scan_rows("t"))
changed = sum(len(ids) for change in job.changes() for ids, _ in change.rows.values())
print(scanned, changed, client.export("j", sys.argv[2]).bytes // 12, peak() - before)
"""


@pytest.mark.measures_memory
def test_a_reader_needs_memory_for_a_batch_and_not_for_all_ids(stored, tmp_path, soak):
    count = 30_000_000 if soak else 6_000_000
    cluster, client = stored(1)
    job = client.open_job("j", optimizer="sgd", tables={"t": {"dim": 1}}, durability="checkpoint")
    churn(job, 0, count, 500_000)
    command = [sys.executable, "-c", READER, cluster.address, tmp_path / "export"]
    *counts, grown = map(int, subprocess.check_output(command, timeout=200).split())
    print(f"the reader of {count} rows grew by {grown / 2**20:.0f} MiB")
    assert counts == [count] * 3
    assert grown < 6_000_000 * 8
    client.delete_job("j")


def test_a_cursor_that_is_too_old_is_told_so_and_gets_all_of_the_job(tmp_path, caplog):
    with paramd.LocalCluster(flags=["--memory-limit=64MiB"]) as cluster:
        client = paramd.connect(cluster.address)
        job = client.open_job("j", optimizer="sgd", tables={"t": {"dim": 1, "max_rows": 1000}})
        old, recent = Copy(), Copy()
        churn(job, 0, 1000, 1000)
        old.catch_up(job)
        client.export("j", tmp_path / "old")
        churn(job, 1000, 400_000, 20_000)
        recent.catch_up(job)
        churn(job, -500, 500, 500)
        for copy, reset in [(old, "too_old"), (recent, None)]:
            assert copy.catch_up(job)[0].reset == reset
            copy.assert_equals(job)

        exported = client.export("j", tmp_path / "new", since=tmp_path / "old")
        assert (exported.reset, exported.since) == ("too_old", None)
        assert "in place of its changes, because the shards no longer remember" in caplog.text
        old.apply_export(exported, ["t"])
        old.assert_equals(job)


def test_a_follower_goes_on_with_a_job_that_replaces_its_own(client, new_job):
    job, copy = new_job(dense={"w": [1.0]}, tables=TABLE), Copy()
    push_ones(job, [1, 2])
    changes = client.open_job(job.name, role="observer").changes(follow=True)
    first = copy.apply(next(changes))
    job = client.open_job(job.name, optimizer="sgd", tables=TABLE, if_exists="replace")
    push_ones(job, [3])
    assert copy.apply(next(changes)).reset == "replaced"
    copy.assert_equals(job)
    assert next(new_job(tables=TABLE).changes(first.cursor)).reset == "replaced"

    client.delete_job(job.name)
    with pytest.raises(paramd.NotFoundError):
        next(changes)


def test_a_reader_waits_for_the_initial_values_of_a_job_that_replaces_its_own(clients):
    changes = clients[1].open_job("j", optimizer="sgd", tables=TABLE).changes()
    spec = {"optimizer": {"type": "sgd"}, "tensors": [{"name": "w", "shape": [1]}]}
    options = {"spec": spec, "has_initial_values": True, "if_exists": "IF_EXISTS_REPLACE"}
    worker = StockWorker(clients[1].address, "j", **options)

    def send_late():
        time.sleep(0.2)
        worker.write("w", np.float32([7]), assign={"initial": True})

    assert together(lambda: next(changes), send_late)[0].dense["w"] == 7


def test_what_is_no_cursor_is_refused(new_job):
    job = new_job(tables=TABLE)
    cursor = next(job.changes()).cursor
    assert next(job.changes(f"{cursor}\n")).reset is None
    for wrong in ["yesterday", "é", " ", f"{cursor} x", cursor[:5], 5, b"x"]:
        with pytest.raises(paramd.InvalidArgumentError, match=r"cursor|since"):
            next(job.changes(wrong))
    with pytest.raises(paramd.Error, match="keeps no average"):
        next(job.changes(average=True))


def test_the_command_exports_the_changes_since_an_export_or_a_cursor(clients, tmp_path):
    client = clients[3]
    job = client.open_job("j", optimizer="sgd", dense={"w": np.ones(99)}, tables=TABLE)
    push_ones(job, range(1000))

    def export(name, *arguments):
        return run_paramd("export", "j", tmp_path / name, "--address", client.address, *arguments)

    whole = json.loads(export("0", "--json").stdout)
    assert (whole["since"], whole["reset"]) == (None, None)
    assert json.loads(export("none", "--since", tmp_path / "0", "--json").stdout)["bytes"] == 0
    push_ones(job, [1, 2])
    job.delete_rows("t", [3])
    for name, since in [("1", tmp_path / "0"), ("2", whole["cursor"])]:
        delta = json.loads(export(name, "--since", since, "--json").stdout)
        assert (delta["since"], delta["step"], delta["bytes"]) == (whole["cursor"], 2, 2 * 16 + 8)
    assert "exported the changes up to step 2" in export("3", "--since", tmp_path / "1").stdout
    assert ids_in(list(job.changes(whole["cursor"]))) == ([1, 2], [3])

    for name, arguments, complaint in [
        ("x", ["--since", ""], "must not be empty"),
        ("x", ["--since", tmp_path / "typo"], "no export lies at"),
        ("x", ["--since", tmp_path / "typo.safetensors"], "No such file"),
        ("x", ["--since", tmp_path / "0", "--checkpoint=latest"], "cannot go with a checkpoint"),
        ("x", ["--since", tmp_path / "0", "--dtype=int8"], "cannot be in int8"),
        ("x", ["--since", tmp_path / "0", "--average"], "exported without 'average'"),
        ("0", ["--since", tmp_path / "0", "--overwrite"], "which they build on"),
    ]:
        refused = export(name, *arguments)
        assert refused.returncode != 0
        assert complaint in refused.stderr
    assert not (tmp_path / "x").exists()
    with pytest.raises(paramd.InvalidArgumentError, match="is a delta"):
        client.open_job("copy", optimizer="sgd", from_weights=tmp_path / "1")
