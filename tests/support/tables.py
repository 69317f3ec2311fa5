"""Tables that admit and evict, and steps for them that depend only on their number."""

import numpy as np

from support.common import normal

EVICTING_JOB = {
    "optimizer": {"type": "adam", "lr": 0.1},
    "tables": {
        "idle": {"dim": 2, "admit_after": 2, "max_idle_steps": 3},
        "capped": {"dim": 2, "admit_after": 2, "max_rows": 30},
    },
}


CHAINED_JOB = {
    "optimizer": {"type": "sgd", "lr": 1},
    "dense": {"w": np.ones(3), "still": np.zeros(270_000)},
    "tables": {"t": {"dim": 2, "init": "zeros", "dtype": "bfloat16", "admit_after": 2}},
}


def chained_changes(job):
    """Yields where a checkpoint of CHAINED_JOB belongs."""
    for step in range(3):
        job.push({"w": np.ones(3)}, {"t": (np.arange(2 * step, 2 * step + 8), np.ones((8, 2)))})
        job.delete_rows("t", [2 + step])
        yield


def held(job, table="t"):
    """The rows by id, of which none may come twice."""
    pairs = [
        pair
        for ids, rows in job.scan_rows(table)
        for pair in zip(ids.tolist(), rows.tolist(), strict=True)
    ]
    assert len(dict(pairs)) == len(pairs)
    return dict(sorted(pairs))


def state_of(job, tables=("idle", "capped")):
    return {name: (held(job, name), job.describe().tables[name].candidates) for name in tables}


def evolve(job, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        gradient = (rng.integers(-150, 150, 80), normal(rng, 80, 2))
        job.push(sparse={"idle": gradient, "capped": gradient})
        for table in EVICTING_JOB["tables"]:
            job.delete_rows(table, rng.integers(-150, 150, 5))
            job.assign_rows(table, rng.integers(-150, 150, 2), normal(rng, 2, 2))


def churn(job, first, count, batch):
    """Pushes ones for ids that the table `t` has never seen."""
    ones = np.ones((batch, job.describe().tables["t"].dim), np.float32)
    for start in range(first, first + count, batch):
        job.push(sparse={"t": (np.arange(start, start + batch), ones)})
