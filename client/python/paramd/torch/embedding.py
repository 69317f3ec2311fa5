"""Embeddings whose rows live in a table on the server."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from paramd._adapter.table_form import TableKeys, table_spec
from paramd._arguments import choice, integer, number
from paramd.errors import ConfigWarning, InvalidArgumentError
from paramd.torch import _table_state
from paramd.torch._anchor import Anchor
from paramd.torch._bags import Bags
from paramd.torch._handle import as_handle, new_handle
from paramd.torch._ids import check_integers, distinct_ids, signed
from paramd.torch._operators import checked_offsets, pool
from paramd.torch._rows import eager
from paramd.torch._table import Table

# They are PyTorch's for `isinstance`, as in a function that initializes a model, though their
# num_embeddings may be None.
if TYPE_CHECKING:

    class _TorchEmbedding(nn.Module): ...

    class _TorchEmbeddingBag(nn.Module): ...

else:
    _TorchEmbedding, _TorchEmbeddingBag = nn.Embedding, nn.EmbeddingBag


def _padding_id(padding_idx: int, num_embeddings: int | None) -> int:
    if num_embeddings is None:
        # As a tensor of uint64 ids is read.
        is_unsigned = 2**63 <= padding_idx < 2**64
        signed = padding_idx - 2**64 if is_unsigned else padding_idx
        return -(2**63) if signed == -(2**63) else integer("padding_idx", signed)
    if not -num_embeddings <= padding_idx < num_embeddings:
        raise InvalidArgumentError(
            f"padding_idx is {padding_idx}, but there are {num_embeddings} embeddings"
        )
    return integer("padding_idx", padding_idx) % num_embeddings


def flat_weights(weights: object, ids: Tensor, modes: Sequence[str]) -> Tensor:
    """For ids that bags of these modes are to pool."""
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise InvalidArgumentError("per_sample_weights must be a tensor of floats")
    if weights.shape != ids.shape:
        raise InvalidArgumentError(
            f"per_sample_weights have the shape {list(weights.shape)}, but the ids have "
            f"{list(ids.shape)}"
        )
    for mode in modes:
        if mode != "sum":
            raise InvalidArgumentError(f'per_sample_weights need the mode "sum", not "{mode}"')
    return weights.reshape(-1)


class _TableModule(nn.Module):
    """What `Embedding` and `EmbeddingBag` share: a table, and its place in a state dict."""

    # Since 2, its state dict has the table.
    _version = 2
    # torch.distributed.checkpoint looks each key of a state dict up on its module.
    ids = rows = None
    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        weight: Tensor | None,
        device: torch.types.Device,
        dtype: torch.dtype | None,
        keys: Mapping[str, Any],
    ) -> None:
        nn.Module.__init__(self)
        if unknown := keys.keys() - TableKeys.__optional_keys__:
            raise TypeError(f"{type(self).__name__} has no argument {min(unknown)!r}")
        if max_norm is not None and (keys.get("admit_after") or 1) != 1:
            raise InvalidArgumentError(
                "max_norm writes the rows that it shortens, so it cannot go with admit_after"
            )
        if num_embeddings is not None:
            num_embeddings = integer("num_embeddings", num_embeddings)
            if num_embeddings < 1:
                raise InvalidArgumentError(
                    f"num_embeddings must be positive, or None for any id, but is {num_embeddings}"
                )
        self.num_embeddings = num_embeddings
        self.embedding_dim = integer("embedding_dim", embedding_dim)
        self.padding_idx = None if padding_idx is None else _padding_id(padding_idx, num_embeddings)
        self.max_norm = None if max_norm is None else number("max_norm", max_norm)
        self.norm_type, self.scale_grad_by_freq, self.sparse = norm_type, scale_grad_by_freq, sparse

        spec, limit = table_spec(num_embeddings, self.embedding_dim, keys)
        # With a matrix PyTorch draws no random number.
        with torch.random.fork_rng([], enabled=weight is not None):
            self._table = Table(spec, self.padding_idx, limit)
        if weight is not None:
            _table_state.load_model_state(self._table, {"weight": weight})
            device, dtype = weight.device, weight.dtype
        if dtype is not None and not dtype.is_floating_point:
            raise InvalidArgumentError(f"dtype is {dtype}, but a table holds real numbers")
        self._parameters[self._table.key] = new_handle(self._table, device, dtype, True)
        self._anchor = Anchor(self)

    @property
    def weight(self) -> nn.Parameter:
        """It stands for the rows, which it does not hold."""
        handle = next(iter(self._parameters.values()))
        assert handle is not None
        return handle

    table = weight

    @property
    def table_name(self) -> str:
        """The name on the server, for `job.scan_rows` and the like, once it has one."""
        return self._table.name

    def reset_parameters(self) -> None:
        self._table.initialize()

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # torch.distributed.checkpoint asks so for the keys that it must give a wrapper's prefix.
        if not recurse and not prefix and self._table.key != "weight":
            yield from ((key, self.weight.new_empty(0)) for key in ("ids", "rows"))

    def extra_repr(self) -> str:
        names, spec = {"dtype": "storage_dtype"}, self._table.spec
        return ", ".join(f"{names.get(key, key)}={value!r}" for key, value in spec.items())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding_idx" and value != vars(self).get(name, value):
            raise InvalidArgumentError("a paramd embedding's padding_idx is fixed when it is made")
        if name not in ("weight", "table"):
            super().__setattr__(name, value)
        elif value is not self.weight:
            raise InvalidArgumentError(
                "a paramd embedding's weight cannot be replaced or tied to another; use "
                "from_pretrained or weight.copy_(), or use one embedding in both places"
            )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key != "_anchor"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        as_handle(self.weight, self._table)
        self._anchor = Anchor(self)

    @classmethod
    def _pretrained(cls, embeddings: Tensor, freeze: bool, arguments: dict[str, Any]) -> Self:
        if embeddings.dim() != 2:
            raise InvalidArgumentError(f"embeddings has {embeddings.dim()} axes, but must have 2")
        make: Any = cls
        module: Self = make(*embeddings.shape, _weight=embeddings, **arguments)
        module.weight.requires_grad_(not freeze)
        return module

    def _suits_kernels(self, input: Tensor) -> bool:
        """They work in float32 on the host. Otherwise PyTorch works on the distinct rows."""
        check_integers("ids", input)
        if input.is_nested or self.scale_grad_by_freq or self._anchor.dtype == torch.float64:
            return False
        is_own = torch.compiler.is_compiling() or Table.of(self.weight) is self._table
        return is_own and self._anchor.device.type == "cpu"

    def _look_up(self, input: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Each id's place among some rows, those rows, and the place of the padding id."""
        if not torch.compiler.is_compiling() or input.is_nested:
            return self._look_up_distinct(input)
        # A graph cannot know how many ids are distinct, so equal ones use the first of their rows.
        ids = signed(input).to(self._anchor.device).contiguous()
        ordered = ids.reshape(-1).sort().values
        places, rows = torch.searchsorted(ordered, ids), pool(Bags([self], [[0]], 1, ordered))
        if self.padding_idx is None or not isinstance(self, EmbeddingBag):
            return places, rows, None
        places = torch.where(ids == self.padding_idx, 0, places + 1)
        return places, functional.pad(rows, (0, 0, 1, 0)), 0

    @eager
    def _look_up_distinct(self, input: Tensor) -> tuple[Tensor, Tensor, int | None]:
        ids, places = distinct_ids(input)
        weight, norm = self.weight, (self.max_norm, self.norm_type)
        if Table.of(weight) is self._table:
            rows = self._table.rows(weight, ids, *norm)
        else:  # torch.func.functional_call has put a matrix in its place.
            wanted = torch.from_numpy(ids).to(weight.device)
            rows = functional.embedding(wanted, weight, self.padding_idx, *norm)
        has_padding = self.padding_idx is not None and self.padding_idx in ids
        padding = int(ids.searchsorted(self.padding_idx or 0)) if has_padding else None
        return places.to(rows.device), rows, padding

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        with torch._C.DisableTorchFunctionSubclass():
            super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        as_handle(self.weight, self._table)
        self._table.renew_anchors()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + next(iter(self._parameters))]
        for key, tensor in _table_state.model_state(self._table, self.weight).items():
            destination[prefix + key] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unexpected: list[str] = []
        # PyTorch runs the hooks, and loads what a subclass has added.
        name, handle = next(iter(self._parameters.items()))
        self._parameters[name] = None
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, True, missing_keys, unexpected, error_msgs
            )
        finally:
            self._parameters[name] = handle
        own = [key for key in unexpected if _table_state.MODEL_KEY.fullmatch(key[len(prefix) :])]
        unexpected_keys += [key for key in unexpected if key not in own]
        if own:
            state = {key[len(prefix) :]: state_dict[key] for key in own}
            try:
                _table_state.load_model_state(self._table, state)
                self._table.is_new = False
            except InvalidArgumentError as error:
                error_msgs.append(f"While loading {own[0]!r}: {error}")
        elif local_metadata.get("version", 1) > 1:
            missing_keys.append(prefix + name)
        else:
            warnings.warn(
                f"the state dict has no rows for embedding {prefix[:-1]!r}, which keeps its own",
                ConfigWarning,
                stacklevel=1,
            )


