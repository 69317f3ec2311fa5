"""What stands in a model for a table on the server, and collects its gradient."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paramd._arrays import Floats, Ids
from paramd.errors import ConfigWarning, FailedPreconditionError
from paramd.torch._rows import RowSource
from paramd.torch._staging import to_array

# As in PyTorch.
DEFAULT_INIT = {"init": "normal"}
_ATTRIBUTE = "paramd_table"


class Table:
    """Its handle is a parameter without rows, so that it can be put in groups, frozen and moved.

    The handle's `grad` has one row for each id that has a gradient. So `zero_grad`, `GradScaler`
    and `clip_grad_norm_` treat it like any other.
    """

    def __init__(self, spec: dict[str, Any], padding_id: int | None) -> None:
        self.spec = spec
        self.padding_id = padding_id
        self.name = ""
        self.is_trained = False
        """Whether its job has rows that another job would lack."""
        self._source: RowSource | None = None
        self._gradient_ids: Ids = np.empty(0, np.int64)
        self._gradient_was_pushed = False

    @staticmethod
    def of(parameter: Tensor) -> "Table | None":
        return getattr(parameter, _ATTRIBUTE, None)

    @staticmethod
    def name_for(parameter_name: str) -> str:
        """That of the module."""
        return parameter_name.removesuffix(".table")

    def mark(self, handle: nn.Parameter) -> None:
        setattr(handle, _ATTRIBUTE, self)

    def bind(self, name: str, source: RowSource) -> None:
        self.name, self._source, self.is_trained = name, source, False

    @property
    def source(self) -> RowSource:
        if self._source is None:
            raise FailedPreconditionError(
                "this embedding's rows live on a server; give its parameters to a paramd.torch "
                "optimizer, or call paramd.torch.load_weights, before using it"
            )
        return self._source

    def without_padding(self, ids: Ids) -> Ids:
        return ids if self.padding_id is None else ids[ids != self.padding_id]

    def rows(self, handle: Tensor, ids: Ids) -> Tensor:
        """For distinct ids in ascending order. The padding's is zeros."""
        real = self.without_padding(ids)
        rows: Tensor = _ReadRows.apply(handle, self, real)
        if rows.grad_fn is not None and (accumulator := rows.grad_fn.next_functions[0][0]):
            _ignore_other_gradients(accumulator)
        if self.padding_id is None or real.size == ids.size:
            return rows
        at = int(np.searchsorted(ids, self.padding_id))
        return torch.cat([rows[:at], rows.new_zeros(1, rows.shape[1]), rows[at:]])

    def add_gradient(self, handle: Tensor, ids: Ids, rows: Tensor) -> None:
        earlier = self._standing_gradient(handle)
        if earlier is None:
            rows = rows.clone(memory_format=torch.contiguous_format)
        else:
            ids, places = np.unique(np.concatenate([self._gradient_ids, ids]), return_inverse=True)
            rows = rows.new_zeros(ids.size, rows.shape[1]).index_add_(
                0, torch.from_numpy(places).to(rows.device), torch.cat([earlier, rows])
            )
        # Only through `data` can a gradient have another shape than its parameter.
        handle.grad = torch.empty_like(handle)
        handle.grad.data = rows
        self._gradient_ids, self._gradient_was_pushed = ids, False

    def take_gradient(self, handle: Tensor) -> tuple[Ids, Floats] | None:
        rows = self._standing_gradient(handle)
        self._gradient_was_pushed = True
        self.is_trained |= rows is not None
        return None if rows is None else (self._gradient_ids, to_array(rows))

    def _standing_gradient(self, handle: Tensor) -> Tensor | None:
        rows = handle.grad
        # zero_grad(set_to_none=False) leaves the last batch's rows, which must not count again.
        if rows is None or not len(rows) or (self._gradient_was_pushed and not rows.any()):
            return None
        return rows

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        """A copy of a model reads the same rows."""
        copy = Table(self.spec, self.padding_id)
        copy.name, copy._source, copy.is_trained = self.name, self._source, self.is_trained
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.spec, self.padding_id)


def _ignore_other_gradients(accumulator: Any) -> None:
    """A term such as a penalty on all parameters gives the handle a gradient without rows."""

    def ignore(gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        if gradients[0] is not None:
            warnings.warn(
                "the loss uses a paramd embedding's parameter, which has no rows, so that term "
                "does not reach the table; use weight_decay=, or penalize the embedding's output",
                ConfigWarning,
                stacklevel=1,
            )
        return (None,)

    if _ATTRIBUTE not in accumulator.metadata:
        accumulator.metadata[_ATTRIBUTE] = True
        accumulator.register_prehook(ignore)


class _ReadRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, table: Table, ids: Ids) -> Tensor:
        ctx.place = handle, table, ids
        return torch.from_numpy(table.source.read(table.name, ids)).to(handle)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        handle, table, ids = ctx.place
        try:
            torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        except RuntimeError:  # It refuses a leaf whose gradient is to be returned.
            raise FailedPreconditionError(
                f"torch.autograd.grad cannot return a gradient for embedding {table.name!r}, whose "
                "rows are on the server; leave its parameter out of the inputs, or use backward()"
            ) from None
        table.add_gradient(handle, ids, gradients[0].detach())
        return None, None, None
