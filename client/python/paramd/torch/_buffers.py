"""A model's buffers, such as BatchNorm's statistics, and their copies on the server."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from paramd._weights import Weights
from paramd.errors import ConfigWarning
from paramd.job import Job

# float32 could round their values.
_WIDE_INTEGERS = (torch.int32, torch.int64, torch.uint32, torch.uint64)


def _same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


def _copy_of(buffer: Tensor) -> NDArray[Any]:
    """A buffer that NumPy has seen can no longer be resized."""
    dtype = buffer.dtype if buffer.dtype in _WIDE_INTEGERS else torch.float32
    return buffer.detach().to("cpu", dtype, copy=True).contiguous().numpy()


def load_into(tensor: Tensor, values: NDArray[Any]) -> None:
    """A tensor that the job has only rounded, such as a float64 one, stays as it is."""
    if not _same(values, _copy_of(tensor).astype(values.dtype)):
        tensor.detach().copy_(torch.from_numpy(values))


class Buffers:
    """Those that belong in a state dict. A module may add, replace and remove them at any time."""

    def __init__(self, model: nn.Module | None) -> None:
        self._modules = [] if model is None else list(model.named_modules())
        # Of those that the job has.
        self._shapes = {name: buffer.shape for name, buffer in self.tensors().items()}
        self._on_server: dict[str, NDArray[Any]] = {}
        self._added: set[str] = set()
        self._reshaped: set[str] = set()

    def tensors(self) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for path, module in self._modules:
            for attribute, buffer in module._buffers.items():
                if buffer is None or attribute in module._non_persistent_buffers_set:
                    continue
                if buffer.layout == torch.strided and not buffer.is_complex():
                    name = f"{path}.{attribute}" if path else attribute
                    found.setdefault(id(buffer), (name, buffer))
        return dict(found.values())

    def values(self) -> dict[str, NDArray[Any]]:
        return {name: _copy_of(buffer) for name, buffer in self._stored().items()}

    def pull(self, source: Weights, among: Collection[str] | None = None) -> None:
        buffers = self._stored()
        names = [name for name in buffers if among is None or name in among]
        if not names:
            return
        for name, values in source.pull(names).items():
            load_into(buffers[name], values)
        self._on_server = {name: _copy_of(buffers[name]) for name in names}

    def add_new(self, job: Job) -> None:
        if new := {name: b for name, b in self.tensors().items() if name not in self._shapes}:
            job.extend(buffers={name: _copy_of(buffer) for name, buffer in new.items()})
            self._shapes |= {name: buffer.shape for name, buffer in new.items()}
            self._added |= new.keys()

    def send_changes(self, job: Job) -> None:
        self.add_new(job)
        changed = {
            name: values
            for name, values in self.values().items()
            if name not in self._on_server or not _same(values, self._on_server[name])
        }
        if changed:
            job.assign(changed)
            self._on_server.update(changed)

    def forget_server(self) -> None:
        self._on_server = {}
        # A recovery may have undone their addition.
        while self._added:
            del self._shapes[self._added.pop()]

    def _stored(self) -> dict[str, Tensor]:
        stored = {name: b for name, b in self.tensors().items() if name in self._shapes}
        reshaped = [name for name, buffer in stored.items() if buffer.shape != self._shapes[name]]
        if fresh := [name for name in reshaped if name not in self._reshaped]:
            self._reshaped.update(fresh)
            warnings.warn(
                f"buffer {fresh[0]!r} has changed its shape, so it no longer reaches the server; "
                "if the first forward pass shapes it, run one before making the optimizer",
                ConfigWarning,
                stacklevel=2,
            )
        return {name: buffer for name, buffer in stored.items() if name not in reshaped}
