"""A copy of a job's weights that is kept by its changes, as a user's program would keep it,
and changes of every kind for it to follow."""

from collections import defaultdict

import numpy as np
from safetensors import safe_open

import paramd
from support.common import normal
from support.tables import EVICTING_JOB, evolve, held


class Copy:
    def __init__(self):
        self.dense, self.tables = {}, defaultdict(dict)
        self.cursor = self.step = None

    def apply(self, change):
        self._change(change.reset, change.dense, change.rows, change.deleted)
        self.cursor, self.step = change.cursor, change.step if change.complete else None
        return change

    def catch_up(self, job, **options):
        """Returns the changes, of which the last alone must be complete."""
        changes = [self.apply(change) for change in job.changes(self.cursor, **options)]
        assert [change.complete for change in changes] == [False] * (len(changes) - 1) + [True]
        return changes

    def apply_export(self, exported, tables):
        """Of one file in float32."""
        with safe_open(*exported.files, "np") as file:
            state, metadata = (
                {key: file.get_tensor(key) for key in file.offset_keys()},
                file.metadata(),
            )
        is_delta = "paramd.since" in metadata
        assert not is_delta or metadata["paramd.since"] == self.cursor
        rows = {name: (state.pop(f"{name}.ids"), state.pop(f"{name}.rows")) for name in tables}
        deleted = {name: state.pop(f"{name}.deleted") for name in tables if is_delta}
        self._change(not is_delta, state, rows, deleted)
        self.cursor, self.step = metadata["paramd.cursor"], int(metadata["paramd.step"])

    def _change(self, reset, dense, rows, deleted):
        if reset:
            self.dense, self.tables = {}, defaultdict(dict)
        self.dense |= dense
        for table, (ids, values) in rows.items():
            assert not np.isin(ids, deleted.get(table, [])).any()
            self.tables[table].update(zip(ids.tolist(), values.tolist(), strict=True))
        for table, ids in deleted.items():
            for id in ids.tolist():
                self.tables[table].pop(id, None)

    def assert_equals(self, job):
        assert self.step == job.step
        assert _exactly(self.dense) == _exactly(job.pull())
        for table in job.describe().tables:
            assert self.tables[table] == held(job, table)


def _exactly(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def ids_in(changes, table="t"):
    """Those of the rows, and those that were deleted."""
    rows = [id for one in changes if table in one.rows for id in one.rows[table][0].tolist()]
    deleted = [id for one in changes if table in one.deleted for id in one.deleted[table].tolist()]
    return sorted(rows), sorted(deleted)


def changing_job(table_keys):
    tables = {name: table | table_keys for name, table in EVICTING_JOB["tables"].items()}
    return {"optimizer": "adam", "tables": tables, "dense": {"w": [0.0]}, "buffers": {"b": [0]}}


def change_somehow(job, rng):
    table = rng.choice(["idle", "capped"]).item()
    ids, rows = rng.choice(300, 20, replace=False) - 150, normal(rng, 20, 2)

    def extend():
        name = f"late-{rng.integers(2**30)}"
        job.extend(dense={name: [1.0]}, tables={f"{name}-table": {"dim": 2}})
        job.assign_rows(f"{name}-table", ids, rows)

    def go_back():
        schedules = job.optimizer_state([]).schedules
        job.load_optimizer_state(paramd.OptimizerState(job.step // 2, schedules))

    actions = [
        *[lambda: evolve(job, rng.integers(1000, size=2))] * 4,
        job.push,
        lambda: job.push({"w": normal(rng, 1)}),
        lambda: job.assign({"w": normal(rng, 1)}),
        lambda: job.replace_buffers({"b": np.arange(rng.integers(5), dtype=np.int16)}),
        lambda: job.edit(sparse={table: (ids, job.lookup(table, ids), rows)}),
        lambda: job.load_table(table, rows=(ids, rows)),
        lambda: job.load_table(table, state=job.optimizer_state(table).tables[table]),
        lambda: job.report_metric(1),
        extend,
        go_back,
    ]
    actions[rng.integers(len(actions))]()
