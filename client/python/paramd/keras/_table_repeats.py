"""Adagrad's steps in which a table's gradient names a row more than once.

Keras adds the square of each slice to the row's sum, and the server the square of their total. So a
lone worker pushes the root of Keras's squares, which gives the same sum, and then scales the row's
move to that of the total. Only rows that the batch repeats are read and written for this.
"""

from collections.abc import Mapping

import numpy as np

from paramd._arrays import Floats, Ids
from paramd.keras import _repeats
from paramd.keras._link import Link
from paramd.keras._rule import Rule
from paramd.keras._table import Table
from paramd.state import initial_rows


def _squares_slices(rule: Rule) -> bool:
    """The other rules that square need `sparse=True`."""
    return rule.keys["type"] == "adagrad" and _repeats.clip_of(rule) != "global_clipnorm"


def kept_apart(rule: Rule, tables: Mapping[str, Table], rows: _repeats.Slices) -> _repeats.Slices:
    """Those of `rows` whose slices are each clipped or squared by themselves."""
    if not _squares_slices(rule) and _repeats.clip_of(rule) is None:
        return {}
    # Scaling a narrow row's move would bias its rounding.
    return {n: one for n, one in rows.items() if not (tables[n].is_sparse or tables[n].is_narrow)}


def added_up(ids: Ids, rows: Floats) -> tuple[Ids, Floats]:
    return _repeats._add_up(ids, rows)[:2]


class Squares:
    """For the slices of one step, of which those of `tables` repeat. Push, then call `correct`."""

    def __init__(
        self, link: Link, rule: Rule, tables: Mapping[str, Table], slices: _repeats.Slices
    ) -> None:
        self._link, self._tables = link, tables
        self.pushed = dict(slices)
        self._ids: dict[str, Ids] = {}
        self._factors: dict[str, Floats] = {}
        for name in tables:
            if _squares_slices(rule):
                self._push_roots(name)
        self._before = link.job.lookup(self._ids) if self._ids else {}

    def correct(self) -> None:
        job, edits = self._link.job, {}
        for name, after in job.lookup(self._ids).items() if self._ids else ():
            ids, before, table = self._ids[name], self._before[name], self._tables[name]
            wanted = before + (after - before) * self._factors[name]
            differs = (wanted != after).any(1)
            if table.has_policy:  # An edit would bring back a row that the step has evicted.
                differs &= (after != initial_rows(job.initializer(name), table.dim, ids)).any(1)
            if differs.any():
                edits[name] = ids[differs], after[differs], wanted[differs]
        if edits:
            job.edit(sparse=edits, base_step=self._link.step)

    def _push_roots(self, name: str) -> None:
        ids, rows = self.pushed[name]
        distinct, sums, squares = _repeats._add_up(ids, rows)
        is_repeated = np.unique(ids, return_counts=True)[1] > 1
        totals, pushed = sums[is_repeated], sums.copy()
        pushed[is_repeated] = roots = np.copysign(np.sqrt(squares[is_repeated]), totals)
        self.pushed[name] = distinct, pushed
        self._ids[name] = distinct[is_repeated]
        self._factors[name] = np.divide(totals, roots, out=np.ones_like(roots), where=roots != 0)
