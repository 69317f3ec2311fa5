"""Tables that store their weights in 16 bits."""

import numpy as np
import pytest
from support import states
from support.common import assert_same_bits, normal

import paramd

LAST_PLACE_OF_ONE = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
each_type = pytest.mark.parametrize("dtype", LAST_PLACE_OF_ONE)


def is_representable(values, dtype):
    if dtype == "float16":
        return (values.astype(np.float16) == values).all()
    return (values.view(np.uint32) & 0xFFFF == 0).all()


def test_updates_far_below_the_last_place_add_up_on_average(clients):
    """Each of 10,000 updates is a hundredth of the last place, so they should move 100 places."""
    starts = {"bfloat16": 1.0, "float16": 1.0, "denormal": 0.0}
    places = LAST_PLACE_OF_ONE | {"denormal": 2.0**-24}
    tables = {name: {"dim": 64, "dtype": name.replace("denormal", "float16")} for name in starts}
    ids = np.arange(16)
    job = clients[1].open_job(
        "j",
        optimizer={"type": "sgd", "lr": 1},
        tables=tables,
        rows={name: (ids, np.full((16, 64), start)) for name, start in starts.items()},
    )
    gradients = {name: (ids, np.full((16, 64), -places[name] / 100, "f4")) for name in tables}
    for _ in range(10_000):
        job.push(sparse=gradients)
    for name, start in starts.items():
        moved = (job.lookup(name, ids).astype(np.float64) - start) / places[name]
        print(f"{name} moved {moved.mean():.2f} places, with a deviation of {moved.std():.2f}")
        # Each weight is binomial, with a deviation of 9.95, so their mean has one of 0.31.
        assert abs(moved.mean() - 100) < 1.25
        assert 9 < moved.std() < 11


@each_type
def test_the_rounding_repeats_in_a_replay_and_on_any_shard_count(stored, clients, dtype):
    def train(job, steps):
        for step in steps:
            rng = np.random.default_rng(step)
            job.push(sparse={"t": (rng.integers(90, size=60), normal(rng, 60, 7))})

    options = {"optimizer": "adam", "tables": {"t": {"dim": 7, "dtype": dtype}}, "seed": 3}
    cluster, client = stored(1)
    job, expected = (one.open_job("j", **options) for one in (client, clients[3]))
    train(job, range(5))
    job.checkpoint()
    train(job, range(5, 10))
    cluster.restart()
    train(job, range(10, 12))
    train(expected, range(12))
    states.assert_same_saved(states.save(job), states.save(expected))
    assert is_representable(states.rows_of(job, "t")[1], dtype)


@each_type
def test_an_assignment_rounds_to_the_nearest_and_takes_half_the_memory(new_job, dtype):
    job = new_job(tables={"t": {"dim": 64, "dtype": dtype}})
    rows = 1 + np.random.default_rng(0).random((50, 64), np.float32)
    job.assign_rows("t", np.arange(50), rows)
    stored_rows = job.lookup("t", np.arange(50))
    assert is_representable(stored_rows, dtype)
    assert np.abs(stored_rows - rows).max() <= LAST_PLACE_OF_ONE[dtype] / 2
    assert job.describe().tables["t"].memory_bytes == 50 * (64 * 2 + 24)


def test_float16_refuses_what_it_cannot_hold_and_updates_stop_at_its_largest(new_job):
    job = new_job(tables={"t": {"dim": 2, "dtype": "float16", "init": "zeros"}})
    with pytest.raises(paramd.InvalidArgumentError, match=r"id 2, column 1 is 70000.*65504"):
        job.assign_rows("t", [1, 2], [[1, 1], [1, 70_000]])
    job.push(sparse={"t": ([1], [[1e6, -1e6]])})
    assert_same_bits(job.lookup("t", [1, 2]), np.float32([[-65504, 65504], [0, 0]]))


def test_an_unknown_type_is_explained(new_job):
    with pytest.raises(paramd.InvalidArgumentError, match="bfloat16"):
        new_job(tables={"t": {"dim": 2, "dtype": "int8"}})
