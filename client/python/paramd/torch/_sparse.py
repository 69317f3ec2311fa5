"""`nn.Embedding(sparse=True)`: a table on the server, of which the module's weight is a copy."""

import contextlib
import copy
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paramd._arrays import Floats, Ids
from paramd.torch._hooks import JobHook, do_nothing
from paramd.torch._ids import distinct_ids
from paramd.torch._rows import RowSource, differing, eager, renormed
from paramd.torch._sharing import Backoff
from paramd.torch._snapshot import matrix_rows
from paramd.torch._staging import to_array
from paramd.torch._watch import Watch

_ROWS_AT_ONCE = 2**16
# A pass over so many weights costs little beside a step.
_FEW_WEIGHTS = 2**15
# Sharing that lasts so many steps was worth its pass over the table.
_LASTING_STEPS = 64

# Those of the latest optimizer.
_hooks: weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]] = weakref.WeakKeyDictionary()


def sparse_modules(model: nn.Module | None) -> dict[int, list[nn.Module]]:
    """By the `id` of a weight that only sparse embeddings use: those embeddings."""
    users = defaultdict(list)
    for module in () if model is None else model.modules():
        for parameter in module.parameters(recurse=False):
            users[id(parameter)].append(module)
    return {
        key: modules
        for key, modules in users.items()
        if all(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in modules)
    }


def all_rows(weight: Tensor) -> tuple[Ids, Floats]:
    """A copy, since memory that NumPy has seen can no longer be watched."""
    rows = matrix_rows(weight)
    return rows.ids, rows.values


def _in_parts(ids: Ids) -> Iterator[Ids]:
    return (ids[first : first + _ROWS_AT_ONCE] for first in range(0, len(ids), _ROWS_AT_ONCE))


def _put(weight: Tensor, ids: Ids, rows: Floats) -> None:
    weight.index_copy_(
        0, torch.from_numpy(ids).to(weight.device), torch.from_numpy(rows).to(weight)
    )


def load_rows(source: RowSource, name: str, weight: Tensor) -> None:
    for ids in _in_parts(np.arange(len(weight))):
        _put(weight.detach(), ids, source.weights.lookup(name, ids, average=source.average))


