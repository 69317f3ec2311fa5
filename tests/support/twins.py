"""A job with every kind of table, and seeded changes of every kind, to compare two jobs by."""

import numpy as np

from support import states
from support.common import normal

TABLES = {
    "plain": {"dim": 6},
    "idle": {"dim": 3, "admit_after": 2, "max_idle_steps": 9},
    "capped": {"dim": 3, "admit_after": 2, "max_rows": 300},
    "narrow": {"dim": 5, "dtype": "bfloat16"},
}
# Rows that no change touches, so that a checkpoint of the changes is worth while.
STILL_ROWS = 4000


def open_twin(client, name, cache_bytes=None, tables=TABLES, **options):
    cache = {"cache_bytes": cache_bytes} if cache_bytes else {}
    still = (np.arange(STILL_ROWS), np.ones((STILL_ROWS, 64)))
    return client.open_job(
        name,
        optimizer={"type": "adam", "lr": 0.1, "average": "ema"},
        dense={"w": np.ones(5), "rare": np.ones(3)},
        tables={key: table | cache for key, table in tables.items()} | {"still": {"dim": 64}},
        rows={"still": still},
        seed=1,
        **options,
    )


def change(job, turn, tables=TABLES):
    """What it does depends only on `turn`."""
    rng = np.random.default_rng(turn)

    def ids(count):
        return rng.integers(-700, 700, count)

    sparse = {name: (ids(250), normal(rng, 250, table["dim"])) for name, table in tables.items()}
    dense = {"w": normal(rng, 5)} | ({"rare": normal(rng, 3)} if turn % 7 == 0 else {})
    job.push(dense, sparse)
    name = rng.choice(list(tables))
    dim = tables[name]["dim"]
    kind = rng.integers(8)
    if kind < 2:
        job.delete_rows(name, ids(80))
    elif kind < 4:
        job.assign_rows(name, ids(40), normal(rng, 40, dim))
    elif kind == 4:
        edited = np.unique(ids(30))
        before = job.lookup(name, edited)
        job.edit(None, {name: (edited, before, before + 1)})
    elif kind == 5:
        held, rows = states.rows_of(job, name)
        job.load_table(name, rows=(held[::2], rows[::2]))
    elif kind == 6:
        job.load_table(name, state=job.optimizer_state().tables[name])
    return job.lookup(name, ids(100), average=bool(turn % 2))


def assert_same_jobs(actual, expected):
    """For jobs or checkpoints."""
    states.assert_same_saved(states.save(actual), states.save(expected))
