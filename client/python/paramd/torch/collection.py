"""All of a model's bags in one module, which reads their rows in one lookup."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import register_pytree_node

from paramd.errors import InvalidArgumentError
from paramd.torch._bags import Bags
from paramd.torch._ids import check_integers
from paramd.torch._operators import pool
from paramd.torch.embedding import EmbeddingBag, flat_weights

# PyTorch calls none of these on a module within a model, as it does `children` or `train`.
_HIDDEN_METHODS = ("clear", "items", "keys", "pop", "type", "update", "values")


class KeyedJagged(Protocol):
    """What is used of TorchRec's `KeyedJaggedTensor`."""

    def keys(self) -> Sequence[str]: ...
    def values(self) -> Tensor: ...
    def offsets(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


@dataclass(eq=False)
class KeyedTensor:
    """Pooled features side by side. Its methods are those of its namesake in TorchRec."""

    _keys: list[str]
    _widths: list[int]
    _values: Tensor

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Tensor:
        """It has a row for each sample."""
        return self._values

    def key_dim(self) -> int:
        return 1

    def length_per_key(self) -> list[int]:
        return self._widths

    def offset_per_key(self) -> list[int]:
        """Each key's first column, and then the number of columns."""
        offsets = [0]
        for width in self._widths:
            offsets.append(offsets[-1] + width)
        return offsets

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._keys, self._values.split(self._widths, 1), strict=True))

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        number = self._keys.index(key)
        return self._values.narrow(1, sum(self._widths[:number]), self._widths[number])


# So that wrappers of a model, such as activation checkpointing, find the tensor in its output.
register_pytree_node(
    KeyedTensor,
    lambda keyed: ([keyed._values], (keyed._keys, keyed._widths)),
    lambda values, context: KeyedTensor(*context, *values),
)


class _Tables(nn.ModuleDict):
    """A table hides the method of its name, since PyTorch's tools find a module by `getattr`."""

    def __setitem__(self, name: str, table: nn.Module) -> None:
        self._modules[name] = table


def _table_or_method(name: str) -> property:
    def get(tables: _Tables) -> object:
        return tables[name] if name in tables else getattr(super(_Tables, tables), name)

    return property(get)


for _name in _HIDDEN_METHODS:
    setattr(_Tables, _name, _table_or_method(_name))


