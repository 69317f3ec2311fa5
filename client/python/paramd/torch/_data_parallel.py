"""Tables under DistributedDataParallel, in which trainers wrap a model.

It cannot add up rows of different ids. But clipping and `GradScaler` expect every rank to have the
mean of all gradients after a backward pass, so the tables' are exchanged here.
"""

import functools
from types import FrameType
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors

from paramd.torch._table import Table


def is_asking(caller: FrameType) -> bool:
    """Whether it wants to know if a table's parameter needs a gradient, and must be told no.

    A parameter has no other way to keep out of it, or to hear of it.
    """
    if caller.f_globals.get("__name__") != DistributedDataParallel.__module__:
        return False
    wrapper = caller.f_locals.get("self")
    if (
        isinstance(wrapper, DistributedDataParallel)
        and _watch not in wrapper._forward_hooks.values()
    ):
        wrapper.register_forward_hook(_watch)
    return True


def _watch(wrapper: DistributedDataParallel, inputs: Any, outputs: Any) -> None:
    """On the outputs, so that a rank that looks nothing up takes part too."""
    if not (torch.is_grad_enabled() and wrapper.require_backward_grad_sync):
        return
    at_the_end = torch.autograd.Variable._execution_engine.queue_callback
    torch.autograd.graph.register_multi_grad_hook(
        [output for output in _find_tensors(outputs) if output.requires_grad],
        lambda _: at_the_end(functools.partial(_average, wrapper)),
        mode="any",
    )


def _average(wrapper: DistributedDataParallel) -> None:
    tables: list[tuple[Table, Tensor]] = [
        (table, handle) for handle in wrapper.parameters() if (table := Table.of(handle))
    ]
    ranks: list[Any] = [None] * distributed.get_world_size(wrapper.process_group)
    with torch._C.DisableTorchFunctionSubclass():
        own = [table.gradient.rows(handle) for table, handle in tables]
        distributed.all_gather_object(ranks, own, wrapper.process_group)
        for (table, handle), parts in zip(tables, zip(*ranks, strict=True), strict=True):
            handle.grad = None
            for ids, rows in filter(None, parts):
                table.gradient.add(handle, ids, torch.tensor(rows / len(ranks)).to(handle))
