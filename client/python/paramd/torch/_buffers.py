"""A model's buffers, such as BatchNorm's statistics, and their copies on the server."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from paramd._arrays import Floats
from paramd._weights import Weights
from paramd.job import Job
from paramd.torch._staging import to_array


def _same(first: Floats, second: Floats) -> bool:
    return np.array_equal(first.view(np.uint32), second.view(np.uint32))


class Buffers:
    """Those that belong in a state dict."""

    def __init__(self, model: nn.Module | None) -> None:
        # A module may replace a buffer, so each is looked up anew.
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._on_server: dict[str, Floats] = {}
        if model is None:
            return
        for name, buffer in model.named_buffers():
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            is_plain = buffer.layout == torch.strided and not buffer.is_complex()
            if is_plain and attribute not in module._non_persistent_buffers_set:
                self._places[name] = module, attribute

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(*place) for name, place in self._places.items()}

    def values(self) -> dict[str, Floats]:
        return {name: to_array(tensor) for name, tensor in self.tensors().items()}

    def pull(self, source: Weights, among: Collection[str] | None = None) -> None:
        names = [name for name in self._places if among is None or name in among]
        if not names:
            return
        self._on_server = source.pull(names)
        tensors = self.tensors()
        for name, values in self._on_server.items():
            # float32 rounds large integers, so an unchanged buffer is better left as it is.
            if not _same(values, to_array(tensors[name])):
                tensors[name].detach().copy_(torch.from_numpy(values))

    def send_changes(self, job: Job) -> None:
        changed = {
            name: values.copy()
            for name, values in self.values().items()
            if name not in self._on_server or not _same(values, self._on_server[name])
        }
        if changed:
            job.assign(changed)
            self._on_server.update(changed)

    def forget_server(self) -> None:
        self._on_server = {}
