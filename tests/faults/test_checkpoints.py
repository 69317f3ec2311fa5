"""Taking, keeping, reading and starting from checkpoints."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.common import assert_matches, eventually, run_paramd, together
from support.crew import COUNTING
from support.recipes import assert_same_weights, rich_job, train, weights, wide_rows_job

import paramd

SMALL = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": [0.0]}}


def steps_of(client, job="j"):
    return [checkpoint.step for checkpoint in client.list_checkpoints(job)]


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (2, 2)])
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(stored, clients, before, after):
    cluster, client = stored(before)
    train(client.open_job("j", **rich_job()), range(6))
    cluster.close()

    _, client = stored(after)
    resumed = client.open_job("j", **rich_job())
    assert (resumed.created, resumed.step) == (False, 6)
    train(resumed, range(6, 14))
    whole = clients[1].open_job("j", **rich_job())
    train(whole, range(14))
    assert_same_weights(weights(resumed), weights(whole))
    assert resumed.learning_rate() == 0.01 / 8
    assert (resumed.learning_rates(0, 20) == whole.learning_rates(0, 20)).all()
    assert resumed.describe().metrics == whole.describe().metrics


def test_norms_that_span_shards_keep_their_state_on_another_count(stored, clients):
    cluster, client = stored(4)
    train(client.open_job("j", **wide_rows_job()), range(3))
    cluster.close()
    resumed, whole = stored(2)[1].open_job("j"), clients[1].open_job("j", **wide_rows_job())
    train(resumed, range(3, 6))
    train(whole, range(6))
    for key, values in weights(whole, averages=False).items():
        assert_matches(weights(resumed, averages=False)[key], values)


def test_a_checkpoint_taken_while_rows_are_inserted_is_exactly_one_step(stored, clients, soak):
    recipe = {
        "optimizer": {"type": "adam", "lr": 0.1},
        "dense": {"w": np.zeros(10**6)},
        "tables": {"t": {"dim": 64}},
    }

    def push(job, step):
        ids = np.concatenate([np.arange(step * 500, step * 500 + 500), np.arange(0, step * 500, 7)])
        gradient = np.float32(1 + step % 3)
        job.push({"w": np.full(10**6, gradient)}, {"t": (ids, np.full((ids.size, 64), gradient))})

    _, client = stored()
    job = client.open_job("j", **recipe)
    done = threading.Event()

    def keep_pushing():
        for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            push(job, step)

    def take_some():
        try:
            taken = []
            for number in range(20 if soak else 3):
                job.wait_for_step(job.step + 10)
                taken.append(job.checkpoint(f"at-{number}"))
            return taken
        finally:
            done.set()

    _, taken = together(keep_pushing, take_some)
    serial = clients[1].open_job("j", **recipe)
    for checkpoint in taken:
        # One more step shows the moments and the counts too.
        restored = client.open_job("copy", from_checkpoint=checkpoint, if_exists="replace")
        assert restored.describe().tables["t"].rows == checkpoint.step * 500
        push(restored, checkpoint.step)
        for step in range(serial.step, checkpoint.step + 1):
            push(serial, step)
        ids = np.arange(serial.step * 500)
        assert (restored.lookup("t", ids) == serial.lookup("t", ids)).all()
        assert (restored.pull()["w"] == serial.pull()["w"]).all()


def test_training_goes_on_while_the_disk_is_slow(disk, stored):
    _, client = stored()
    job = client.open_job("j", **rich_job())
    train(job, range(2))
    expected = weights(job)
    with ThreadPoolExecutor() as pool:
        with disk.held(".safetensors"):
            taking = pool.submit(job.checkpoint)
            eventually(lambda: len(list(disk.path.rglob("*.tmp"))) == 2)
            assert train(job, range(2, 6)).step == 6
            job.assign({"mask": [1, 1]}, {"users": (range(100), np.ones((100, 5)))})
            assert steps_of(client) == []
        assert taking.result().step == 2
    assert_same_weights(weights(client.open_checkpoint("j")), expected)


def test_steps_wait_when_the_memory_for_copies_is_spent(disk, stored):
    _, client = stored(1, flags=["--memory-limit=64MiB"])
    ones = {"w": np.ones(5 * 2**20, np.float32)}
    job = client.open_job("j", optimizer={"type": "sgd", "lr": 1}, dense=ones)
    with ThreadPoolExecutor() as pool:
        with disk.held(".safetensors"):
            taking = pool.submit(job.checkpoint)
            eventually(lambda: list(disk.path.rglob("*.tmp")))
            pushing = pool.submit(job.push_pull, ones)
            with pytest.raises(TimeoutError):
                pushing.result(0.5)
            assert client.describe_shards()[0].memory_used_bytes <= 64 * 2**20
        assert not pushing.result().weights["w"].any()
        taking.result()
    assert client.open_checkpoint("j").pull()["w"].all()


def test_a_full_disk_fails_the_checkpoint_and_not_the_training(disk, stored):
    _, client = stored()
    job = client.open_job("j", **rich_job())
    first = job.checkpoint()
    train(job, range(1))
    for paths in ("shard-1-of-2", "manifest"):
        with disk.full(paths), pytest.raises(paramd.ResourceExhaustedError, match="No space left"):
            job.checkpoint()
    assert train(job, range(1, 3)).step == 3
    eventually(lambda: [path.name for path in disk.path.glob("jobs/j/checkpoints/*")] == [first.id])
    assert job.checkpoint().step == 3


def test_the_newest_and_the_tagged_are_kept(stored, tmp_path):
    _, client = stored()
    job = client.open_job("j", **SMALL, checkpoints={"keep": 2})
    for step in range(1, 6):
        job.push({"w": [1]})
        taken = job.checkpoint("best" if step == 2 else None)
    assert job.checkpoint() == taken
    assert steps_of(client) == [2, 4, 5]
    eventually(lambda: len(list(tmp_path.rglob("*.safetensors"))) == 6)

    with pytest.raises(paramd.FailedPreconditionError, match="would resume from"):
        client.delete_checkpoint("j", 5)
    client.delete_job("j")
    assert client.open_checkpoint("j", "best").pull()["w"] == [-2]
    client.delete_checkpoint("j", "best")
    eventually(lambda: not list(tmp_path.rglob("*.safetensors")))


def test_checkpoints_every_so_many_steps_or_seconds(stored):
    _, client = stored()
    by_steps = client.open_job("j", **SMALL, checkpoints={"every_steps": 5})
    for step in (5, 10):
        for _ in range(5):
            by_steps.push({"w": [1]})
        eventually(lambda step=step: step in steps_of(client))
    by_steps.push({"w": [1]})
    by_time = client.open_job("k", **SMALL, checkpoints={"every_seconds": 0.1})
    by_time.push({"w": [1]})
    eventually(lambda: 1 in steps_of(client, "k"))
    assert steps_of(client) == [5, 10]


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_an_evaluator_reads_one_fixed_step_on_any_count(stored, shards):
    cluster, client = stored(2)
    job = client.open_job("j", **rich_job())
    train(job, range(3))
    expected = weights(job)
    job.checkpoint("three")
    train(job, range(3, 5))
    cluster.close()

    _, client = stored(shards)
    for which in ("three", 3, client.list_checkpoints("j")[0]):
        assert_same_weights(weights(client.open_checkpoint("j", which)), expected)
    assert client.open_checkpoint("j").step == 5
    rows = client.open_checkpoint("j", 3).lookup("users", [[7, 7]])
    assert (rows == expected["users", False][57]).all()
    with pytest.raises(paramd.NotFoundError, match="did you mean 'three'"):
        client.open_checkpoint("j", "thre")
    with pytest.raises(paramd.InvalidArgumentError, match="unknown tensor 'v'"):
        client.open_checkpoint("j").pull("v")


def test_a_job_starts_from_a_checkpoint_with_other_settings(stored):
    cluster, client = stored()
    job = client.open_job("j", **SMALL | {"optimizer": {"type": "sgd", "lr": 1, "momentum": 0.5}})
    job.push({"w": [1]})
    job.checkpoint("one")
    job.push({"w": [100]})

    tuned = {"optimizer": {"type": "sgd", "lr": 2, "momentum": 0.5}, "durability": "log"}
    fork = client.open_job("fork", from_checkpoint=("j", "one"), **tuned)
    assert not client.open_job("fork", from_checkpoint=("j", "one"), **tuned).created
    assert fork.push_pull({"w": [0]}).weights["w"] == [-2]
    with pytest.raises(paramd.FailedPreconditionError, match="optimizer from 'sgd' to 'adam'"):
        client.open_job("j", from_checkpoint="one", optimizer="adam", if_exists="replace")
    with pytest.raises(paramd.FailedPreconditionError, match=r"\[1\] in the checkpoint but \[2\]"):
        client.open_job("k", from_checkpoint=("j", "one"), dense={"w": [0, 0]})
    assert job.step == 2

    back = client.open_job("j", from_checkpoint="one", if_exists="replace")
    cluster.restart()
    assert (back.step, back.pull()["w"], fork.step, fork.pull()["w"]) == (1, [-1], 2, [-2])


def test_the_deepest_schedule_and_awkward_names_are_stored(stored):
    schedule = {"type": "lambda", "points": [[0, 1], [1, 0.5]]}
    for _ in range(11):
        schedule = {"type": "chained", "schedulers": [schedule]}
    name, tensor = 'é "job" %2e *', 'a/b "c"\\ __metadata__'
    cluster, client = stored()
    options = {
        "optimizer": "sgd",
        "groups": [{"match": "", "schedule": schedule}],
        "durability": "log",
    }
    job = client.open_job(name, dense={tensor: [1.0]}, **options)
    job.checkpoint("../tag")
    job.configure(optimizer={"lr": 4}, group="group0")
    job.push({tensor: [1]})
    cluster.restart()
    assert (job.learning_rate(group="group0"), job.pull()[tensor]) == (2, [-3])
    assert client.open_checkpoint(name, "../tag").pull()[tensor] == [1]


def test_the_files_are_plain_safetensors_and_json(stored, tmp_path):
    _, client = stored(1)
    job = client.open_job("j", **COUNTING)
    job.push(sparse={"pushes": ([-5], [[2]])})
    folder = tmp_path / "data/jobs/j/checkpoints" / job.checkpoint().id
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["content"]["checkpoint"]["step"]) == (3, "1")
    arrays = load_file(folder / "shard-0-of-1.safetensors")
    assert (arrays["ids/pushes"], arrays["values/pushes"], arrays["updates/pushes"]) == (-5, -2, 1)


def test_the_command_takes_lists_and_deletes(stored):
    cluster, client = stored()
    job = client.open_job("j", **SMALL)

    def run(*arguments):
        return run_paramd("checkpoint", "--address", cluster.address, *arguments)

    assert run("--list").stdout == "no checkpoints\n"
    assert "holds step 0" in run("--tag", "start").stdout
    job.push({"w": [1]})
    assert json.loads(run("j", "--json").stdout)["step"] == 1
    assert [line.split()[1:3] for line in run("--list").stdout.splitlines()[1:]] == [
        ["0", "start"],
        ["1", "-"],
    ]
    assert run("--delete", "start").returncode == 0
    assert [one["step"] for one in json.loads(run("--list", "--json").stdout)] == [1]
    assert "cannot be a tag" in run("--tag", "latest").stderr
    assert "may not start with a dot" in run("../j", "--list").stderr
    assert "unknown job 'k'" in run("k", "--list").stderr


def test_without_a_data_folder_the_error_says_what_to_do(clients):
    client = clients[1]
    for call in (
        lambda: client.open_job("j", **SMALL).checkpoint(),
        lambda: client.list_checkpoints("j"),
        lambda: client.open_job("k", **SMALL, durability="log"),
        lambda: client.open_job("k", **SMALL, checkpoints={"every_steps": 9}),
        lambda: client.open_job("k", from_checkpoint=("j", "latest")),
    ):
        with pytest.raises(paramd.FailedPreconditionError, match="--data-dir"):
            call()


def test_latest_never_means_the_job_that_was_replaced(stored):
    _, client = stored()
    client.open_job("j", **SMALL).checkpoint("old")
    client.open_job("j", **SMALL, if_exists="replace")
    for which in ("latest", 0):
        with pytest.raises(paramd.NotFoundError, match="'old'"):
            client.open_checkpoint("j", which)
    assert client.open_checkpoint("j", "old").step == 0