class TableCopy:
    """A sparse embedding's weight, whose rows other workers leave stale. The rows as they came from
    the server tell those from the ones that the program has edited.

    Where it can, the weight shares its memory with those until it is written. Otherwise an edit
    through `data` is found in a row when that is used, and in all before they are saved.
    """

    def __init__(self, name: str, weight: Tensor, modules: list[Any]) -> None:
        self.name, self.weight, self._modules = name, weight, modules
        self.was_loaded = False
        """From a state dict, which means every row, also one that it left as it was."""
        self.was_read = False
        """Into a state dict, since the last push."""
        self.moving: Ids | None = None
        """The rows that get a gradient in every step, for the sake of their momentum."""
        self.is_edited_whole = False
        """In this step of a sync job. If so, the next edit is likely to read every row too."""
        self._version = weight._version
        self._maybe_edited: list[Ids] = []
        self._watch: Watch | None = None
        self._was_written = False
        self._maybe_edited_count = 0
        self._backoff = Backoff(_LASTING_STEPS)
        self._hooks: list[RemovableHandle] = []

    def attach(self, source: RowSource) -> None:
        self._source = source
        self._read = np.empty(self.weight.shape, np.float32)
        self.overwrite()
        if self._is_due_to_share():
            self._share()
        reading, loading = _BeforeReading(self), _BeforeLoading(self)
        for module in self._modules:
            for earlier in _hooks.pop(module, []):
                earlier.remove()
            _hooks[module] = [
                module.register_forward_pre_hook(reading, with_kwargs=True),
                module.register_state_dict_pre_hook(reading),
                module.register_load_state_dict_pre_hook(loading),
            ]
            self._hooks += _hooks[module]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def gradient(self) -> tuple[Ids, Floats] | None:
        gradient = self.weight.grad
        if gradient is None:
            return None
        if gradient.is_sparse:
            merged = gradient.coalesce()
            ids, rows = merged.indices()[0].cpu().numpy(), to_array(merged.values())
        else:
            ids, rows = all_rows(gradient)
        if self.moving is None:
            return ids, rows
        self.moving = np.union1d(self.moving, ids)
        padded = np.zeros((self.moving.size, rows.shape[1]), np.float32)
        padded[np.searchsorted(self.moving, ids)] = rows
        return self.moving, padded

    def take(self, ids: Ids, rows: Floats) -> None:
        if not self._is_shared():
            # Through `data`, so that it does not count as the program's own change.
            _put(self.weight.data, ids, rows)
        self._read[ids] = rows

    def overwrite(self) -> None:
        for ids in _in_parts(self._all_ids()):
            self._look_up(ids)
        self._mark_synced()

    def refresh(self, ids: Ids | None = None) -> None:
        """Brings in other workers' updates, but for the rows that have been edited."""
        if self.was_loaded:
            return
        for part in _in_parts(self._all_ids() if ids is None else ids):
            if (edited := self._edited(part)).size:
                self._note_maybe_edited(edited)
                part = np.setdiff1d(part, edited, assume_unique=True)
            self._look_up(part)

    def prepare(self, module: Any, input: Tensor) -> None:
        """For a forward pass."""
        ids = distinct_ids(input)[0]
        # The module itself complains of those that are out of range.
        ids = ids[(ids >= 0) & (ids < len(self.weight))]
        self.refresh(ids)
        if module.max_norm is not None:
            # It is about to write these rows, and no others.
            self._note_maybe_edited(ids)
            self._version += 1

    def edited_ids(self, *, before_push: bool) -> Ids:
        """Call `note_sent` once the job has those rows, also if there are none."""
        self._backoff.steps += before_push
        if self._is_shared():
            return np.empty(0, np.int64)
        may_be_anywhere = self._was_written or self.weight._version != self._version
        is_cheap = self.weight.numel() <= _FEW_WEIGHTS
        is_whole = may_be_anywhere or is_cheap or not before_push or self._is_due_to_share()
        ids = self._all_ids() if is_whole else self._used_ids()
        return np.concatenate([ids[:0], *map(self._edited, _in_parts(ids))])

    def edit(self, ids: Ids, *, overwrite: bool) -> tuple[Ids, Floats, Floats]:
        """For `Job.edit`."""
        before, after = self._read[ids], to_array(self._rows(ids))
        norms = self._norms()
        if not (norms or overwrite or self._source.has_sync_peers):
            return ids, before, after
        present = self._source.weights.lookup(self.name, ids)
        if overwrite:
            return ids, present, after
        # Another worker may have shortened the same rows, and the two changes must not add up.
        for norm in norms:
            moved = self._are_renormed(before, after, norm) & (present != before).any(1)
            before[moved], after[moved] = present[moved], renormed(present[moved], *norm)
        if not self._source.has_sync_peers:
            return ids, before, after
        self.is_edited_whole = 2 * ids.size > len(self.weight)
        # Every rank makes the edit, and the one that trained a row last has that row as it is.
        is_current = (present == before).all(1)
        return ids[is_current], before[is_current], after[is_current]

    def could_be_edited_twice(self, ids: Ids | None) -> bool:
        """As for a `Table`. `ids` are the edited rows, or None after a load."""
        if ids is None:
            return self.was_read
        before, after = self._read[ids], to_array(self._rows(ids))
        renorms = (self._are_renormed(before, after, norm).all() for norm in self._norms())
        return bool(ids.size) and not any(renorms)

    def note_sent(self, ids: Ids) -> None:
        if not self._is_shared():
            for part in _in_parts(ids):
                self._read[part] = to_array(self._rows(part))
            if self._is_due_to_share():
                self._share()
        self._mark_synced()

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        values = None if self._is_shared() else self.weight.detach().to("cpu", copy=True)
        read, kept = self._read.copy(), (self.was_loaded, self._was_written, self._maybe_edited)
        edits_in_place = self.weight._version - self._version
        try:
            yield
        finally:
            if not self._is_shared():
                self.weight.detach().copy_(torch.from_numpy(read) if values is None else values)
            self._read[...] = read
            self.was_loaded, self._was_written, self._maybe_edited = kept
            self._version = self.weight._version - edits_in_place

    def _norms(self) -> set[tuple[float, float]]:
        return {(m.max_norm, m.norm_type) for m in self._modules if m.max_norm is not None}

    def _are_renormed(self, before: Floats, after: Floats, norm: tuple[float, float]) -> Any:
        tolerance = 4 * torch.finfo(self.weight.dtype).eps + 1e-6
        return np.isclose(after, renormed(before, *norm), rtol=tolerance, atol=0).all(1)

    def _is_due_to_share(self) -> bool:
        is_plain = self.weight.is_cpu and self.weight.dtype == torch.float32
        is_read_only = all(module.max_norm is None for module in self._modules)
        return is_plain and is_read_only and self._backoff.is_due()

    def _share(self) -> None:
        """The weight must have no unsent edits."""
        self._watch = Watch(self.weight)
        self._read, self._backoff.steps = self._watch.values, 0

    def _is_shared(self) -> bool:
        if self._watch is None:
            return False
        if self._watch.is_shared():
            return True
        self._read, self._watch, self._was_written = self._watch.values, None, True
        self._backoff.note_end()
        return False

    def _mark_synced(self) -> None:
        self._version, self._maybe_edited = self.weight._version, []
        self.was_loaded = self._was_written = False

    def _note_maybe_edited(self, ids: Ids) -> None:
        self._maybe_edited.append(ids)
        self._maybe_edited_count += ids.size
        # An evaluation may go on for long without a step.
        if self._maybe_edited_count > 2 * len(self.weight):
            self._maybe_edited, self._maybe_edited_count = (
                [np.unique(np.concatenate(self._maybe_edited))],
                0,
            )

    def _all_ids(self) -> Ids:
        return np.arange(len(self.weight))

    def _used_ids(self) -> Ids:
        parts = [np.empty(0, np.int64) if self.moving is None else self.moving, *self._maybe_edited]
        if (gradient := self.weight.grad) is not None:
            if not gradient.is_sparse:
                return self._all_ids()
            parts.append(gradient._indices()[0].cpu().numpy())
        return np.unique(np.concatenate(parts))

    def _rows(self, ids: Ids) -> Tensor:
        return self.weight.detach().index_select(0, torch.from_numpy(ids).to(self.weight.device))

    def _look_up(self, ids: Ids) -> None:
        if ids.size:
            self.take(
                ids, self._source.weights.lookup(self.name, ids, average=self._source.average)
            )

    def _edited(self, ids: Ids) -> Ids:
        if self._is_shared():
            return ids[:0]
        rows = self._rows(ids)
        return ids[differing(rows, torch.from_numpy(self._read[ids]).to(rows))]


class _BeforeReading(JobHook):
    """A hook that brings other workers' updates in before they are needed."""

    def __init__(self, table: TableCopy) -> None:
        self._table = table

    @eager
    def __call__(self, module: nn.Module, given: tuple[Any, ...] | str, named: Any) -> None:
        if isinstance(given, str):  # The prefix of a state dict.
            self._table.refresh()
            self._table.was_read |= not self._table.was_loaded
        else:
            self._table.prepare(module, given[0] if given else named["input"])

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        self._table.refresh()
        copy.deepcopy(self._table.weight, memo).data.copy_(self._table.weight.data)
        return do_nothing

    def __reduce__(self) -> tuple[Any, ...]:
        # In time for torch.save, which writes tensors last.
        self._table.refresh()
        return super().__reduce__()


class _BeforeLoading(JobHook):
    """A hook that notes when a state dict replaces the weight."""

    def __init__(self, table: TableCopy) -> None:
        self._table = table

    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        shape = getattr(state.get(prefix + "weight"), "shape", None)
        self._table.was_loaded |= shape == self._table.weight.shape
