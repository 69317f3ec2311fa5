"""A table's gradient, which is its parameter's `grad` with one row for each id that has one.

So `zero_grad`, `GradScaler` and `clip_grad_norm_` treat it like any other.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramd import _pooling
from paramd._arrays import Floats, Ids
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.torch._staging import to_array


class Gradient:
    """Knows which ids the rows of `handle.grad` are. Call it with tensor subclasses off."""

    def __init__(self, bound: int | None, dim: int) -> None:
        self._bound, self._dim = bound, dim
        self._ids: Ids = np.empty(0, np.int64)
        self._was_pushed = False

    @property
    def is_whole(self) -> bool:
        """Whether it has every row, and has not been pushed."""
        return self._ids.size == self._bound and not self._was_pushed

    def could_be(self, tensor: Tensor) -> bool:
        """Whether the tensor has the shape of a part that has not been pushed."""
        is_part = 0 < self._ids.size != self._bound and not self._was_pushed
        return is_part and tensor.shape == (self._ids.size, self._dim)

    def tracked(self, handle: Tensor, ids: Ids | None, rows: Tensor) -> Tensor:
        """The rows, whose gradient comes here. Without ids that is an error."""
        tracked: Tensor = _Track.apply(handle, (self, ids, rows))
        return tracked

    def add(self, handle: Tensor, ids: Ids, rows: Tensor) -> None:
        """It keeps `rows`, which must be contiguous and have no other user."""
        if (earlier := self._current_rows(handle)) is not None:
            ids, places = _pooling.deduplicate(np.concatenate([self._ids, ids]), None)
            rows = rows.new_zeros(ids.size, rows.shape[1]).index_add_(
                0, torch.from_numpy(places).to(rows.device), torch.cat([earlier, rows])
            )
        self._set(handle, ids, rows)

    def replace(self, handle: Tensor, rows: Tensor) -> None:
        if handle.grad is not None and handle.grad.shape == rows.shape:
            self._set(handle, self._ids, rows)
        elif rows.shape in ((0, self._dim), (self._bound, self._dim)):
            self._set(handle, np.arange(len(rows)), rows)
        else:
            raise InvalidArgumentError(
                f"a gradient of shape {list(rows.shape)} does not fit this paramd embedding"
            )

    def take(self, handle: Tensor) -> tuple[Ids, Floats] | None:
        """For a push."""
        rows = self.rows(handle)
        self._was_pushed = True
        return rows

    def rows(self, handle: Tensor) -> tuple[Ids, Floats] | None:
        if handle.grad is None:
            return None
        rows = self._current_rows(handle)
        if rows is None:
            # It still counts in the mean over the ranks.
            return self._ids[:0], np.empty((0, self._dim), np.float32)
        return self._ids, to_array(rows)

    def _set(self, handle: Tensor, ids: Ids, rows: Tensor) -> None:
        # Only through `data` can a gradient have another shape than its parameter.
        handle.grad = gradient = torch.empty_like(handle)
        gradient.data = rows
        self._ids, self._was_pushed = ids, False

    def _current_rows(self, handle: Tensor) -> Tensor | None:
        rows = handle.grad
        # zero_grad(set_to_none=False) leaves the last batch's rows, which must not count again.
        if rows is None or not len(rows) or (self._was_pushed and not rows.any()):
            return None
        return rows


def is_wanted(node: Any) -> bool:
    """Whether this backward pass gives a gradient to the table whose parameter has that node."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It refuses a leaf whose gradient is to be returned.
        raise FailedPreconditionError(
            "torch.autograd.grad cannot return a gradient for a paramd embedding, whose rows "
            "are on the server; leave its parameter out of the inputs, or use backward()"
        ) from None


class _Track(torch.autograd.Function):
    """Hands the gradient of some rows to their table's `Gradient`."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, read: tuple[Gradient, Ids | None, Tensor]) -> Tensor:
        gradient, ids, rows = read
        ctx.place = handle, gradient, ids
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        handle, gradient, ids = ctx.place
        if ids is None:
            raise FailedPreconditionError(
                "the loss uses a paramd embedding's parameter, whose rows are too many to read; "
                "leave it out, and use weight_decay= or penalize the embedding's output"
            )
        if is_wanted(ctx.next_functions[0][0]):
            rows = gradients[0].detach().to_dense().clone(memory_format=torch.contiguous_format)
            with torch._C.DisableTorchFunctionSubclass():
                gradient.add(handle, ids, rows)
        return None, None
