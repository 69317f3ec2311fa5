"""Moves tensors of any type, layout and device to and from the client's float32 arrays."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from paramd._arrays import Floats


def to_array(tensor: Tensor) -> Floats:
    """Shares the tensor's memory if it can."""
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


def host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _is_direct(tensor: Tensor) -> bool:
    is_plain = tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    # Weights that are mapped from a file can lie at any address.
    return is_plain and tensor.data_ptr() % 4 == 0


def host_buffer(shape: torch.Size, source: Tensor) -> Tensor:
    """For float32 copies to and from `source`."""
    # One made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=source.is_cuda)


def await_copies(tensors: Iterable[Tensor]) -> None:
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


class Staging:
    """Host buffers by name, for the tensors that the client cannot use as they are."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def read(self, tensors: Mapping[str, Tensor]) -> dict[str, Floats]:
        """The arrays last until the next call."""
        arrays, staged = {}, []
        for name, tensor in tensors.items():
            host = tensor.detach() if tensor.requires_grad else tensor
            if not _is_direct(host):
                staged.append(host)
                host = self._buffer(name, host).copy_(host, non_blocking=host.is_cuda)
            arrays[name] = host.numpy()
        await_copies(staged)
        return arrays

    @contextlib.contextmanager
    def writing(self, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Floats]]:
        """What the block puts into the arrays ends up in the tensors."""
        staged = {name: self._buffer(name, t) for name, t in tensors.items() if not _is_direct(t)}
        try:
            yield {name: staged.get(name, t).detach().numpy() for name, t in tensors.items()}
        finally:
            # So that autograd notices a graph that saved the old values.
            torch.autograd.graph.increment_version(list(tensors.values()))
        for name, buffer in staged.items():
            tensors[name].detach().copy_(buffer, non_blocking=tensors[name].is_cuda)
        await_copies(tensors.values())

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape != like.shape:
            buffer = self._buffers[name] = host_buffer(like.shape, like)
        return buffer
