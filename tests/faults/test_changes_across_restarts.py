"""Readers of a job's changes, while shards and readers stop and come back."""

import numpy as np
import pytest
from support.copies import Copy, change_somehow, changing_job, ids_in
from support.proxy import Proxy
from support.tables import EVICTING_JOB, evolve

import paramd

WIDE = {"optimizer": {"type": "sgd", "lr": 1}, "tables": {"t": {"dim": 1024, "init": "zeros"}}}


def push_ones(job, ids):
    job.push(sparse={"t": (ids, np.ones((len(ids), 1024), np.float32))})


class FirstColumn(Copy):
    """For WIDE, whose rows fill several batches."""

    def _change(self, reset, dense, rows, deleted):
        rows = {table: (ids, values[:, 0]) for table, (ids, values) in rows.items()}
        super()._change(reset, dense, rows, deleted)

    def assert_equals(self, job):
        assert self.step == job.step
        pairs = (zip(ids.tolist(), rows[:, 0], strict=True) for ids, rows in job.scan_rows("t"))
        assert self.tables["t"] == dict(pair for batch in pairs for pair in batch)


@pytest.mark.parametrize("keys", [{}, {"cache_bytes": 1000}], ids=["in-memory", "on-disk"])
def test_a_cursor_lasts_through_crashes_of_a_job_with_a_log(stored, keys, soak):
    cluster, client = stored(2)
    job, rng = client.open_job("j", **changing_job(keys)), np.random.default_rng(0)
    often, seldom = Copy(), Copy()
    for turn in range(60 if soak else 5):
        for _ in range(6):
            change_somehow(job, rng)
            if rng.random() < 0.15:
                job.checkpoint()
        if turn:
            cluster.restart(*[(0,), (1,), (0, 1)][turn % 3])
        for copy in [often] + [seldom] * (turn % 4 == 0):
            assert copy.catch_up(job)[0].reset == (None if turn else "no_cursor")
            copy.assert_equals(job)


@pytest.mark.parametrize("shards", [3, 1])
def test_deltas_follow_a_checkpoint_and_an_orderly_stop(stored, tmp_path, shards):
    cluster, client = stored(3)
    job, copy = client.open_job("j", **EVICTING_JOB), Copy()
    evolve(job, range(3))
    job.checkpoint("base")
    evolve(job, range(3, 6))
    copy.apply_export(client.export("j", tmp_path / "0", checkpoint="base"), ["idle", "capped"])
    cluster.close()

    _, client = stored(shards)
    job = client.open_job("j")
    evolve(job, [6])
    delta = client.export("j", tmp_path / "1", since=tmp_path / "0")
    assert delta.reset == (None if shards == 3 else "too_old")
    copy.apply_export(delta, ["idle", "capped"])
    copy.assert_equals(job)


def test_a_cursor_that_a_recovery_has_undone_is_told_so(stored, tmp_path):
    cluster, client = stored(2)
    job = client.open_job("j", **EVICTING_JOB, durability="checkpoint")
    before, after = Copy(), Copy()
    evolve(job, range(3))
    before.catch_up(job)
    job.checkpoint()
    evolve(job, range(3, 5))
    after.catch_up(job)
    client.export("j", tmp_path / "lost")
    cluster.restart(1)
    # The job passes the same steps again, with other gradients.
    evolve(job, range(10, 14))
    for copy, reset in [(before, None), (after, "undone"), (after, None)]:
        assert copy.catch_up(job)[0].reset == reset
        copy.assert_equals(job)
    assert client.export("j", tmp_path / "next", since=tmp_path / "lost").reset == "undone"


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_a_reader_that_stopped_within_a_step_goes_on_from_its_cursor(stored, durability):
    cluster, client = stored(1)
    job, copy = client.open_job("j", **WIDE, durability=durability), FirstColumn()
    push_ones(job, [-1, -2])
    copy.catch_up(job)
    job.checkpoint()
    push_ones(job, range(3000))
    assert not copy.apply(next(job.changes(copy.cursor))).complete
    cluster.restart()
    # Without a log, the rows that the reader has just taken have never been.
    job.delete_rows("t", range(0, 3000 if durability == "log" else 2, 2))
    assert copy.catch_up(job)[0].reset == (None if durability == "log" else "undone")
    copy.assert_equals(job)


@pytest.mark.parametrize("dying", [0, 1])
def test_a_reader_goes_on_when_a_shard_dies_within_a_step(stored, dying):
    cluster, client = stored(2)
    job, copy = client.open_job("j", **WIDE), FirstColumn()
    push_ones(job, range(12_000))
    changes = job.changes()
    copy.apply(next(changes))
    cluster.restart(dying)
    job.delete_rows("t", range(0, 12_000, 2))
    push_ones(job, [1])
    rest = [copy.apply(change) for change in changes]
    assert "no_cursor" in [change.reset for change in rest]
    copy.assert_equals(job)


def test_readers_go_on_when_their_connection_breaks(stored):
    cluster, client = stored(1)
    job, copy = client.open_job("j", **WIDE, durability="checkpoint"), FirstColumn()
    push_ones(job, range(8000))
    with Proxy(cluster.address) as proxy:
        reader = paramd.connect(proxy.address).open_job("j", role="observer")
        changes, scan = reader.changes(), reader.scan_rows("t")
        copy.apply(next(changes))
        scanned = [next(scan)[0]]
        proxy.cut()
        scanned += [ids for ids, _ in scan]
        assert ids_in([copy.apply(change) for change in changes])[1] == []
    copy.assert_equals(job)
    assert sorted(np.concatenate(scanned)) == list(range(8000))


def test_a_follower_that_waits_outlasts_a_restart(stored):
    cluster, client = stored(2)
    job, copy = client.open_job("j", **EVICTING_JOB), Copy()
    evolve(job, range(2))
    changes = client.open_job("j", role="observer").changes(follow=True)
    copy.apply(next(changes))
    cluster.restart()
    evolve(job, [2])
    assert copy.apply(next(changes)).reset is None
    copy.assert_equals(job)


def test_without_room_for_a_copy_a_reader_is_refused_and_keeps_its_cursor(disk, stored, tmp_path):
    # So that the changes are too large to stay in memory.
    _, client = stored(2, flags=["--memory-limit=32MiB"])
    job, copy = client.open_job("j", **WIDE, durability="checkpoint"), FirstColumn()
    copy.catch_up(job)
    push_ones(job, range(5000))
    with disk.full("(deleted)"):  # How a file without a name shows.
        with pytest.raises(paramd.ResourceExhaustedError, match="No space left"):
            copy.catch_up(job)
        push_ones(job, [1])
        assert client.export("j", tmp_path / "0").cursor is None
    assert copy.catch_up(job)[0].reset is None
    copy.assert_equals(job)
    assert client.export("j", tmp_path / "1", since=tmp_path / "0").reset == "no_cursor"
