"""Keeps a copy of a tensor's values for nothing, through PyTorch's copy-on-write storage.

PyTorch makes the real copy when something is about to write, and crashes if two threads do that at
once. So nothing is shared while the program has a thread that might use its model.
"""

import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paramd._arrays import Floats

# Their threads move data, logs and progress bars.
_HARMLESS_MODULES = (
    *("paramd.", "torch.utils.data.", "multiprocessing.queues", "logging"),
    *("tqdm", "rich.", "tensorboard", "wandb", "ipykernel", "IPython"),
)

# Unlike `data_ptr`, it does not count as a write.
address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]

_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _is_harmless(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return code is threading._DummyThread or str(getattr(code, "__module__", "")).startswith(
        _HARMLESS_MODULES
    )


@functools.cache
def _end_sharing_when_threads_start() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def start_unshared(thread: threading.Thread) -> None:
        while _storages and not _is_harmless(thread):
            _storages.pop().data_ptr()
        start(thread)

    threading.Thread.start = start_unshared  # type: ignore[method-assign, assignment]


@dataclass(slots=True)
class Backoff:
    """When to share a tensor's memory again. Each try costs passes over the tensor.

    Sharing that outlasts `lasting_steps` has paid off, and is tried again at the next step.
    Otherwise the wait doubles, within its bounds.
    """

    lasting_steps: int
    min_wait: int = 0
    max_wait: float = math.inf
    steps: float = 0
    """Since the sharing began or ended. The owner counts them."""
    wait: float = 0

    def is_due(self) -> bool:
        return self.steps >= self.wait

    def note_end(self) -> None:
        """Also for a try that failed."""
        longer = min(max(2 * self.wait + 1, self.min_wait), self.max_wait)
        self.wait, self.steps = 1 if self.steps > self.lasting_steps else longer, 0


def share(tensor: Tensor) -> Floats | None:
    """The tensor's memory, which it leaves behind when it is next written."""
    is_plain = tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    if not is_plain or torch._C._is_cow_tensor(tensor):
        return None
    storage = tensor.untyped_storage()
    # Another user, such as a NumPy view, could have the address, and would be left behind too.
    is_only_user = torch._C._storage_Use_Count(storage._cdata) == 2
    # One that cannot be resized, as from torch.load, may have no allocator to make the copy with.
    if not (is_only_user and storage.resizable() and 0 < tensor.nbytes == storage.nbytes()):
        return None
    this = threading.current_thread()
    if not all(thread is this or _is_harmless(thread) for thread in threading.enumerate()):
        return None
    _end_sharing_when_threads_start()
    try:
        keeper = torch._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory is shared between processes.
        return None
    _storages.add(storage)
    memory = (ctypes.c_float * tensor.numel()).from_address(address(keeper))
    memory.keeper = keeper  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), np.float32).reshape(tensor.shape)
