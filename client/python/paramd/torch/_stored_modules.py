"""What embeddings become once they hold an export: modules that `torch.export` can trace.

A module changes its class in place, so whatever refers to it, and its hooks, stay as they are.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paramd.errors import FailedPreconditionError
from paramd.torch._ids import check_integers, distinct_ids, signed
from paramd.torch._stored_table import StoredTable
from paramd.torch.collection import EmbeddingBagCollection, KeyedTensor
from paramd.torch.embedding import Embedding, EmbeddingBag, flat_weights


def _checked_offsets(offsets: Tensor, ids: Tensor) -> Tensor:
    """`offsets` says where each bag begins, and the last ends."""
    offsets = signed(offsets).to(ids.device)
    ascend = (offsets[1:] >= offsets[:-1]).all() & (offsets[-1] <= ids.shape[0])
    torch._assert_async(
        ascend & (offsets[:-1][:1] == 0).all(), "offsets must ascend from 0, within the ids"
    )
    return offsets


class _Changed(nn.Module):
    """A pickle names the class that the module had, since its present one is made at run time."""

    _unchanged: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new, (self._unchanged,), self.__getstate__()  # type: ignore[no-untyped-call]


class Stored(_Changed):
    """An embedding whose rows are in `stored`, and take no gradient."""

    stored: StoredTable
    _anchor: Tensor
    """It has the type and the device of the results."""
    _zero_id: int | None
    """The padding, unless that has been written."""
    num_embeddings: int | None
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float

    # In place of those that serve a table on the shards.
    named_buffers = nn.Module.named_buffers
    _apply = nn.Module._apply
    _save_to_state_dict = nn.Module._save_to_state_dict
    _load_from_state_dict = nn.Module._load_from_state_dict
    __setattr__ = nn.Module.__setattr__
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__

    @property
    def weight(self) -> Tensor:
        """The matrix, which is made anew each time."""
        if self.num_embeddings is None:
            raise FailedPreconditionError("an embedding without num_embeddings has no matrix")
        return self._written_rows(torch.arange(self.num_embeddings, device=self._anchor.device))

    table = weight

    def reset_parameters(self) -> None:
        raise FailedPreconditionError("an embedding that holds an export cannot be reset")

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def _written_rows(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.stored(ids)
        if self._zero_id is not None:
            rows = rows.masked_fill((ids == self._zero_id).unsqueeze(-1), 0)
        return rows.to(self._anchor.dtype)

    def _rows(self, input: Tensor) -> Tensor:
        ids = signed(input).to(self._anchor.device)
        if self.num_embeddings is not None:
            torch._assert_async(
                ((ids >= 0) & (ids < self.num_embeddings)).all(),
                f"an id is outside the embedding's {self.num_embeddings} rows",
            )
        rows = self._written_rows(ids)
        if self.max_norm is None:
            return rows
        # As torch.embedding_renorm_ does.
        norms = torch.linalg.vector_norm(rows, self.norm_type, -1, keepdim=True)
        return torch.where(norms > self.max_norm, rows * (self.max_norm / (norms + 1e-7)), rows)

    def _rows_of_nested(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct ids, each given id's place among them, and their rows."""
        distinct, places = distinct_ids(input)
        ids = torch.from_numpy(distinct)
        return ids, places.to(self._anchor.device), self._rows(ids)


class _StoredEmbedding(Stored):
    def forward(self, input: Tensor) -> Tensor:
        check_integers("ids", input)
        if input.is_nested:
            return functional.embedding(*self._rows_of_nested(input)[1:])
        return self._rows(input)


