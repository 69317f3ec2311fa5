"""`nn.Embedding(sparse=True)`: a table on the server, of which the module's weight is a copy."""

import contextlib
import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paramd._arrays import Floats, Ids
from paramd.torch._rows import RowSource, eager
from paramd.torch._staging import to_array

_ROWS_AT_ONCE = 2**16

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
    return np.arange(len(weight)), to_array(weight)


def gradient_rows(gradient: Tensor) -> tuple[Ids, Floats]:
    if not gradient.is_sparse:
        return all_rows(gradient)
    merged = gradient.coalesce()
    return merged.indices()[0].cpu().numpy(), to_array(merged.values())


def _in_parts(ids: Ids) -> Iterator[Ids]:
    return (ids[first : first + _ROWS_AT_ONCE] for first in range(0, len(ids), _ROWS_AT_ONCE))


def _put(weight: Tensor, ids: Ids, rows: Floats) -> Tensor:
    """Through `data`, so that it does not count as the program's own change."""
    converted = torch.from_numpy(rows).to(weight)
    weight.data.index_copy_(0, torch.from_numpy(ids).to(weight.device), converted)
    return converted


def load_rows(source: RowSource, name: str, weight: Tensor) -> None:
    for ids in _in_parts(np.arange(len(weight))):
        _put(weight, ids, source.weights.lookup(name, ids, average=source.average))


class TableCopy:
    """Other workers leave rows of it stale. A checksum of each row, as it came from the server,
    tells those from the rows that the program has edited."""

    def __init__(self, name: str, weight: Tensor, modules: list[nn.Module]) -> None:
        self.name, self.weight, self._modules = name, weight, modules
        self._factors = np.random.default_rng(0).integers(
            2**64, size=weight.shape[1], dtype=np.uint64
        )
        self._checksums = np.zeros(len(weight), np.uint64)
        self._version = weight._version
        self.was_loaded = False
        """From a state dict, which means every row, also one that it left as it was."""

    def attach(self, source: RowSource) -> None:
        self._source = source
        self.detach()
        reading, loading = _BeforeReading(self), _BeforeLoading(self)
        for module in self._modules:
            _hooks[module] = [
                module.register_forward_pre_hook(reading, with_kwargs=True),
                module.register_state_dict_pre_hook(reading),
                module.register_load_state_dict_pre_hook(loading),
            ]

    def detach(self) -> None:
        for module in self._modules:
            for hook in _hooks.pop(module, []):
                hook.remove()

    def is_changed(self) -> bool:
        """An edit through `data` is seen only in the rows that have a gradient."""
        if self.weight._version != self._version:
            return True
        gradient = self.weight.grad
        if gradient is None or not gradient.is_sparse:
            return False
        return bool(self._are_edited(torch.unique(gradient._indices()[0]).cpu().numpy()).any())

    def take(self, ids: Ids, rows: Floats) -> None:
        self._checksums[ids] = self._checksum(_put(self.weight, ids, rows))

    def overwrite(self) -> None:
        for ids in _in_parts(self._all_ids()):
            self._look_up(ids)
        self._settle()

    def refresh(self, ids: Ids | None = None) -> None:
        """Brings in other workers' updates. Edits stay, since they may be about to be assigned."""
        if self.was_loaded:
            return
        for part in _in_parts(self._all_ids() if ids is None else ids):
            self._look_up(part[~self._are_edited(part)])

    def edits(self) -> tuple[Ids, Floats]:
        if self.was_loaded:
            return all_rows(self.weight)
        edited = [part[self._are_edited(part)] for part in _in_parts(self._all_ids())]
        ids = np.concatenate(edited)
        return ids, to_array(self._rows(ids))

    def note_assigned(self, ids: Ids) -> None:
        for part in _in_parts(ids):
            self._checksums[part] = self._checksum(self._rows(part))
        self._settle()

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        values = self.weight.detach().to("cpu", copy=True)
        kept = self._checksums.copy(), self.was_loaded
        edits_in_place = self.weight._version - self._version
        try:
            yield
        finally:
            self.weight.detach().copy_(values)
            self._checksums, self.was_loaded = kept
            self._version = self.weight._version - edits_in_place

    def _settle(self) -> None:
        self._version, self.was_loaded = self.weight._version, False

    def _all_ids(self) -> Ids:
        return np.arange(len(self.weight))

    def _rows(self, ids: Ids) -> Tensor:
        return self.weight.detach().index_select(0, torch.from_numpy(ids).to(self.weight.device))

    def _look_up(self, ids: Ids) -> None:
        if ids.size:
            self.take(
                ids, self._source.weights.lookup(self.name, ids, average=self._source.average)
            )

    def _checksum(self, rows: Tensor) -> NDArray[np.uint64]:
        sums: NDArray[np.uint64] = np.einsum("ij,j", to_array(rows).view(np.uint32), self._factors)
        return sums

    def _are_edited(self, ids: Ids) -> NDArray[np.bool_]:
        return np.not_equal(self._checksum(self._rows(ids)), self._checksums[ids])


def _do_nothing(*hook_arguments: object) -> None:
    """Stands for the hooks in a copy of the model, which keeps its weights to itself."""


class _BeforeReading:
    """A hook that brings other workers' updates in before they are needed."""

    def __init__(self, table: TableCopy) -> None:
        self._table = table

    @eager
    def __call__(self, module: nn.Module, given: tuple[Any, ...] | str, named: Any) -> None:
        if isinstance(given, str):  # The prefix of a state dict.
            self._table.refresh()
            return
        ids = torch.unique(given[0] if given else named["input"]).long().cpu().numpy()
        # The module itself complains of those that are out of range.
        self._table.refresh(ids[(ids >= 0) & (ids < len(self._table.weight))])

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        self._table.refresh()
        copy.deepcopy(self._table.weight, memo).data.copy_(self._table.weight.data)
        return _do_nothing

    def __reduce__(self) -> tuple[Any, ...]:
        # In time for torch.save, which writes tensors last.
        self._table.refresh()
        return functools.partial, (_do_nothing,)


class _BeforeLoading:
    def __init__(self, table: TableCopy) -> None:
        self._table = table

    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        self._table.was_loaded |= prefix + "weight" in state

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_do_nothing,)
