"""Comparing optimizer state, and moving a whole job into another."""

import numpy as np

from support.common import assert_matches, assert_same_bits, normal

LOADING_JOB = {
    "optimizer": {"type": "adam", "lr": 0.1},
    "schedule": {"type": "plateau", "patience": 0},
    "dense": {"w": np.ones(4)},
    "buffers": {"count": np.int64(2**40 + 1), "mask": np.array([True, False, True])},
    "tables": {"t": {"dim": 2, "admit_after": 2, "max_idle_steps": 3}},
}


def rows_of(source, table):
    """All that the table holds, by ascending id."""
    batches = [(np.empty(0, np.int64), source.lookup(table, [])), *source.scan_rows(table)]
    ids, rows = map(np.concatenate, zip(*batches, strict=True))
    return np.sort(ids), rows[np.argsort(ids)]


def save(source):
    state = source.optimizer_state()
    tables = {name: (rows_of(source, name), source.initializer(name)) for name in state.tables}
    return source.pull(), tables, state


def load(job, saved, state_first=False):
    dense, tables, state = saved
    if state_first:
        job.load_optimizer_state(state)
    before = job.pull()
    job.edit({name: (before[name], values) for name, values in dense.items()})
    for name, (rows, init) in tables.items():
        job.load_table(name, rows=rows, init=init)
    if not state_first:
        job.load_optimizer_state(state)


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (values.dtype, values.shape), key
        assert actual[key].tobytes() == values.tobytes(), key


def assert_same_state(actual, expected):
    assert (actual.step, actual.schedules) == (expected.step, expected.schedules)
    for ours, theirs in [(actual.tensors, expected.tensors), (actual.tables, expected.tables)]:
        assert ours.keys() == theirs.keys()
        for name, arrays in theirs.items():
            assert_same_arrays(ours[name], arrays)


def assert_same_saved(actual, expected):
    assert_same_arrays(actual[0], expected[0])
    for name, ((ids, rows), init) in expected[1].items():
        assert (actual[1][name][0][0].tolist(), actual[1][name][1]) == (ids.tolist(), init)
        assert_same_bits(actual[1][name][0][1], rows)
    assert_same_state(actual[2], expected[2])


def assert_close_saved(actual, expected):
    """For LOADING_JOB on other instruction sets."""

    def arrays(saved):
        dense, tables, state = saved
        return [
            *dense.values(),
            *tables["t"][0],
            *state.tensors["w"].values(),
            *state.tables["t"].values(),
        ]

    for ours, theirs in zip(arrays(actual), arrays(expected), strict=True):
        assert ours.dtype == theirs.dtype
        (assert_matches if ours.dtype == np.float32 else np.testing.assert_array_equal)(
            ours, theirs
        )
    assert actual[1]["t"][1] == expected[1]["t"][1]
    assert (actual[2].step, actual[2].schedules) == (expected[2].step, expected[2].schedules)


def run(job, steps):
    """For LOADING_JOB."""
    for step in steps:
        rng = np.random.default_rng(step)
        job.push({"w": normal(rng, 4)}, {"t": (rng.integers(12, size=6), normal(rng, 6, 2))})
        job.report_metric(1)


def changes(job):
    """Gives LOADING_JOB every kind of edit and load, and yields after each."""
    run(job, range(3))
    _, tables, state = save(job)
    job.configure(optimizer={"lr": 0.5})
    run(job, range(3, 5))
    job.edit({"w": (job.pull()["w"], np.arange(4)), "count": (0, 2**50 + 1)})
    yield
    before = job.pull()["w"], job.lookup("t", [1, 99])
    with job._client.open_job(job.name) as other:
        run(other, [5])
    job.edit({"w": (before[0], before[0] + 1)}, {"t": ([1, 99], before[1], before[1] * 2)})
    yield
    job.load_table("t", rows=tables["t"][0], init={"type": "normal", "key": "5"})
    yield
    job.load_optimizer_state(state)
    yield
    job.replace_buffers({"mask": np.arange(5, dtype=np.uint8)})
    run(job, range(3, 5))