class _StoredBag(Stored):
    mode: str
    _all_offsets = EmbeddingBag._all_offsets

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        check_integers("ids", input)
        if input.is_nested:
            return self._pooled_nested(input, per_sample_weights)
        weights = per_sample_weights
        weights = None if weights is None else flat_weights(weights, input, [self.mode])
        ids = signed(input).reshape(-1).to(self._anchor.device)
        offsets = _checked_offsets(self._all_offsets(input, offsets), ids)  # type: ignore[misc]
        places = torch.arange(ids.shape[0], device=ids.device)
        bags = torch.searchsorted(offsets[1:].contiguous(), places, right=True)
        return self._pooled(ids, bags, offsets.shape[0] - 1, weights)

    def _pooled(self, ids: Tensor, bags: Tensor, count: int, weights: Tensor | None) -> Tensor:
        """Each id goes into its bag. One more bag, which is dropped, takes those that have none."""
        if self.padding_idx is not None:
            bags = torch.where(ids == self.padding_idx, count, bags)
        dtype = torch.promote_types(self._anchor.dtype, torch.float32)
        rows = self._rows(ids).to(dtype)
        if weights is not None:
            rows = rows * weights.to(rows).unsqueeze(-1)
        pooled = rows.new_zeros((count + 1, self.embedding_dim))
        if self.mode == "max":
            targets = bags.unsqueeze(-1).expand_as(rows)
            pooled = pooled.scatter_reduce(0, targets, rows, "amax", include_self=False)
        else:
            pooled = pooled.index_add(0, bags, rows)
        if self.mode == "mean":
            sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
            pooled = pooled / sizes.clamp(min=1).unsqueeze(-1)
        return pooled[:count].to(self._anchor.dtype)

    def _pooled_nested(self, input: Tensor, weights: Tensor | None) -> Tensor:
        ids, places, rows = self._rows_of_nested(input)
        padding = [] if self.padding_idx is None else (ids == self.padding_idx).nonzero().tolist()
        return functional.embedding_bag(
            places,
            rows,
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=True,
            padding_idx=padding[0][0] if padding else None,
        )


class _StoredCollection(_Changed, EmbeddingBagCollection):
    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> KeyedTensor:
        batch = self._bags(input, offsets, per_sample_weights)
        modules: list[Any] = batch.modules
        assert batch.offsets is not None
        ids = signed(batch.ids).to(modules[0]._anchor.device)
        weights = None if batch.weights is None else batch.weights.to(ids.device)
        offsets = _checked_offsets(batch.offsets, ids)
        starts = offsets[:-1].reshape(batch.feature_count, -1)
        lengths = offsets[1:].reshape(batch.feature_count, -1) - starts
        count, pooled = starts.shape[1], []
        for module, features in zip(modules, batch.features, strict=True):
            for feature in features:
                bags = torch.repeat_interleave(lengths[feature])
                places = torch.arange(bags.shape[0], device=ids.device) + offsets[feature * count]
                own = None if weights is None else weights.index_select(0, places)
                pooled.append(module._pooled(ids.index_select(0, places), bags, count, own))
        widths = [part.shape[1] for part in pooled]
        return KeyedTensor(list(self._keys), widths, torch.cat(pooled, 1))


_MIXINS: dict[type[nn.Module], type[_Changed]] = {
    Embedding: _StoredEmbedding,
    EmbeddingBag: _StoredBag,
    nn.Embedding: _StoredEmbedding,
    nn.EmbeddingBag: _StoredBag,
    EmbeddingBagCollection: _StoredCollection,
}


@functools.cache
def _changed_class(cls: type) -> type[Any]:
    """A subclass keeps its own methods, and their `super()` leads to the mixin."""
    base: type = next(known for known in cls.__mro__ if known in _MIXINS)
    bases = (_MIXINS[base], base) if cls is base else (cls, _changed_class(base))
    return type(cls.__name__, bases, {"_unchanged": cls})


def _new(cls: type) -> object:
    return object.__new__(_changed_class(cls))


def _change_class(module: object) -> None:
    cls: type = type(module)
    object.__setattr__(module, "__class__", _changed_class(cls))


def store_in(module: Any, table: StoredTable, zero_id: int | None) -> None:
    """`module` is an embedding or a bag, ours or PyTorch's. It loses its parameter."""
    if not isinstance(module, Stored):
        weight = module.weight
        anchor = torch.empty(0, dtype=weight.dtype, device=weight.device)
        for name in [name for name, own in module._parameters.items() if own is weight]:
            del module._parameters[name]
        for name in ("_table", "_anchor"):
            vars(module).pop(name, None)
        _change_class(module)
        module.register_buffer("_anchor", anchor, persistent=False)
    module.stored, module._zero_id = table.to(module._anchor.device), zero_id


def pool_stored(collection: EmbeddingBagCollection) -> None:
    """For a collection whose tables have all been stored."""
    if not isinstance(collection, _Changed):
        _change_class(collection)
