"""Checks and deduplicates the ids that a model is given."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paramd import _pooling
from paramd._arrays import Ids
from paramd.errors import InvalidArgumentError


@dataclass(frozen=True, eq=False)
class Distinct:
    """One table's ids in one batch. The arrays are never written."""

    given: Ids
    ids: Ids
    """Each of them once, in ascending order, without the padding."""
    places: Ids
    """Where each given one is among `ids`, or -1 for the padding."""

    @staticmethod
    def of(given: Ids, padding_id: int | None) -> "Distinct":
        # A copy, since it is compared with later batches, which may reuse its memory.
        given = given.copy()
        return Distinct(given, *_pooling.deduplicate(given, padding_id))


def check_integers(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArgumentError(f"{name} must be a tensor of integers, not {type(value)}")
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise InvalidArgumentError(f"{name} must be a tensor of integers, not {value.dtype}")


def signed(ids: Tensor) -> Tensor:
    """Unsigned ids from 2^63 up stand for the negative ones with the same bits."""
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()


def flat_ids(ids: Any) -> Tensor:
    """Of a tensor of any shape, which may be nested."""
    check_integers("ids", ids)
    if not ids.is_nested:
        flat: Tensor = ids.reshape(-1)
    elif ids.layout == torch.jagged:
        flat = ids.values().reshape(-1)
    else:
        flat = torch.cat([part.flatten() for part in ids.unbind()])
    return flat


def to_ids(flat: Tensor) -> Ids:
    """Shares the tensor's memory if it can."""
    return signed(flat).cpu().contiguous().numpy()


def distinct_ids(ids: Any) -> tuple[Ids, Tensor]:
    """The ids in ascending order, and where each of those given is among them."""
    distinct, found = _pooling.deduplicate(to_ids(flat_ids(ids)), None)
    places = torch.from_numpy(found).to(ids.device)
    if not ids.is_nested:
        return distinct, places.view(ids.shape)
    if ids.layout == torch.jagged:
        # With the same offsets, so that the result has the same ragged size.
        return distinct, torch.nested.nested_tensor_from_jagged(
            places.view(ids.values().shape),
            ids.offsets(),
            ids.lengths(),
            ids._ragged_idx,
            ids._maybe_min_seqlen,
            ids._maybe_max_seqlen,
        )
    parts = ids.unbind()
    pieces = zip(places.split([part.numel() for part in parts]), parts, strict=True)
    return distinct, torch.nested.nested_tensor([piece.view(part.shape) for piece, part in pieces])
