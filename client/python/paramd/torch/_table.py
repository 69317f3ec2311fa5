"""What stands in a model for a table: where its rows are, and what has been done to them."""

import contextlib
import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramd._adapter.snapshots import Rows, Snapshot
from paramd._adapter.table_form import MAX_CARRIED_BYTES, TableForm, init_keys
from paramd._arrays import Floats, Ids
from paramd._config import Typed
from paramd.errors import FailedPreconditionError
from paramd.state import initial_rows
from paramd.torch._anchor import Anchor
from paramd.torch._gradient import Gradient
from paramd.torch._ids import Distinct
from paramd.torch._rows import RowSource, differing, renormed
from paramd.torch._staging import to_array

ATTRIBUTE = "paramd_table"
_WIRE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class _View:
    """Rows that the program has as a tensor, and may write."""

    ids: Ids
    before: Floats
    tensor: Tensor
    whole: Snapshot | None
    """The table as it was, if an edit is to count as a load of it."""


class _Probe:
    """Tells whether a tensor has been written, without keeping its values alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = weakref.ref(tensor), tensor._version
        with torch.inference_mode(False):
            self._alias = tensor.detach()
            self._alias.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)

    def was_written(self) -> bool:
        return self._alias._version != self._version

    def matters(self) -> bool:
        return self._tensor() is not None or self.was_written()


class Table(TableForm):
    """An embedding's rows: those of `held`, or else those of `source` with `edits` over them."""

    def __init__(
        self,
        spec: dict[str, Any],
        padding_id: int | None,
        max_carried_bytes: int = MAX_CARRIED_BYTES,
        held: Snapshot | None = None,
    ) -> None:
        super().__init__(spec, max_carried_bytes, "normal")
        self.padding_id = padding_id
        self.key = "weight" if self.is_saved_as_matrix else "table"
        """Of its parameter, and so in a state dict, where "weight" is the matrix."""
        self.name = ""
        self.source: RowSource | None = None
        self.trainer: RowSource | None = None
        """That of the optimizer that was last made for it, or last stepped."""
        self.is_new = held is None
        """Until it has been loaded, or has followed a job."""
        self.last_read: Snapshot | None = None
        """The job's rows, if the program has read them all since an async worker's last push."""
        self.was_read = False
        """Whether the program has read all of the job's rows since the last push or load."""
        self.gradient = Gradient(self.bound, self.dim)
        self.anchors: weakref.WeakSet[Anchor] = weakref.WeakSet()
        """Those of its modules, which must hear of changes to its parameter."""
        self.held: Snapshot | None
        self.edits: Rows
        self.unedited: Rows
        """The rows of `edits` as they were read."""
        self._views: dict[int | None, _View]
        self._too_long: set[int]
        self._was_written: bool
        self._padding: Floats | None
        self._probes: list[_Probe]
        self._norm = (np.inf, 2.0)
        if held is None:
            self.initialize()
        else:
            self.hold(held)

    @staticmethod
    def of(parameter: Tensor) -> "Table | None":
        return getattr(parameter, ATTRIBUTE, None)

    @staticmethod
    def name_for(parameter_name: str) -> str:
        """That of the module, or "table" for one that is the whole model."""
        module, _, attribute = parameter_name.rpartition(".")
        return module or "table" if attribute in ("weight", "table") else parameter_name

    @property
    def could_be_edited_twice(self) -> bool:
        """Whether its unsent changes may be computed from the job's rows.

        Other loads, and what `max_norm` does, give the same rows however often they are made.
        """
        return self._was_written if self.held is None else self.was_read

    def initialize(
        self, init: Typed | None = None, generator: torch.Generator | None = None
    ) -> None:
        """Drops all rows. The default is the module's `init`."""
        keys = init_keys(init or self.declared_init)
        if is_drawn := "key" not in keys:
            device = "cpu" if generator is None else generator.device
            keys["key"] = str(int(torch.randint(2**63 - 1, (), generator=generator, device=device)))
        empty = Rows.none(self.dim)
        initial_rows(keys, self.dim, empty.ids)  # It refuses a wrong one.
        self.hold(Snapshot(keys, empty, has_drawn_key=is_drawn))

    def hold(self, snapshot: Snapshot) -> None:
        """An optimizer's job gets it with the next edits."""
        self._reset(
            dataclasses.replace(snapshot, rows=self.as_stored(snapshot.rows)), snapshot.init
        )

    def hold_rows(self, rows: Rows) -> None:
        """Other ids keep their initial values."""
        has_drawn_key = self.held is not None and self.held.has_drawn_key
        self.hold(Snapshot(self._init, rows, has_drawn_key=has_drawn_key))

    def follow(self, name: str, source: RowSource) -> None:
        self._reset(None, source.weights.initializer(name))
        self.name, self.source, self.is_new, self.last_read = name, source, False, None
        self.was_read = False
        if self.padding_id is not None:
            self._padding_row()

    def renew_anchors(self) -> None:
        for anchor in self.anchors:
            anchor.renew()

    def distinct(self, given: Ids) -> Distinct:
        known = self.source.known(self.name, given) if self.source else None
        return known or Distinct.of(given, self.padding_id)

    def rows(self, handle: Tensor, ids: Ids, max_norm: float | None, norm_type: float) -> Tensor:
        """For a forward pass, of distinct ids in ascending order."""
        real = ids if self.padding_id is None else ids[ids != self.padding_id]
        [stored] = read_together([self], [real])
        values, padding = self.as_used(real, stored, real.size < ids.size, max_norm, norm_type)
        values = np.require(values, requirements="W")
        with torch._C.DisableTorchFunctionSubclass():
            rows = self.gradient.tracked(handle, real, torch.from_numpy(values).to(handle))
        if padding is None:
            return rows
        at = int(np.searchsorted(ids, self.padding_id or 0))
        return torch.cat([rows[:at], torch.from_numpy(padding).to(rows), rows[at:]])

    def as_used(
        self, ids: Ids, stored: Floats, has_padding: bool, max_norm: float | None, norm_type: float
    ) -> tuple[Floats, Floats | None]:
        """What a forward pass makes of these rows, and of the padding's if it has that id."""
        padding = self._padding_row() if has_padding else None
        if max_norm is None:
            return stored, padding
        self._norm = max_norm, norm_type
        if padding is not None:
            padding = self._within_norm(np.array([self.padding_id]), padding)
        return self._within_norm(ids, stored), padding

    def read(self, ids: Ids) -> Floats:
        self.flush()
        return self._with_padding(ids, self._stored(ids))

    def write(self, ids: Ids, values: Floats, before: Floats) -> None:
        """Of distinct ids in ascending order. The table keeps the arrays."""
        self._was_written |= bool(ids.size)
        self._write(ids, values, before)

    def view(self, row: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Of one row or of all. What is written to it counts, until the table is next used."""
        view = self._views.get(row)
        if view is not None and (view.tensor.dtype, view.tensor.device) == (dtype, device):
            return view.tensor
        if view is not None or self._too_long:
            self.flush()
        whole = None
        if row is None:
            ids, snapshot = np.arange(self.bound or 0), self._snapshot(np.inf)
            values = self._with_padding(ids, snapshot.read(ids))
            # The edits of several ranks would add up. Of their loads, the lowest rank's wins.
            whole = snapshot if self.source and self.source.has_sync_peers else None
        else:
            ids = np.array([row])
            values = self._with_padding(ids, self._stored(ids))
        with torch.inference_mode(False):
            tensor = torch.from_numpy(values).to(device, dtype, copy=True)
        self._views[row] = _View(ids, values, tensor, whole)
        return tensor

    def refuse_changes_to(self, state: Iterable[Tensor]) -> None:
        """For tensors that the program may keep, and that do not stand for the table any more."""
        self._probes = [probe for probe in self._probes if probe.matters()]
        self._probes += map(_Probe, state)

    def flush(self) -> None:
        """Afterwards `held`, or `edits`, has all that the program has done."""
        self._close_views()
        if self.padding_id is not None and self.gradient.is_whole:
            # Used as a matrix it trains the padding, which must start from what it read as.
            padding = np.array([self.padding_id])
            if not np.array_equal(stored := self._stored(padding), self._padding_row()):
                self._write(padding, self._padding_row(), stored)
        if self._too_long:
            ids = np.array(sorted(self._too_long))
            self._too_long = set()
            # Read again, since another worker may have shortened them too.
            if self.source is not None:
                self.source.forget()
            before = self.read(ids)
            after = renormed(before, *self._norm)
            changed = differing(torch.from_numpy(after), torch.from_numpy(before))
            if self.is_narrow:  # Rounding may leave a row a little too long, for good.
                stored = self.as_stored(Rows(ids[changed], after[changed])).values
                changed = changed[(stored != before[changed]).any(1)]
            self._write(ids[changed], after[changed], before[changed])

    def snapshot(self, *, to_save: bool) -> Snapshot:
        """A large table's rows stay in a checkpoint, which is kept if it is `to_save`."""
        self.flush()
        try:
            return self._snapshot(self.max_carried_bytes, to_save=to_save)
        except FailedPreconditionError:
            if to_save:
                raise
            return self._snapshot(np.inf)

    def detach(self, *, has_lasting_server: bool) -> None:
        """From its worker, which is closing."""
        self.flush()
        assert self.source is not None
        self.trainer = None
        if self.held is None:
            limit = self.max_carried_bytes if has_lasting_server else np.inf
            if (rows := self.source.scan(self.name, limit)) is None:
                self.source = self.source.observed()
                return
            self.hold(self._snapshot_with(rows))
        self.source = None

    @contextlib.contextmanager
    def following(self, name: str, source: RowSource) -> Iterator[None]:
        """Afterwards it is as it was."""
        self.flush()
        kept = dict(vars(self))
        try:
            self.follow(name, source)
            yield
        finally:
            vars(self).update(kept)

    def turn_load_into_edits(self) -> None:
        """Of `last_read`, if that can be done."""
        assert self.held is not None
        if self.last_read and (difference := self.held.difference_from(self.last_read)):
            ids, before, after = difference
            self.held, self.edits, self.unedited = None, Rows(ids, after), Rows(ids, before)

    def has_edits(self) -> bool:
        """A load is none."""
        self._close_views()
        return bool(self.edits.ids.size or self._too_long)

    def note_sent(self) -> None:
        self.edits = self.unedited = Rows.none(self.dim)
        self.last_read, self._was_written = None, False

    def take_gradient(self, handle: Tensor) -> tuple[Ids, Floats] | None:
        if self.gradient.is_whole:
            self._padding = None
        with torch._C.DisableTorchFunctionSubclass():
            return self.gradient.take(handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        held = self.snapshot(to_save=False)
        return Table(self.spec, self.padding_id, self.max_carried_bytes, held)

    def __reduce__(self) -> tuple[Any, ...]:
        held = self.snapshot(to_save=True)
        return Table, (self.spec, self.padding_id, self.max_carried_bytes, held)

    def _reset(self, held: Snapshot | None, init: dict[str, Any]) -> None:
        self.held, self._init, self._was_written = held, init, False
        self.edits = self.unedited = Rows.none(self.dim)
        self._views, self._too_long, self._padding, self._probes = {}, set(), None, []

    def _write(self, ids: Ids, values: Floats, before: Floats) -> None:
        values = self.as_stored(Rows(ids, values)).values
        if self.padding_id is not None and (is_padding := ids == self.padding_id).any():
            before[is_padding] = self._stored(ids[is_padding])
            self._padding = values[is_padding]
        if self.held is not None:
            rows = Rows(ids, values).over(self.held.rows)
            self.held = dataclasses.replace(self.held, rows=rows)
        else:
            self.edits = Rows(ids, values).over(self.edits)
            self.unedited = self.unedited.over(Rows(ids, before))

    def _begin_pass(self) -> None:
        if self._probes and any(probe.was_written() for probe in self._probes):
            raise FailedPreconditionError(
                "a copy of a paramd embedding's rows, as in a state dict, was changed in place; "
                'call load_state_dict, or for an average give the optimizer average="ema"'
            )
        self._close_views()

    def _stored(self, ids: Ids) -> Floats:
        return np.require(_stored_together([self], [ids], is_pass=False)[0], requirements="W")

    def _with_edits(self, ids: Ids, values: Floats) -> Floats:
        if self.edits.ids.size:
            values = np.require(values, requirements="W")
            self.edits.fill(ids, values)
        return values

    def _padding_row(self) -> Floats:
        """Zeros until it has been written. Lookups do not train it, so it is read once."""
        if self._padding is None:
            ids = np.array([self.padding_id])
            row = torch.from_numpy(self._stored(ids))
            initial = torch.from_numpy(initial_rows(self._init, self.dim, ids))
            is_initial = any(torch.equal(row, initial.to(wire).float()) for wire in _WIRE_TYPES)
            self._padding = (row.zero_() if is_initial else row).numpy()
        return self._padding

    def _with_padding(self, ids: Ids, values: Floats) -> Floats:
        if self.padding_id is not None and (is_padding := ids == self.padding_id).any():
            values[is_padding] = self._padding_row()
        return values

    def _within_norm(self, ids: Ids, values: Floats) -> Floats:
        shortened = renormed(values, *self._norm)
        if self.held is not None or not (self.source and self.source.is_evaluator):
            self._too_long.update(ids[(shortened != values).any(1)].tolist())
        return shortened

    def _close_views(self) -> None:
        if not self._views:
            return
        if None in self._views:
            self.refuse_changes_to([self._views[None].tensor])
        views, self._views = self._views.values(), {}
        before, after = [], []
        for view in views:
            changed = differing(view.tensor, torch.from_numpy(view.before).to(view.tensor))
            if changed.size and view.whole is not None:
                self.held = view.whole
            before.append((view.ids[changed], view.before[changed]))
            after.append((view.ids[changed], to_array(view.tensor[changed])))
        rows = Rows.gathered(after, self.dim)
        self.write(rows.ids, rows.values, Rows.gathered(before, self.dim).values)

    def _snapshot(self, max_bytes: float, *, to_save: bool = False) -> Snapshot:
        if self.held is not None:
            return self.held
        assert self.source is not None
        self.was_read = True
        # A reference cannot stand for averages.
        rows = self.source.scan(self.name, np.inf if self.source.average else max_bytes)
        if rows is not None:
            snapshot = self._snapshot_with(rows)
            if self.source.is_async_worker and not self.edits.ids.size:
                self.last_read = snapshot
            return snapshot
        base = self.source.keep(self.name, for_good=to_save)
        return dataclasses.replace(self._snapshot_with(Rows.none(self.dim)), base=base)

    def _snapshot_with(self, rows: Rows) -> Snapshot:
        assert self.source is not None
        if self.padding_id is not None and self._padding_row().any():
            # It may have been evicted.
            rows = rows.over(Rows(np.array([self.padding_id]), self._padding_row()))
        return Snapshot(self.source.weights.initializer(self.name), self.edits.over(rows))


def read_together(tables: Sequence[Table], ids: Sequence[Ids]) -> list[Floats]:
    """For a forward pass, with one lookup for each job. The arrays must not be written."""
    for table in tables:
        table._begin_pass()
    return _stored_together(tables, ids, is_pass=True)


def _stored_together(tables: Sequence[Table], ids: Sequence[Ids], *, is_pass: bool) -> list[Floats]:
    wanted: dict[RowSource, dict[Table, Ids]] = defaultdict(dict)
    found = {}
    for table, own in zip(tables, ids, strict=True):
        table.check_ids(own)
        if table.held is not None:
            found[table] = table.held.read(own)
        else:
            assert table.source is not None
            wanted[table.source][table] = own
    for source, by_table in wanted.items():
        rows = source.read({table.name: own for table, own in by_table.items()}, is_pass=is_pass)
        found |= {
            table: table._with_edits(own, rows[table.name]) for table, own in by_table.items()
        }
    return [found[table] for table in tables]
