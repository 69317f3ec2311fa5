"""Pools the rows of several tables with one lookup, and gives the tables their gradients."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paramd import _pooling
from paramd._arrays import Floats, Ids
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.torch._gradient import is_wanted
from paramd.torch._ids import to_ids
from paramd.torch._staging import to_array
from paramd.torch._table import Table, read_together

if TYPE_CHECKING:
    from paramd.torch.embedding import _TableModule


class Bags(NamedTuple):
    """A batch for some tables. It has all bags of one feature, and then those of the next."""

    modules: "list[_TableModule]"
    features: list[list[int]]
    """For each table, the numbers of the features that it pools."""
    feature_count: int
    ids: Tensor
    """A vector."""
    offsets: Tensor | None = None
    """Where each bag begins, and the last ends. Without them each id gives its own row."""
    weights: Tensor | None = None

    def batch_size(self) -> int:
        if self.offsets is None:
            return self.ids.shape[0]
        return (self.offsets.shape[0] - 1) // self.feature_count

    def checked_offsets(self) -> Ids:
        """In an array of their own."""
        if self.offsets is None:
            return np.arange(len(self.ids) + 1)
        offsets = to_ids(self.offsets).copy()
        check_offsets(offsets, len(self.ids))
        return offsets

    def ids_by_table(self, offsets: Ids) -> list[Ids]:
        ids, size = to_ids(self.ids), self.batch_size()
        parts = [
            [ids[offsets[feature * size] : offsets[(feature + 1) * size]] for feature in features]
            for features in self.features
        ]
        return [np.concatenate(own) if len(own) > 1 else own[0] for own in parts]


def check_offsets(offsets: Ids, id_count: int) -> None:
    if offsets.size > 1 and offsets[0] != 0:
        raise InvalidArgumentError(f"offsets must start at 0, but start at {offsets[0]}")
    if (wrong := offsets[(offsets < 0) | (offsets > id_count)]).size:
        raise InvalidArgumentError(f"offset {wrong[0]} is outside the {id_count} ids")
    if (drops := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        before, after = offsets[drops[0] : drops[0] + 2]
        raise InvalidArgumentError(f"offsets must not decrease, but {after} follows {before}")


class _Feature(NamedTuple):
    """One feature of one table."""

    places: Ids
    offsets: Ids
    """Among its own places."""
    span: slice
    """Of the batch's ids."""
    columns: slice
    """Of the result."""


class Pooling:
    """One pass over a batch, in float32 on the host. Its lists have an item for each table."""

    def __init__(self, bags: Bags, offsets: Ids) -> None:
        self.bags, self.offsets = bags, offsets
        self.ids: list[Ids] = []
        self.places: list[Ids] = []
        self.rows: list[Floats] = []
        """Only kept for the gradient of the weights."""
        self._weights = None if bags.weights is None else to_array(bags.weights).copy()
        self._means = [bags.offsets is not None and m.mode == "mean" for m in bags.modules]
        self._starts = [0]
        for module, features in zip(bags.modules, bags.features, strict=True):
            self._starts.append(self._starts[-1] + module.embedding_dim * len(features))

    def forward(self, *, keeps_rows: bool) -> Tensor:
        bags, tables = self.bags, [module._table for module in self.bags.modules]
        if any(Table.of(module.weight) is not module._table for module in bags.modules):
            raise FailedPreconditionError(
                "functional_call cannot replace a table of a collection or of a compiled model"
            )
        for table, given in zip(tables, bags.ids_by_table(self.offsets), strict=True):
            distinct = table.distinct(given)
            self.ids.append(distinct.ids)
            self.places.append(distinct.places)
        result = torch.empty(bags.batch_size(), self._starts[-1], dtype=torch.float32, device="cpu")
        pooled = result.numpy()
        for number, stored in enumerate(read_together(tables, self.ids)):
            module, table = bags.modules[number], tables[number]
            is_padding = None if table.padding_id is None else self.places[number] < 0
            rows, padding = table.as_used(
                self.ids[number],
                stored,
                is_padding is not None and bool(is_padding.any()),
                module.max_norm,
                module.norm_type,
            )
            if (dtype := module._anchor.dtype).itemsize < 4:
                rows = to_array(torch.tensor(rows, dtype=dtype, device="cpu"))
            for feature in self._features(number):
                _pooling.pool(*self._bags_of(feature, number), rows, pooled[:, feature.columns])
            if padding is not None and bags.offsets is None:
                pooled[is_padding] = padding
            if keeps_rows:
                self.rows.append(rows)
        return result

    def row_gradients(self, number: int, gradient: Floats) -> Tensor:
        """For the ids of one table."""
        shape = self.ids[number].size, self.bags.modules[number].embedding_dim
        result = torch.zeros(shape, dtype=torch.float32, device="cpu")
        for feature in self._features(number):
            own = gradient[:, feature.columns]
            _pooling.scatter(*self._bags_of(feature, number), own, result.numpy())
        return result

    def weight_gradients(self, gradient: Floats) -> Tensor:
        assert self.bags.weights is not None
        result = torch.zeros(len(self.bags.weights), dtype=torch.float32, device="cpu")
        for number, rows in enumerate(self.rows):
            for places, offsets, span, columns in self._features(number):
                own = gradient[:, columns]
                _pooling.add_weight_gradients(places, offsets, rows, own, result.numpy()[span])
        return result.to(self.bags.weights)

    def _bags_of(self, feature: _Feature, number: int) -> tuple[Ids, Ids, Floats | None, bool]:
        weights = None if self._weights is None else self._weights[feature.span]
        return feature.places, feature.offsets, weights, self._means[number]

    def _features(self, number: int) -> Iterator[_Feature]:
        size = (self.offsets.size - 1) // self.bags.feature_count
        dim = self.bags.modules[number].embedding_dim
        places, column = self.places[number], self._starts[number]
        for feature in self.bags.features[number]:
            offsets = self.offsets[feature * size : (feature + 1) * size + 1]
            first, end = int(offsets[0]), int(offsets[-1])
            columns = slice(column, column + dim)
            yield _Feature(places[: end - first], offsets - first, slice(first, end), columns)
            places, column = places[end - first :], column + dim


def pool_eagerly(bags: Bags) -> Tensor:
    handles = [module.weight for module in bags.modules]
    with torch._C.DisableTorchFunctionSubclass():
        pooled: Tensor = _Pool.apply(*handles, bags.weights, bags)
    return pooled


class _Pool(torch.autograd.Function):
    """Takes the tables' parameters, the weights of the `Bags`, and those."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *ctx.handles, _, bags = inputs
        ctx.pooling = pooling = Pooling(bags, bags.checked_offsets())
        return pooling.forward(keeps_rows=ctx.needs_input_grad[-2])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # It is freed as saved tensors are, and reading those refuses a second pass.
        _ = ctx.saved_tensors
        pooling, gradient = ctx.pooling, to_array(gradients[0].to_dense())
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.pooling
        nodes = [node for node, _ in ctx.next_functions[: len(ctx.handles)]]
        with torch._C.DisableTorchFunctionSubclass():
            for number in [number for number, node in enumerate(nodes) if is_wanted(node)]:
                handle = ctx.handles[number]
                rows = pooling.row_gradients(number, gradient).to(handle)
                handle.paramd_table.gradient.add(handle, pooling.ids[number], rows)
        weights = pooling.weight_gradients(gradient) if ctx.needs_input_grad[-2] else None
        return *[None] * len(nodes), weights, None
