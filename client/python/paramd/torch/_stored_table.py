"""A table's rows within the model, read with PyTorch's own operators alone."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from paramd import _config, _core


def _as_int64(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, as if it had no sign."""
    return torch.bitwise_right_shift(x, bits) & ((1 << 64 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    x = x + _as_int64(0x9E3779B97F4A7C15)
    x = (x ^ _shifted(x, 30)) * _as_int64(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _as_int64(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


class StoredTable(nn.Module):
    """Gives float32 rows for ids of any shape. An id that it lacks reads as its initial value.

    Args:
        ids: In ascending order.
        rows: They keep their type, also when the model is cast.
        scales: What each row is multiplied by, if they are int8.
        init: With its "key".
    """

    ids: Tensor
    rows: Tensor
    scales: Tensor | None
    key: Tensor

    def __init__(
        self, ids: Tensor, rows: Tensor, scales: Tensor | None, init: Mapping[str, Any]
    ) -> None:
        super().__init__()
        keys = json.loads(_core.complete_init(_config.to_json("init", init)))
        self.register_buffer("ids", ids)
        self.register_buffer("rows", rows)
        self.register_buffer("scales", scales)
        self.register_buffer(
            "key", torch.tensor(_as_int64(int(keys.pop("key", 0))), device=ids.device)
        )
        self.init: dict[str, Any] = keys

    def forward(self, ids: Tensor) -> Tensor:
        if self.ids.shape[0] == 0:
            return self.initial_rows(ids)
        flat = ids.reshape(-1)
        places = torch.searchsorted(self.ids, flat.contiguous()).clamp(max=self.ids.shape[0] - 1)
        rows = self.rows.index_select(0, places).float()
        if self.scales is not None:
            rows = rows * self.scales.index_select(0, places)[:, None]
        # An initial row costs far more than a lookup, so only those that are needed are made.
        absent = (self.ids.index_select(0, places) != flat).nonzero().squeeze(1)
        rows.index_copy_(0, absent, self.initial_rows(flat.index_select(0, absent)))
        return rows.reshape(*ids.shape, rows.shape[1])

    def initial_rows(self, ids: Tensor) -> Tensor:
        """As `Initializer` in job.proto defines them."""
        dim, init = self.rows.shape[1], self.init
        if init["type"] == "zeros":
            return ids.new_zeros((*ids.shape, dim), dtype=torch.float32)
        row_keys = _mix(ids ^ self.key).unsqueeze(-1)

        def uniform(columns: Tensor) -> Tensor:
            return _shifted(_mix(row_keys + columns), 11).double() * 2.0**-53

        if init["type"] == "uniform":
            columns = torch.arange(dim, device=ids.device)
            rows = uniform(columns).mul(init["high"] - init["low"]).add(init["low"])
        else:
            even = torch.arange(0, dim, 2, device=ids.device)
            radius = init["std"] * torch.sqrt(-2 * torch.log(1 - uniform(even)))
            angle = 2 * math.pi * uniform(even + 1)
            pairs = torch.stack([radius * angle.cos(), radius * angle.sin()], -1)
            rows = pairs.flatten(-2)[..., :dim].add(init["mean"])
        return rows.float()

    def extra_repr(self) -> str:
        return f"{self.rows.shape[0]} rows of {self.rows.dtype}, init={self.init}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            # A cast leaves integers as they are.
            bits = {2: torch.int16, 4: torch.int32}.get(tensor.itemsize, tensor.dtype)
            return fn(tensor.view(bits)).view(tensor.dtype)

        super()._apply(moved, recurse)  # type: ignore[no-untyped-call]
        return self
