"""`nn.Embedding(sparse=True)`: a table on the server, of which the module's weight is a copy."""

import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paramd._arrays import Floats, Ids
from paramd.torch._rows import RowSource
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


def refresh(source: RowSource, weights: Mapping[str, Tensor], ids: Mapping[str, Ids]) -> None:
    for name, rows in source.weights.lookup(ids, average=source.average).items():
        # Through `data`, so that it does not count as the program's own change.
        weight = weights[name].data
        weight[torch.from_numpy(ids[name])] = torch.from_numpy(rows).to(weight)


def refresh_all(source: RowSource, weights: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        for first in range(0, len(weight), _ROWS_AT_ONCE):
            ids = np.arange(first, min(first + _ROWS_AT_ONCE, len(weight)))
            refresh(source, weights, {name: ids})


def _do_nothing(*hook_arguments: object) -> None:
    """Stands for the hooks in a copy of the model, which keeps its weights to itself."""


class _Refresher:
    """A hook that brings other workers' updates in before they are needed."""

    def __init__(
        self, source: RowSource, name: str, weight: Tensor, versions: Mapping[str, int]
    ) -> None:
        self._source, self._name, self._weight, self._versions = source, name, weight, versions

    def _refresh(self, into: Tensor, ids: Ids | None = None) -> None:
        if self._weight._version != self._versions[self._name]:
            return  # The program has changed the weight, and may be about to assign it.
        if ids is None:
            refresh_all(self._source, {self._name: into})
        else:
            refresh(self._source, {self._name: into}, {self._name: ids})

    def __call__(self, module: nn.Module, given: tuple[Any, ...] | str, named: Any) -> None:
        if isinstance(given, str):  # The prefix of a state dict.
            self._refresh(self._weight)
            return
        ids = torch.unique(given[0] if given else named["input"]).long().cpu().numpy()
        # The module itself complains of those that are out of range.
        self._refresh(self._weight, ids[(ids >= 0) & (ids < len(self._weight))])

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        self._refresh(copy.deepcopy(self._weight, memo))
        return _do_nothing

    def __reduce__(self) -> tuple[Any, ...]:
        # In time for torch.save, which writes tensors last.
        self._refresh(self._weight)
        return functools.partial, (_do_nothing,)


def detach(module: nn.Module) -> None:
    for hook in _hooks.pop(module, []):
        hook.remove()


def attach(module: Any, source: RowSource, name: str, versions: Mapping[str, int]) -> None:
    """`versions` has what the weight's `_version` is unless the program has changed it."""
    detach(module)
    hook = _Refresher(source, name, module.weight, versions)
    _hooks[module] = [
        module.register_forward_pre_hook(hook, with_kwargs=True),
        module.register_state_dict_pre_hook(hook),
    ]
