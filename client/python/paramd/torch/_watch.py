"""Tells what a program has changed in a tensor since the job's values were put there.

A write through `data` moves no version, so only a copy of the values can show it, and comparing
would cost each step two passes over the model. So wherever they can, the two share their memory
until something is about to write, and a pull fills both.
"""

import ctypes

import torch
from torch import Tensor

from paramd._arrays import Floats
from paramd.torch._sharing import Backoff, address, share
from paramd.torch._staging import host_buffer

# After sharing that ended at once, since comparing is cheaper than a new copy in every step.
_QUIET_STEPS = 64
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _bits(tensor: Tensor) -> Tensor:
    """For comparisons in which NaN equals NaN."""
    return tensor.detach().view(_BITS[tensor.element_size()])


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    # It is three times as fast as torch.equal.
    if first.is_cpu and first.is_contiguous() and second.is_contiguous():
        return not _memcmp(first.data_ptr(), second.data_ptr(), first.nbytes)
    return torch.equal(_bits(first), _bits(second))


def _is_host_float(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu


class Watch:
    """One tensor and the job's values of it. To load new ones, fill `values` and call `show`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.values: Floats
        """The job's, as last read. While `is_shared`, this is the tensor's own memory."""
        self._shared_address: int | None = None
        # What the tensor made of the values, if it has another type or device.
        self._shown: Tensor | None = None
        self._backoff = Backoff(lasting_steps=2, min_wait=_QUIET_STEPS, max_wait=_QUIET_STEPS)
        if not self._try_sharing():
            self._own(tensor.detach().to("cpu", torch.float32))
            self._note_shown()

    def is_shared(self) -> bool:
        """If so, nothing has written the tensor. If not, something may have."""
        if self._shared_address is None:
            return False
        tensor = self.tensor
        is_in_place = address(tensor) == self._shared_address and tensor.is_contiguous()
        if is_in_place and tensor.shape == self.values.shape:
            return True
        # A copy, since the program may have kept the old storage.
        self._own(torch.from_numpy(self.values))
        self._shared_address = None
        self._backoff.note_end()
        return False

    def edited(self) -> Floats | None:
        """`values` with the program's changes, if it has made any. The shape must be the same."""
        if self.is_shared():
            return None
        shown = self.shown()
        if have_same_bits(self.tensor, shown):
            self._backoff.steps += 1
            return None
        self._backoff.steps = min(self._backoff.steps, self._backoff.wait - 1)
        values = self.tensor.detach().to("cpu", torch.float32, copy=True)
        if self._shown is not None:
            # What it has not touched keeps the digits that the tensor's type lacks.
            is_untouched = (_bits(self.tensor) == _bits(shown)).cpu()
            values = torch.where(is_untouched, self._host, values)
        return values.contiguous().numpy()

    def shown(self) -> Tensor:
        """What the tensor would hold if the program had not changed it."""
        shown = self._host if self._shown is None else self._shown
        return shown.to(self.tensor)

    def show(self) -> bool:
        """Puts `values` into the tensor. Returns whether it took a copy, which may be under way."""
        if self.is_shared():
            self._backoff.steps += 1
            return False
        self.tensor.detach().copy_(self._host, non_blocking=self.tensor.is_cuda)
        self._note_shown()
        if self._backoff.is_due():
            self._try_sharing()
        return True

    def expect(self, values: Floats) -> None:
        """Notes that the job has these values, and leaves the tensor as it is."""
        if self._shared_address is not None:
            self._backoff.note_end()
        self._shared_address = None
        self._own(torch.from_numpy(values))
        if not _is_host_float(self.tensor):
            with torch.inference_mode(False):
                self._shown = self._host.to(self.tensor)

    def abandon(self) -> None:
        """After a pull that broke off: what it left in `values` is no edit of the tensor."""
        if not self.is_shared() and self._shown is None:
            self._host.copy_(self.tensor.detach())

    def _try_sharing(self) -> bool:
        self._backoff.steps = 0
        if (shared := share(self.tensor)) is None:
            self._backoff.note_end()
            return False
        self.values, self._shared_address = shared, address(self.tensor)
        self._host = torch.from_numpy(shared)
        return True

    def _own(self, values: Tensor) -> None:
        self._host = host_buffer(values.shape, self.tensor).copy_(values)
        self.values = self._host.numpy()

    def _note_shown(self) -> None:
        tensor = self.tensor.detach()
        if _is_host_float(tensor):
            self._shown = None
        elif self._shown is not None and self._shown.type() == tensor.type():
            self._shown.copy_(tensor)
        else:
            with torch.inference_mode(False):
                self._shown = tensor.clone()
