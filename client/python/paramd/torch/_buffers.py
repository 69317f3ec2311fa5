"""A model's buffers, such as BatchNorm's statistics, and their copies on the server."""

import ctypes
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from paramd import _arrays
from paramd._weights import Weights
from paramd.errors import InvalidArgumentError
from paramd.job import Job


@functools.lru_cache(maxsize=1024)
def _run_of(size: int) -> Any:
    return ctypes.c_char * size


@functools.cache
def _numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return _arrays.dtype_named(str(dtype).removeprefix("torch."))


def _memory_of(tensor: Tensor) -> Any:
    """Its bytes, in place if it can be. A tensor that NumPy has seen can no longer be resized."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous()
    if not is_plain or tensor.is_conj() or tensor.is_neg():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    memory = _run_of(tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memory


class Contents(NamedTuple):
    """What a tensor held at one moment."""

    shape: torch.Size
    dtype: torch.dtype
    data: bytes

    @classmethod
    def of(cls, tensor: Tensor) -> "Contents":
        return cls(tensor.shape, tensor.dtype, bytes(_memory_of(tensor)))

    def matches(self, tensor: Tensor) -> bool:
        """By the bytes, since neither BatchNorm nor a change through `data` moves a version."""
        # Unlike ==, startswith compares any object's memory in place.
        return (
            tensor.dtype == self.dtype
            and tensor.shape == self.shape
            and self.data.startswith(_memory_of(tensor))
        )

    def array(self) -> NDArray[Any]:
        return np.ndarray(self.shape, _numpy_type(self.dtype), self.data)


def _to_tensor(values: NDArray[Any]) -> Tensor:
    dtype = getattr(torch, values.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgumentError(f"the job has a buffer of {values.dtype}, which PyTorch lacks")
    tensor = torch.empty(values.shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), values.tobytes(), values.nbytes)
    return tensor


def _holds(dtype: torch.dtype, values: Tensor) -> bool:
    if values.is_complex() and not dtype.is_complex:
        return False
    return Contents.of(values).matches(values.to(dtype).to(values.dtype))


def _is_rounded(tensor: Tensor, stored: Tensor) -> bool:
    """Whether the job has just what the tensor becomes in float32."""
    if stored.dtype != torch.float32 or tensor.is_complex():
        return False
    return Contents.of(stored).matches(tensor.detach().float())


def load_into(tensor: Tensor, values: NDArray[Any]) -> None:
    """A tensor that the job has only rounded, such as a float64 parameter, stays as it is."""
    if not _is_rounded(tensor, stored := _to_tensor(values)):
        tensor.detach().copy_(stored)


def load_buffer(buffer: Tensor, values: NDArray[Any], *, may_round: bool) -> None:
    """It takes the job's shape, and the job's type too if its own would lose values."""
    stored = _to_tensor(values)
    if _is_rounded(buffer, stored):
        return
    dtype = buffer.dtype
    # A model that was cast to a narrow float type computes only with that.
    rounds = (
        dtype.is_floating_point and stored.is_floating_point() and (may_round or dtype.itemsize < 4)
    )
    if dtype != stored.dtype and not rounds and not _holds(dtype, stored):
        dtype = stored.dtype
    stored = stored.to(dtype)
    if Contents.of(stored).matches(buffer):
        return
    # The elements of an expanded tensor share their memory.
    if (dtype, stored.shape) == (buffer.dtype, buffer.shape) and 0 not in buffer.stride():
        buffer.detach().copy_(stored)
    else:
        buffer.data = stored.to(buffer.device)


class Buffers:
    """The buffers that belong in a state dict. They and their modules may come, change and go."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._list_modules()
        # Those that the job is known to have.
        self._known = set(self.tensors())
        # What the model held when each was last pulled or sent.
        self._synced: dict[str, Contents] = {}

    def tensors(self) -> dict[str, Tensor]:
        if self._children != self._listed_children:
            self._list_modules()
        found: dict[int, tuple[str, Tensor]] = {}
        for path, module in self._modules:
            for attribute, buffer in module._buffers.items():
                if buffer is None or attribute in module._non_persistent_buffers_set:
                    continue
                if not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided:
                    name = f"{path}.{attribute}" if path else attribute
                    found.setdefault(id(buffer), (name, buffer))
        return dict(found.values())

    def values(self) -> dict[str, NDArray[Any]]:
        return {name: Contents.of(buffer).array() for name, buffer in self.tensors().items()}

    def pull(self, source: Weights, among: Collection[str] | None = None) -> None:
        """`among` is for a model that does not train, whose floats keep their types."""
        stored = source._tensor_shapes() if among is None else among
        buffers = {name: buffer for name, buffer in self.tensors().items() if name in stored}
        if not buffers:
            return
        for name, values in source.pull(buffers).items():
            load_buffer(buffers[name], values, may_round=among is not None)
            self._synced[name] = Contents.of(buffers[name])

    def add_new(self, job: Job) -> None:
        """Those that another worker has added already stay as they are in the job."""
        tensors = self.tensors()
        if tensors.keys() <= self._known:
            return
        if new := tensors.keys() - job._tensor_shapes().keys():
            job.extend(buffers={name: Contents.of(tensors[name]).array() for name in sorted(new)})
        self._known = set(tensors)

    def has_changes(self) -> bool:
        return bool(self._changed())

    def send_changes(self, job: Job) -> None:
        """Sends what this worker has changed, whatever others have made of it meanwhile."""
        self.send(job, self.take_changes())

    def send(self, job: Job, changed: Mapping[str, NDArray[Any]]) -> None:
        try:
            if changed:
                job.replace_buffers(changed)
        except BaseException:
            self.forget_server()
            raise

    def take_changes(self) -> dict[str, NDArray[Any]]:
        """Copies, which count as sent, so `send` must follow."""
        changed = {name: Contents.of(buffer) for name, buffer in self._changed().items()}
        self._synced |= changed
        self._known.update(changed)
        return {name: copy.array() for name, copy in changed.items()}

    def forget_server(self) -> None:
        self._synced = {}
        # A recovery may have undone their addition.
        self._known = set()

    def _list_modules(self) -> None:
        self._modules = [] if self._model is None else list(self._model.named_modules())
        # Comparing these is far quicker than walking the model in each step.
        self._children = [module._modules for _, module in self._modules]
        self._listed_children = [children.copy() for children in self._children]

    def _changed(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for name, buffer in self.tensors().items()
            if name not in self._synced or not self._synced[name].matches(buffer)
        }