class Embedding(_TableModule, _TorchEmbedding):
    """`torch.nn.Embedding` for tables that outgrow a worker or keep growing.

    A step updates only the rows that have a gradient, whatever `sparse` says.

    Args:
        num_embeddings: Bounds the ids. With None, any 64-bit id is a row.
        init: "normal", "uniform" or "zeros", or a dict with their keys. By default that of the
            export that the job starts from, or else "normal", as in PyTorch.
        admit_after: An id gets a row once it has been in so many steps.
        max_idle_steps: A row is evicted when so many steps have not written it.
        max_rows: The rows written longest ago are evicted to stay within this.
        max_bytes: The same for memory on the servers, such as "8GiB".
        cache_bytes: So much of the table stays in the servers' memory, and the rest on their disks.
        storage_dtype: "bfloat16" or "float16" has the servers store the weights in that type.
        max_carried_bytes: Rows that take more than this (1 GiB) are not brought to the worker. A
            state dict or a copy then refers to a checkpoint.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        **keys: Unpack[TableKeys],
    ) -> None:
        form = max_norm, norm_type, scale_grad_by_freq, sparse, _weight, device, dtype
        super().__init__(num_embeddings, embedding_dim, padding_idx, *form, keys)
        self.weight.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        **keys: Unpack[TableKeys],
    ) -> Self:
        arguments: dict[str, Any] = {"padding_idx": padding_idx, "sparse": sparse, **keys}
        arguments |= {"max_norm": max_norm, "norm_type": norm_type}
        arguments["scale_grad_by_freq"] = scale_grad_by_freq
        return cls._pretrained(embeddings, freeze, arguments)

    def forward(self, input: Tensor) -> Tensor:
        if self._suits_kernels(input):
            rows = pool(Bags([self], [[0]], 1, input.reshape(-1)))
            # PyTorch's result is no view, and `detach_` refuses one.
            shaped: Tensor = torch.ops.aten._unsafe_view(rows, [*input.shape, self.embedding_dim])
            return shaped
        places, rows, _ = self._look_up(input)
        return functional.embedding(places, rows, scale_grad_by_freq=self.scale_grad_by_freq)


class EmbeddingBag(_TableModule, _TorchEmbeddingBag):
    """`torch.nn.EmbeddingBag`, with what `Embedding` adds."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Literal["sum", "mean", "max"] = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        **keys: Unpack[TableKeys],
    ) -> None:
        choice("mode", mode, ("sum", "mean", "max"))
        form = max_norm, norm_type, scale_grad_by_freq, sparse, _weight, device, dtype
        super().__init__(num_embeddings, embedding_dim, padding_idx, *form, keys)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Literal["sum", "mean", "max"] = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **keys: Unpack[TableKeys],
    ) -> Self:
        arguments: dict[str, Any] = {"mode": mode, "include_last_offset": include_last_offset}
        arguments |= {"padding_idx": padding_idx, "max_norm": max_norm, "norm_type": norm_type}
        arguments |= {"scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse, **keys}
        return cls._pretrained(embeddings, freeze, arguments)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        suits_kernels, weights = self._suits_kernels(input), per_sample_weights
        if not input.is_nested:
            weights = None if weights is None else flat_weights(weights, input, [self.mode])
            input, offsets = input.reshape(-1), self._all_offsets(input, offsets)
            if suits_kernels and self.mode != "max":
                return pool(Bags([self], [[0]], 1, input, offsets, weights))
            offsets = checked_offsets(offsets, input.shape[0])
        places, rows, padding = self._look_up(input)
        return functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(rows.device),
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=True,
            padding_idx=padding,
        )

    def _all_offsets(self, input: Tensor, offsets: Tensor | None) -> Tensor:
        """Where each bag begins, and the last ends."""
        if input.dim() == 2 and offsets is None:
            return torch.arange(input.shape[0] + 1, device="cpu") * input.shape[1]
        if input.dim() != 1 or offsets is None:
            raise InvalidArgumentError("a bag takes a matrix of ids, or a vector with offsets")
        check_integers("offsets", offsets)
        if offsets.dim() != 1 or (self.include_last_offset and offsets.shape[0] == 0):
            raise InvalidArgumentError(f"offsets cannot have the shape {list(offsets.shape)}")
        if self.include_last_offset:
            return signed(offsets)
        return torch.cat([signed(offsets), signed(offsets).new_full((1,), input.shape[0])])
