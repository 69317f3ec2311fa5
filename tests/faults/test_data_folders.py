"""Shards with a disk each, and shards that were started wrongly."""

import contextlib
import itertools
import shutil
import signal

import pytest
from support.common import ROOT, eventually, reserved_address, run_paramd, serving
from support.recipes import assert_same_weights, rich_job, train, weights

import paramd


class Shards:
    def __init__(self, stack, folder, count):
        self._stack, self._folder = stack, folder
        self.addresses = [stack.enter_context(reserved_address()) for _ in range(count)]
        self.processes = {}

    def flags(self, shard, disk=None):
        folder = self._folder / f"disk-{shard if disk is None else disk}"
        return [f"--peers={','.join(self.addresses)}", f"--shard={shard}", f"--data-dir={folder}"]

    def start(self, *shards):
        for shard in shards:
            self.processes[shard] = self._stack.enter_context(serving(*self.flags(shard)))
        return self

    def connect(self, timeout=30):
        return paramd.connect(self.addresses[0], timeout=timeout)

    def stop(self, *shards):
        for shard in shards:
            self.processes[shard].send_signal(signal.SIGTERM)
        assert [self.processes[shard].wait(30) for shard in shards] == [0] * len(shards)


@pytest.fixture
def shards(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda count: Shards(stack, tmp_path, count)


def spread_checkpoints(folder, old_count, new_count):
    """As docs/reliability.md says."""
    for old, new in itertools.product(range(old_count), range(new_count)):
        for source in (folder / f"disk-{old}").rglob("*.safetensors"):
            target = folder / f"disk-{new}" / source.relative_to(folder / f"disk-{old}")
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                shutil.copy(source, target)


def refusal(*flags):
    ended = run_paramd("serve", *flags)
    assert ended.returncode == 1
    return ended.stderr.splitlines()[-1]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_shards_start_in_any_order(shards, order):
    cluster = shards(3).start(*order)
    train(cluster.connect().open_job("j", **rich_job(1000)), range(2))
    cluster.stop(0, 1, 2)
    assert cluster.start(*order).connect().open_job("j").step == 2


def test_another_number_of_disks_needs_the_files_of_all(shards, tmp_path):
    two = shards(2).start(0, 1)
    job = two.connect().open_job("j", **rich_job())
    train(job, range(3))
    expected = weights(job)
    two.stop(0, 1)

    three = shards(3).start(0, 1, 2)
    three.connect()
    with pytest.raises(paramd.UnavailableError, match="start the old shards with --cluster"):
        three.connect(timeout=1).open_job("j")
    three.stop(0, 1, 2)
    spread_checkpoints(tmp_path, 2, 3)
    assert_same_weights(weights(three.start(0, 1, 2).connect().open_job("j")), expected)

    # A second change must not bring back what the first one copied.
    job = three.connect().open_job("j", **rich_job(), if_exists="replace")
    train(job, range(5))
    expected = weights(job)
    three.stop(0, 1, 2)
    spread_checkpoints(tmp_path, 3, 2)
    assert_same_weights(weights(two.start(0, 1).connect().open_job("j")), expected)


def test_a_shard_that_was_away_frees_the_files_of_a_deleted_job(shards, tmp_path):
    cluster = shards(2).start(0, 1)
    client = cluster.connect()
    with client.open_job("j", **rich_job()) as job:
        train(job, range(1))
        job.checkpoint()
    cluster.stop(1)
    client.delete_job("j")
    cluster.stop(0)
    assert list(tmp_path.glob("disk-1/**/*.log"))
    cluster.start(0, 1)
    eventually(lambda: not any(path.is_file() for path in tmp_path.glob("disk-*/jobs/**/*")))


def test_a_shard_on_the_wrong_folder_is_refused_with_the_reason(shards, tmp_path):
    cluster = shards(3).start(0, 1, 2)
    job = cluster.connect().open_job("j", **rich_job(1000))
    train(job, range(2))
    cluster.stop(1, 2)
    assert "its data folder is that of shard 2" in refusal(*cluster.flags(1, disk=2))
    assert "is empty, but the cluster has jobs" in refusal(*cluster.flags(1, disk=9))
    assert "give that to all or to none" in refusal(*cluster.flags(1)[:2])
    paramd.LocalCluster(2, tmp_path / "disk-8").close()
    assert "belongs to another cluster" in refusal(*cluster.flags(1, disk=8))
    cluster.stop(0)
    assert "is the data folder of shard 1, not of shard 0" in refusal(*cluster.flags(0, disk=1))
    cluster.start(0, 1, 2)
    assert job.step == 2


def test_two_servers_cannot_share_one_shards_folder(stored, tmp_path):
    stored(1)
    with reserved_address() as address:
        flags = [f"--listen={address}", f"--data-dir={tmp_path / 'data'}"]
        assert "another server uses" in refusal(*flags)
        (tmp_path / "file").touch()
        assert "cannot make the folder" in refusal(flags[0], f"--data-dir={tmp_path / 'file'}")


def test_a_second_shard_of_one_number_is_refused(soak):
    if not soak:
        pytest.skip("it waits to see whether the first is dead")
    with paramd.LocalCluster(2) as cluster, reserved_address() as address:
        paramd.connect(cluster.address)
        flags = [f"--peers={','.join(cluster.addresses)}", "--shard=1", f"--listen={address}"]
        assert "another process is connected as shard 1" in refusal(*flags)


def test_a_worker_of_the_old_shard_count_is_told_to_connect_again(shards, tmp_path):
    cluster = shards(2).start(0, 1)
    job = cluster.connect().open_job("j", optimizer={"lr": 1})
    cluster.stop(0, 1)
    shutil.copytree(tmp_path / "disk-1/jobs", tmp_path / "disk-0/jobs", dirs_exist_ok=True)
    del cluster.addresses[1]
    cluster.start(0)
    with pytest.raises(paramd.FailedPreconditionError, match="had 2 shards and now has 1"):
        job.advance_to(1)


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda path: path.name
)
def test_data_of_every_format_still_opens(stored, clients, tmp_path, fixture):
    """tests/fixtures/make.py wrote it: three steps in a checkpoint, and two more in the log."""
    shutil.copytree(fixture, tmp_path / "data")
    _, client = stored(2)
    job = client.open_job("j", rank=0)
    assert (job.step, job.bookmark, client.open_checkpoint("j", "three").step) == (5, b"mark", 3)
    fresh = clients[1].open_job("j", **rich_job(200))
    train(fresh, range(5))
    for one in (job, fresh):
        train(one, range(5, 8))
    assert job.learning_rate() == fresh.learning_rate()
    # Another processor may have written it, so the last bits can differ.
    for key, values in weights(fresh).items():
        assert weights(job)[key] == pytest.approx(values, rel=5e-5, abs=1e-5)


def test_data_of_a_later_format_is_left_alone(tmp_path):
    (tmp_path / "shard-0.json").write_text(
        '{"format": 9, "xxh64": "0401a18bba8a87e5", "content": {}}\n'
    )
    with pytest.raises(paramd.UnavailableError, match=r"has format 9, .* use a newer release"):
        paramd.LocalCluster(1, tmp_path)
