"""What stands for a table in a compiled graph, which cannot take the table's parameter."""

import functools
import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paramd._arrays import Ids
from paramd.torch._gradient import is_wanted

if TYPE_CHECKING:
    from paramd.torch.embedding import _TableModule

_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, "Anchor"] = weakref.WeakValueDictionary()


class Anchor:
    """Two plain tensors. They are inputs of the graph, so one graph serves any table."""

    def __init__(self, module: "_TableModule") -> None:
        number = next(_numbers)
        _by_number[number] = self
        self._module = weakref.ref(module)
        # By backward pass, since one may run inside another.
        self._offered: dict[int, list[tuple[Ids, Tensor]]] = {}
        with torch.inference_mode(False):
            self.key = torch.tensor([number], device="cpu")
            """Names the table to an operator."""
        self.tensor: Tensor
        """Autograd takes it to come from the parameter, and so knows whose gradient is wanted."""
        module._table.anchors.add(self)
        self.renew()

    @staticmethod
    def of(number: int) -> "Anchor":
        return _by_number[number]

    @property
    def module(self) -> "_TableModule":
        module = self._module()
        assert module is not None
        return module

    def renew(self) -> None:
        """After a change of the parameter's type, device or `requires_grad`."""
        handle = self.module.weight
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
            self.dtype, self.device = handle.dtype, handle.device
            with torch.enable_grad():
                self.tensor = _Accept.apply(handle, self._offered)

    def offer(self, ids: Ids, rows: Tensor) -> None:
        """The table gets this gradient if the backward pass goes on to its parameter.

        A compiled graph works out all of its gradients, whichever were asked for.
        """
        task = torch._C._current_graph_task_id()
        if task not in self._offered:
            at_the_end = torch.autograd.Variable._execution_engine.queue_callback
            at_the_end(functools.partial(self._drop, task))
        self._offered.setdefault(task, []).append((ids, rows))

    def _drop(self, task: int) -> None:
        self._offered.pop(task, None)


class _Accept(torch.autograd.Function):
    """Adds the gradients that were offered. It saves no tensor, so it serves every pass."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, offered: dict[int, list[tuple[Ids, Tensor]]]) -> Tensor:
        ctx.place = handle, offered
        return torch.zeros(1, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        handle, offered = ctx.place
        if is_wanted(ctx.next_functions[0][0]):
            with torch._C.DisableTorchFunctionSubclass():
                for ids, rows in offered.pop(torch._C._current_graph_task_id(), ()):
                    handle.paramd_table.gradient.add(handle, ids, rows.to(handle))
        return None, None