class EmbeddingBagCollection(nn.Module):
    """Pools the features of a batch in several tables, with one lookup for all.

    Args:
        tables: By name, bags whose mode is "sum" or "mean". They are kept in `embedding_bags`.
        features: By table, the features that it pools. The default is one with the table's name.
        is_weighted: Whether the weights of a `KeyedJaggedTensor` are used, as in TorchRec.
    """

    def __init__(
        self,
        tables: Mapping[str, EmbeddingBag],
        features: Mapping[str, Sequence[str]] | None = None,
        *,
        is_weighted: bool = False,
    ) -> None:
        super().__init__()
        _check_tables(tables)
        self._features = _features_by_table(list(tables), features or {})
        self._is_weighted = bool(is_weighted)
        self.embedding_bags = _Tables(tables)
        uses = Counter(feature for own in self._features.values() for feature in own)
        self.feature_names = list(uses)
        """In the order that plain ids must have them."""
        self._keys = [
            feature if uses[feature] == 1 else f"{feature}@{table}"
            for table, own in self._features.items()
            for feature in own
        ]

    def is_weighted(self) -> bool:
        return self._is_weighted

    def forward(
        self,
        input: Tensor | KeyedJagged,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> KeyedTensor:
        """Pools each table's features. One that several tables pool has the key "feature@table".

        Args:
            input: A `KeyedJaggedTensor`, or ids of shape [features, samples, ids in a bag], or a
                vector with all bags of the first feature, then those of the second, and so on.
            offsets: For a vector, where each bag begins, and then where the last one ends.
            per_sample_weights: In the shape of the ids. All tables must then have the mode "sum".
        """
        bags = self._bags(input, offsets, per_sample_weights)
        pairs = zip(bags.modules, bags.features, strict=True)
        widths = [module.embedding_dim for module, features in pairs for _ in features]
        return KeyedTensor(list(self._keys), widths, pool(bags))

    def _bags(self, input: Any, offsets: Any = None, weights: Any = None) -> Bags:
        names = self.feature_names
        if not isinstance(input, Tensor):
            if offsets is not None or weights is not None:
                raise InvalidArgumentError("a KeyedJaggedTensor brings its own offsets and weights")
            names, input, offsets, weights = self._unpacked(input)
        check_integers("ids", input)
        modules: list[Any] = [self.embedding_bags[table] for table in self._features]
        first = modules[0]._anchor
        for table, module in zip(self._features, modules, strict=True):
            _check_pooling(table, module)
            if module._anchor.dtype != first.dtype or module._anchor.device != first.device:
                raise InvalidArgumentError("a collection's tables must have one dtype and device")
        if weights is not None:
            weights = flat_weights(weights, input, [module.mode for module in modules])
        offsets = _all_offsets(input, offsets, len(names))
        numbers = {name: number for number, name in enumerate(names)}
        features = [[numbers[name] for name in own] for own in self._features.values()]
        return Bags(modules, features, len(names), input.reshape(-1), offsets, weights)

    def _unpacked(self, jagged: Any) -> tuple[list[str], Tensor, Tensor, Tensor | None]:
        if not (hasattr(jagged, "keys") and hasattr(jagged, "offsets")):
            raise InvalidArgumentError(
                f"a collection takes a tensor of ids or a KeyedJaggedTensor, not {type(jagged)}"
            )
        if hasattr(jagged, "variable_stride_per_key") and jagged.variable_stride_per_key():
            raise InvalidArgumentError("all keys of a KeyedJaggedTensor must have one batch size")
        if hasattr(jagged, "inverse_indices_or_none") and jagged.inverse_indices_or_none():
            raise InvalidArgumentError("a KeyedJaggedTensor must not have inverse indices")
        names = list(jagged.keys())
        for name in self.feature_names:
            if name not in names:
                raise InvalidArgumentError(f"the KeyedJaggedTensor lacks the feature {name!r}")
        weights = jagged.weights_or_none() if self._is_weighted else None
        if self._is_weighted and weights is None:
            raise InvalidArgumentError("the collection is weighted, but its input has no weights")
        return names, jagged.values(), jagged.offsets(), weights


def _check_tables(tables: Mapping[str, EmbeddingBag]) -> None:
    if not isinstance(tables, Mapping) or not tables:
        raise InvalidArgumentError("a collection takes a dict of one or more tables by name")
    for name, bag in tables.items():
        is_name = isinstance(name, str) and name and "." not in name
        if not is_name or (hasattr(nn.ModuleDict(), name) and name not in _HIDDEN_METHODS):
            raise InvalidArgumentError(
                f"no module in PyTorch can be called {name!r}; give the table another name, and "
                "list this one among its features"
            )
        if not isinstance(bag, EmbeddingBag):
            raise InvalidArgumentError(
                f"table {name!r} must be a paramd.torch.EmbeddingBag, not {type(bag)}"
            )
        _check_pooling(name, bag)
    if len(set(tables.values())) < len(tables):
        raise InvalidArgumentError("a table comes twice; list it once, with several features")


def _check_pooling(name: str, bag: EmbeddingBag) -> None:
    if bag.mode == "max" or bag.scale_grad_by_freq:
        raise InvalidArgumentError(
            f'table {name!r} has the mode "max" or scale_grad_by_freq, which a collection lacks; '
            "call it by itself"
        )


def _features_by_table(
    tables: list[str], features: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    for table, own in features.items():
        if table not in tables:
            raise InvalidArgumentError(f"features has {table!r}, but the tables are {tables}")
        is_list = isinstance(own, list | tuple) and all(isinstance(name, str) for name in own)
        if not (is_list and 0 < len(own) == len(set(own))):
            raise InvalidArgumentError(
                f"the features of table {table!r} must be a list of distinct names, not {own!r:.80}"
            )
    return {table: list(features.get(table, [table])) for table in tables}


def _all_offsets(ids: Tensor, offsets: Any, feature_count: int) -> Tensor:
    if offsets is None:
        if ids.is_nested or ids.dim() != 3 or ids.shape[0] != feature_count:
            raise InvalidArgumentError(
                f"without offsets, ids must have the shape [{feature_count} features, samples, ids "
                "in a bag]"
            )
        return torch.arange(feature_count * ids.shape[1] + 1, device="cpu") * ids.shape[2]
    check_integers("offsets", offsets)
    if ids.dim() != 1 or offsets.dim() != 1:
        raise InvalidArgumentError("ids and offsets must both be vectors")
    if offsets.shape[0] == 0 or (offsets.shape[0] - 1) % feature_count:
        raise InvalidArgumentError(
            f"there are {offsets.shape[0]} offsets, but {feature_count} features need one each for "
            "every sample, and one more for the end"
        )
    checked: Tensor = offsets
    return checked
