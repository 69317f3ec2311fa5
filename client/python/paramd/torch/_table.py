"""What stands in a model for a table: where its rows are, their edits, and their gradient."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramd._arrays import Floats, Ids
from paramd._config import Typed
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.state import initial_rows
from paramd.torch._rows import RowSource, differing, renormed
from paramd.torch._snapshot import Rows, Snapshot
from paramd.torch._staging import to_array

MAX_CARRIED_BYTES = 2**30
ATTRIBUTE = "paramd_table"
_EVICTION_KEYS = ("max_idle_steps", "max_rows", "max_bytes")
_WIRE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def averaging_advice(table: "Table") -> str:
    size = "has no num_embeddings" if table.bound is None else "is beyond its max_carried_bytes"
    return (
        f"a paramd embedding that {size} is not a matrix on this worker. Load a state dict, or "
        'write rows as weight[ids] = rows; for an average, give the optimizer average="ema"'
    )


@dataclass(frozen=True)
class _View:
    """Rows that the program has as a tensor, and may write."""

    ids: Ids
    before: Floats
    tensor: Tensor


class Table:
    """It reads from `held`, or without that from `source`, with `edits` laid over it."""

    def __init__(
        self,
        spec: dict[str, Any],
        padding_id: int | None,
        max_carried_bytes: int = MAX_CARRIED_BYTES,
        held: Snapshot | None = None,
    ) -> None:
        self.spec, self.padding_id, self.max_carried_bytes = spec, padding_id, max_carried_bytes
        self.dim: int = spec["dim"]
        self.bound: int | None = spec.get("rows")
        self.is_matrix = self.bound is not None and self.bound * self.dim * 4 <= max_carried_bytes
        """Whether it is small enough to be read whole, for whatever a matrix is used for."""
        has_policy = spec.get("admit_after", 1) != 1 or any(map(spec.get, _EVICTION_KEYS))
        self.key = "weight" if self.is_matrix and not has_policy else "table"
        """Of its parameter, and so in a state dict, where "weight" is the matrix. That would not
        show admission and eviction which rows it holds."""
        self.name = ""
        self.source: RowSource | None = None
        self.trainer: RowSource | None = None
        """That of the optimizer that was last made for it, or last stepped."""
        self._gradient_ids: Ids = np.empty(0, np.int64)
        self._gradient_was_pushed = False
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

    def initialize(
        self, init: Typed | None = None, generator: torch.Generator | None = None
    ) -> None:
        """Drops all rows. The default is the module's `init`, or else PyTorch's."""
        init = init or self.spec.get("init", "normal")
        keys = dict(init) if isinstance(init, Mapping) else {"type": init}
        if is_drawn := "key" not in keys:
            device = "cpu" if generator is None else generator.device
            keys["key"] = str(int(torch.randint(2**63 - 1, (), generator=generator, device=device)))
        empty = Rows.none(self.dim)
        initial_rows(keys, self.dim, empty.ids)  # It refuses a wrong one.
        self.hold(Snapshot(keys, empty, has_drawn_key=is_drawn))

    def hold(self, snapshot: Snapshot) -> None:
        """An optimizer's job gets it with the next edits."""
        self._reset(snapshot, snapshot.init)

    def hold_rows(self, rows: Rows) -> None:
        """Other ids keep their initial values."""
        has_drawn_key = self.held is not None and self.held.has_drawn_key
        self.hold(Snapshot(self._init, rows, has_drawn_key=has_drawn_key))

    def follow(self, name: str, source: RowSource) -> None:
        self._reset(None, source.weights.initializer(name))
        self.name, self.source = name, source
        if self.padding_id is not None:
            self._padding_row()

    def without_padding(self, ids: Ids) -> Ids:
        return ids if self.padding_id is None else ids[ids != self.padding_id]

    def check_ids(self, ids: Ids) -> None:
        """They ascend."""
        if self.bound is not None and ids.size and not 0 <= ids[0] <= ids[-1] < self.bound:
            wrong = ids[0] if ids[0] < 0 else ids[-1]
            raise InvalidArgumentError(f"id {wrong} is outside the embedding's {self.bound} rows")

    def rows(self, handle: Tensor, ids: Ids, max_norm: float | None, norm_type: float) -> Tensor:
        """For a forward pass, of distinct ids in ascending order."""
        self._close_views()
        real = self.without_padding(ids)
        values = self._stored(real)
        padding = self._padding_row() if real.size < ids.size else None
        if max_norm is not None:
            self._norm = max_norm, norm_type
            values = self._within_norm(real, values)
            if padding is not None:
                padding = self._within_norm(np.array([self.padding_id]), padding)
        with torch._C.DisableTorchFunctionSubclass():
            rows = self.tracked(handle, real, torch.from_numpy(values).to(handle))
        if padding is None:
            return rows
        at = int(np.searchsorted(ids, self.padding_id or 0))
        return torch.cat([rows[:at], torch.from_numpy(padding).to(rows), rows[at:]])

    def read(self, ids: Ids) -> Floats:
        self.settle()
        return self._with_padding(ids, self._stored(ids))

    def write(self, ids: Ids, values: Floats, before: Floats) -> None:
        """Of distinct ids in ascending order. The table keeps the arrays."""
        if self.padding_id is not None and (is_padding := ids == self.padding_id).any():
            before[is_padding] = self._stored(ids[is_padding])
            self._padding = values[is_padding]
        if self.held is not None:
            rows = Rows(ids, values).over(self.held.rows)
            self.held = dataclasses.replace(self.held, rows=rows)
        else:
            self.edits = Rows(ids, values).over(self.edits)
            self.unedited = self.unedited.over(Rows(ids, before))

    def view(self, row: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Of one row or of all. What is written to it counts, until the table is next used."""
        view = self._views.get(row)
        if view is not None and (view.tensor.dtype, view.tensor.device) == (dtype, device):
            return view.tensor
        if view is not None or self._too_long:
            self.settle()
        if row is None:
            ids = np.arange(self.bound or 0)
            values = self._with_padding(ids, self._snapshot(np.inf).read(ids))
        else:
            ids = np.array([row])
            values = self._with_padding(ids, self._stored(ids))
        with torch.inference_mode(False):
            tensor = torch.from_numpy(values).to(device, dtype, copy=True)
        self._views[row] = _View(ids, values, tensor)
        return tensor

    def refuse_changes_to(self, rows: Tensor) -> None:
        """For a state dict, in which the rows of another with other ids would be averaged."""
        self._probe = rows.detach()
        # That frees the rows, and still shares their version.
        self._probe.data = rows.new_empty(0)

    def settle(self) -> None:
        """Afterwards `held`, or `edits`, has all that the program has done."""
        self._close_views()
        if self._too_long:
            ids = np.array(sorted(self._too_long))
            self._too_long = set()
            # Read again, since another worker may have shortened them too.
            if self.source is not None:
                self.source.forget()
            before = self.read(ids)
            after = renormed(before, *self._norm)
            changed = differing(torch.from_numpy(after), torch.from_numpy(before))
            self.write(ids[changed], after[changed], before[changed])

    def snapshot(self, *, to_save: bool) -> Snapshot:
        """A large table's rows stay in a checkpoint, which is kept if it is `to_save`."""
        self.settle()
        try:
            return self._snapshot(self.max_carried_bytes, to_save=to_save)
        except FailedPreconditionError:
            if to_save:
                raise
            return self._snapshot(np.inf)

    def let_go(self, *, has_lasting_server: bool) -> None:
        """From its worker, which is closing."""
        self.settle()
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
        self.settle()
        kept = dict(vars(self))
        try:
            self.follow(name, source)
            yield
        finally:
            vars(self).update(
                kept,
                _gradient_ids=self._gradient_ids,
                _gradient_was_pushed=self._gradient_was_pushed,
            )

    def has_edits(self) -> bool:
        """A load is none."""
        self._close_views()
        return bool(self.edits.ids.size or self._too_long)

    def note_sent(self) -> None:
        self.edits = self.unedited = Rows.none(self.dim)

    def tracked(self, handle: Tensor, ids: Ids | None, rows: Tensor) -> Tensor:
        """The rows, whose gradient goes to the handle. Without ids that is an error."""
        tracked: Tensor = _Track.apply(handle, (self, ids, rows))
        return tracked

    def add_gradient(self, handle: Tensor, ids: Ids, rows: Tensor) -> None:
        earlier = self._standing_gradient(handle)
        if earlier is None:
            rows = rows.clone(memory_format=torch.contiguous_format)
        else:
            ids, places = np.unique(np.concatenate([self._gradient_ids, ids]), return_inverse=True)
            rows = rows.new_zeros(ids.size, rows.shape[1]).index_add_(
                0, torch.from_numpy(places).to(rows.device), torch.cat([earlier, rows])
            )
        self._set_gradient(handle, ids, rows)

    def replace_gradient(self, handle: Tensor, rows: Tensor) -> None:
        if handle.grad is not None and handle.grad.shape == rows.shape:
            self._set_gradient(handle, self._gradient_ids, rows)
        elif rows.shape in ((0, self.dim), (self.bound, self.dim)):
            self._set_gradient(handle, np.arange(len(rows)), rows)
        else:
            raise InvalidArgumentError(
                f"a gradient of shape {list(rows.shape)} does not fit this paramd embedding"
            )

    def could_be_gradient(self, tensor: Tensor) -> bool:
        """Whether it has the shape of the unsent one, which would be broadcast to all rows."""
        count = self._gradient_ids.size
        is_partial = 0 < count != self.bound and not self._gradient_was_pushed
        return is_partial and tensor.shape == (count, self.dim)

    def take_gradient(self, handle: Tensor) -> tuple[Ids, Floats] | None:
        if handle.grad is None:
            return None
        rows = self._standing_gradient(handle)
        self._gradient_was_pushed = True
        if rows is None:
            # It still counts in the mean over the ranks.
            none = Rows.none(self.dim)
            return none.ids, none.values
        if self._gradient_ids.size == self.bound:
            self._padding = None
        return self._gradient_ids, to_array(rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        held = self.snapshot(to_save=False)
        return Table(self.spec, self.padding_id, self.max_carried_bytes, held)

    def __reduce__(self) -> tuple[Any, ...]:
        held = self.snapshot(to_save=True)
        return Table, (self.spec, self.padding_id, self.max_carried_bytes, held)

    def _reset(self, held: Snapshot | None, init: dict[str, Any]) -> None:
        self.held, self._init = held, init
        self.edits = Rows.none(self.dim)
        self.unedited = self.edits
        """The same rows as they were read."""
        self._views: dict[int | None, _View] = {}
        self._too_long: set[int] = set()
        self._padding: Floats | None = None
        self._probe: Tensor | None = None

    def _stored(self, ids: Ids) -> Floats:
        self.check_ids(ids)
        if self.held is not None:
            return self.held.read(ids)
        assert self.source is not None
        values = self.source.read(self.name, ids)
        if self.edits.ids.size:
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
        if self._probe is not None and self._probe._version:
            raise FailedPreconditionError(
                f"the rows in a state dict were changed in place, but {averaging_advice(self)}"
            )
        if not self._views:
            return
        views, self._views = self._views.values(), {}
        before, after = [], []
        for view in views:
            changed = differing(view.tensor, torch.from_numpy(view.before).to(view.tensor))
            before.append((view.ids[changed], view.before[changed]))
            after.append((view.ids[changed], to_array(view.tensor[changed])))
        rows = Rows.gathered(after, self.dim)
        self.write(rows.ids, rows.values, Rows.gathered(before, self.dim).values)

    def _snapshot(self, max_bytes: float, *, to_save: bool = False) -> Snapshot:
        if self.held is not None:
            return self.held
        assert self.source is not None
        # A reference cannot stand for averages.
        rows = self.source.scan(self.name, np.inf if self.source.average else max_bytes)
        if rows is not None:
            return self._snapshot_with(rows)
        base = self.source.keep(self.name, for_good=to_save)
        return dataclasses.replace(self._snapshot_with(Rows.none(self.dim)), base=base)

    def _snapshot_with(self, rows: Rows) -> Snapshot:
        assert self.source is not None
        if self.padding_id is not None and self._padding_row().any():
            # It may have been evicted.
            rows = rows.over(Rows(np.array([self.padding_id]), self._padding_row()))
        return Snapshot(self.source.weights.initializer(self.name), self.edits.over(rows))

    def _set_gradient(self, handle: Tensor, ids: Ids, rows: Tensor) -> None:
        if self.padding_id is not None and ids.size == self.bound:
            # Only as a matrix does it train the padding, which must start from what it read as.
            padding = np.array([self.padding_id])
            if not np.array_equal(stored := self._stored(padding), self._padding_row()):
                self.write(padding, self._padding_row(), stored)
        # Only through `data` can a gradient have another shape than its parameter.
        gradient = torch.empty_like(handle)
        handle.grad = gradient
        gradient.data = rows
        self._gradient_ids, self._gradient_was_pushed = ids, False

    def _standing_gradient(self, handle: Tensor) -> Tensor | None:
        rows = handle.grad
        # zero_grad(set_to_none=False) leaves the last batch's rows, which must not count again.
        if rows is None or not len(rows) or (self._gradient_was_pushed and not rows.any()):
            return None
        return rows


class _Track(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, read: tuple[Table, Ids | None, Tensor]) -> Tensor:
        table, ids, rows = read
        ctx.place = handle, table, ids
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        handle, table, ids = ctx.place
        if ids is None:
            raise FailedPreconditionError(
                "the loss uses a paramd embedding's parameter, whose rows are too many to read; "
                "leave it out, and use weight_decay= or penalize the embedding's output"
            )
        try:
            torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        except RuntimeError:  # It refuses a leaf whose gradient is to be returned.
            raise FailedPreconditionError(
                f"torch.autograd.grad cannot return a gradient for embedding {table.name!r}, whose "
                "rows are on the server; leave its parameter out of the inputs, or use backward()"
            ) from None
        with torch._C.DisableTorchFunctionSubclass():
            table.add_gradient(handle, ids, gradients[0].detach().to_dense())
        return None, None
