"""Lookups as PyTorch's custom operators, so that `torch.compile` keeps a model in one graph.

No result's shape depends on the ids' values. What the backward pass needs has a size that does, so
it is packed into the start of a tensor that is large enough for any batch. The schemas are spelt
out, since older releases of PyTorch cannot read these annotations.
"""

import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramd._arrays import Ids
from paramd.torch._anchor import Anchor
from paramd.torch._bags import Bags, Pooling, check_offsets, pool_eagerly
from paramd.torch._ids import to_ids
from paramd.torch._staging import to_array

_backward_calls = itertools.count()


def pool(bags: Bags) -> Tensor:
    """One row for each sample, of the first table's type and device."""
    anchors = [module._anchor for module in bags.modules]
    if torch.compiler.is_compiling():
        pooled: Tensor = torch.ops.paramd.pool(
            [anchor.tensor for anchor in anchors],
            [anchor.key for anchor in anchors],
            *(bags.ids, bags.offsets, bags.weights),
            [feature for own in bags.features for feature in own],
            [len(own) for own in bags.features],
            bags.feature_count,
            [module.embedding_dim for module in bags.modules],
            bags.weights is not None and bags.weights.requires_grad,
        )[0]
    else:
        pooled = pool_eagerly(bags)
    return pooled.to(anchors[0].device, anchors[0].dtype)


def bags_from(keys: list[int], features: list[int], counts: list[int], *later_fields: Any) -> Bags:
    """An operator takes no lists of lists, so `counts` cuts `features` by table."""
    flat = iter(features)
    nested = [list(itertools.islice(flat, count)) for count in counts]
    return Bags([Anchor.of(key).module for key in keys], nested, *later_fields)


def _host(size: int | tuple[int, int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu")


def _results(
    tensors: list[Tensor],
    keys: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    features: list[int],
    counts: list[int],
    feature_count: int,
    dims: list[int],
    keeps_rows: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Empty tensors for the pooled rows, for the integers to keep, and for the rows to keep."""
    offset_count = ids.shape[0] + 1 if offsets is None else offsets.shape[0]
    width = sum(dim * count for dim, count in zip(dims, counts, strict=True))
    most_ids = ids.shape[0] * max(Counter(map(int, features)).values())
    return (
        _host(((offset_count - 1) // feature_count, width)),
        _host(2 + 3 * len(keys) + offset_count + 2 * most_ids, torch.int64),
        _host(most_ids * max(dims) if keeps_rows else 0),
    )


def _pack(arrays: list[Ids], packed: Tensor) -> None:
    parts = [np.array([array.size for array in arrays]), *arrays]
    np.concatenate(parts, out=packed.numpy()[: sum(part.size for part in parts)])


def _unpack(packed: Tensor, count: int) -> list[Ids]:
    """Copies, since the graph may use the tensor's memory again."""
    sizes, values = np.split(packed.numpy(), [count])
    return [part.copy() for part in np.split(values, sizes.cumsum())[:-1]]


@torch.library.custom_op(
    "paramd::pool",
    mutates_args=(),
    schema="(Tensor[] tensors, Tensor[] keys, Tensor ids, Tensor? offsets, Tensor? weights, "
    "int[] features, int[] counts, int feature_count, int[] dims, bool keeps_rows) "
    "-> (Tensor, Tensor, Tensor)",
)
def _pool(
    tensors: list[Tensor],
    keys: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    features: list[int],
    counts: list[int],
    feature_count: int,
    dims: list[int],
    keeps_rows: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    layout, numbers = (features, counts, feature_count), [int(key) for key in keys]
    bags = bags_from(numbers, *layout, ids, offsets, weights)
    pooling = Pooling(bags, bags.checked_offsets())
    pooled = pooling.forward(keeps_rows=keeps_rows)
    _, integers, rows = _results(tensors, keys, ids, offsets, weights, *layout, dims, keeps_rows)
    _pack([np.array(numbers), pooling.offsets, *pooling.ids, *pooling.places], integers)
    if kept := [own.ravel() for own in pooling.rows]:
        np.concatenate(kept, out=rows.numpy()[: sum(own.size for own in kept)])
    return pooled, integers, rows


_pool.register_fake(_results)


@torch.library.custom_op(
    "paramd::pool_backward",
    mutates_args=(),
    schema="(Tensor gradient, Tensor integers, Tensor rows, Tensor? weights, int[] features, "
    "int[] counts, int feature_count, bool has_offsets, bool[] trained, bool keeps_rows, int call) "
    "-> (Tensor, Tensor)",
)
def _pool_backward(
    gradient: Tensor,
    integers: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    features: list[int],
    counts: list[int],
    feature_count: int,
    has_offsets: bool,
    trained: list[bool],
    keeps_rows: bool,
    call: int,
) -> tuple[Tensor, Tensor]:
    """Returns gradients for the anchors, which keep it in the graph, and for the weights."""
    keys, offsets, *arrays = _unpack(integers, 2 + 2 * len(counts))
    given = torch.from_numpy(offsets) if has_offsets else None
    bags = bags_from(keys.tolist(), features, counts, feature_count, _host(0), given, weights)
    pooling, values = Pooling(bags, offsets), to_array(gradient)
    pooling.ids, pooling.places = arrays[: len(counts)], arrays[len(counts) :]
    kept = rows.numpy()
    for number, (module, ids) in enumerate(zip(bags.modules, pooling.ids, strict=True)):
        if trained[number]:
            module._anchor.offer(ids, pooling.row_gradients(number, values))
        if keeps_rows:
            own, kept = np.split(kept, [ids.size * module.embedding_dim])
            pooling.rows.append(own.reshape(ids.size, module.embedding_dim))
    return _host(len(counts)).zero_(), pooling.weight_gradients(values) if keeps_rows else _host(0)


@_pool_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, _, weights, *_, trained, keeps_rows, _ = arguments
    return _host(len(trained)), weights.new_empty(weights.shape) if keeps_rows else _host(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    tensors, _, _, offsets, weights, *layout, _, ctx.keeps_rows = inputs
    ctx.save_for_backward(*output[1:], weights)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.form = *layout, offsets is not None, [tensor.requires_grad for tensor in tensors]


def _backward(ctx: Any, gradient: Tensor, *_: Tensor | None) -> tuple[Any, ...]:
    # The number keeps a compiler from merging two equal calls, each of which adds a gradient.
    anchors, weights = _pool_backward(
        gradient, *ctx.saved_tensors, *ctx.form, ctx.keeps_rows, next(_backward_calls)
    )
    keys = [None] * len(anchors)
    return [*anchors.split(1)], keys, None, None, weights if ctx.keeps_rows else None, *[None] * 5


_pool.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op(
    "paramd::checked_offsets",
    mutates_args=(),
    schema="(Tensor offsets, SymInt id_count) -> Tensor",
)
def checked_offsets(offsets: Tensor, id_count: int) -> Tensor:
    """For bags that PyTorch pools, which trusts their offsets."""
    check_offsets(to_ids(offsets), id_count)
    return offsets.clone()


@checked_offsets.register_fake
def _(offsets: Tensor, id_count: int) -> Tensor:
    return torch.empty_like(offsets)
