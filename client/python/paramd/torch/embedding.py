"""Embeddings whose rows live in a table on the server."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from paramd import _arrays
from paramd._arguments import choice, integer
from paramd._config import Typed
from paramd.errors import InvalidArgumentError
from paramd.torch._rows import RowSource, distinct_ids, eager
from paramd.torch._table import Table


class _TableModule(nn.Module):
    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        keys: Mapping[str, Any],
        device: torch.types.Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if padding_idx is not None and num_embeddings is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise InvalidArgumentError(
                    f"padding_idx is {padding_idx}, but there are {num_embeddings} embeddings"
                )
            padding_idx %= num_embeddings
        self.num_embeddings = num_embeddings
        self.embedding_dim = integer("embedding_dim", embedding_dim)
        self.padding_idx = padding_idx
        spec = {"dim": self.embedding_dim, "rows": num_embeddings, **keys}
        self._table = Table({k: v for k, v in spec.items() if v is not None}, padding_idx)
        self.table = nn.Parameter(torch.empty(0, self.embedding_dim, device=device, dtype=dtype))
        """Has no rows. It stands for the table in parameter groups and `requires_grad_`."""
        self._table.mark(self.table)

    @property
    def table_name(self) -> str:
        """The name on the server, for `job.scan_rows` and the like, once it has one."""
        return self._table.name

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "weight":
                raise AttributeError(
                    "a paramd embedding has no `weight`, since its rows are on the server; set "
                    "their initial values with init=, or use job.lookup and job.assign_rows"
                )
            return super().__getattr__(name)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self._table.spec.items())

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        self._table.mark(self.table)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._table.mark(self.table)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The rows are in the job's checkpoints."""

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """The state dict has nothing of it."""


class Embedding(_TableModule):
    """Like `torch.nn.Embedding`, for tables that outgrow a worker or keep growing.

    Args:
        num_embeddings: Bounds the ids. With None, any 64-bit id is a row.
        padding_idx: An id that reads as zeros and takes no gradient.
        init: "normal", "uniform" or "zeros", or a dict with their keys. By default that of the
            export that the job starts from, or else "normal", as in PyTorch.
        admit_after: An id gets a row once it has been in so many steps.
        max_idle_steps: A row is evicted when so many steps have not written it.
        max_rows: The rows written longest ago are evicted to stay within this.
        max_bytes: The same for memory on the servers, such as "8GiB".
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        init: Typed | None = None,
        admit_after: int | None = None,
        max_idle_steps: int | None = None,
        max_rows: int | None = None,
        max_bytes: int | str | None = None,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        keys = {"init": init, "admit_after": admit_after, "max_idle_steps": max_idle_steps}
        keys |= {"max_rows": max_rows, "max_bytes": max_bytes}
        super().__init__(num_embeddings, embedding_dim, padding_idx, keys, device, dtype)

    @eager
    def forward(self, input: Tensor) -> Tensor:
        ids, places = distinct_ids(input)
        return functional.embedding(places.to(self.table.device), self._table.rows(self.table, ids))


class EmbeddingBag(_TableModule):
    """Like `torch.nn.EmbeddingBag`. The arguments that it lacks are those of `Embedding`."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        init: Typed | None = None,
        admit_after: int | None = None,
        max_idle_steps: int | None = None,
        max_rows: int | None = None,
        max_bytes: int | str | None = None,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        choice("mode", mode, ("sum", "mean", "max"))
        keys = {"init": init, "admit_after": admit_after, "max_idle_steps": max_idle_steps}
        keys |= {"max_rows": max_rows, "max_bytes": max_bytes}
        super().__init__(num_embeddings, embedding_dim, padding_idx, keys, device, dtype)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @eager
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        ids, places = distinct_ids(input)
        padding = None if self.padding_idx is None else np.flatnonzero(ids == self.padding_idx)
        device = self.table.device
        return functional.embedding_bag(
            places.to(device),
            self._table.rows(self.table, ids),
            None if offsets is None else offsets.to(device, torch.int64),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=int(padding[0]) if padding is not None and padding.size else None,
        )


# A batch's ids, by embedding.
Ids: TypeAlias = Mapping[Embedding | EmbeddingBag, Tensor]


def _by_source(batch: Ids) -> dict[RowSource, dict[str, _arrays.Ids]]:
    wanted: dict[RowSource, dict[str, _arrays.Ids]] = defaultdict(dict)
    for module, ids in batch.items():
        if not isinstance(module, _TableModule):
            raise InvalidArgumentError(f"{module!r:.80} is not a paramd.torch embedding")
        table = module._table
        wanted[table.source][table.name] = table.without_padding(distinct_ids(ids)[0])
    return wanted


@eager
def fetch(batch: Ids) -> None:
    """Reads the rows of several embeddings in one request a shard, for use until the next step.

    paramd.torch.fetch({self.users: users, self.items: items})
    scores = (self.users(users) * self.items(items)).sum(-1)
    """
    for source, ids in _by_source(batch).items():
        source.fetch(ids)


@eager
def prefetch(batch: Ids) -> None:
    """Starts to read the next batch's rows, which may be a step old by the time they are used."""
    for source, ids in _by_source(batch).items():
        source.prefetch(ids)
