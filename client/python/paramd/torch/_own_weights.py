"""The weights that a model had when it joined a job that had others.

The job's win. But many programs load a model, make its optimizer, and only then load that one's
state. By that they mean to go on from the weights that they loaded, so those are put back.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paramd.torch._digest import digest

# DistributedDataParallel writes each tensor once as it wraps a model, which is not a load.
_broadcasts = WeakIdKeyDictionary()


def _count_broadcast(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
        for tensor in (*child.parameters(), *child.buffers()):
            _broadcasts[tensor] = _broadcasts.get(tensor, 0) + 1


nn.modules.module.register_module_module_registration_hook(_count_broadcast)


def _writes(tensor: Tensor) -> int:
    return int(tensor._version - _broadcasts.get(tensor, 0))


class OwnWeights:
    """Make it before the job's weights are pulled, and call `note_pulled` afterwards."""

    def __init__(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        self._tensors = {**parameters, **buffers}
        self._kept = {name: t.detach().to("cpu", copy=True) for name, t in self._tensors.items()}
        self._parameter_names = list(parameters)

    def note_pulled(self) -> None:
        self._versions = {name: _writes(tensor) for name, tensor in self._tensors.items()}

    def digest(self) -> str:
        return digest({name: self._kept[name] for name in self._parameter_names})

    def are_parameters_written(self) -> bool:
        return any(map(self._is_written, self._parameter_names))

    def put_back(self, edited: Mapping[str, object], buffers: Mapping[str, Tensor]) -> None:
        """Leaves alone what the program has written since. `Module.to` replaces buffers."""
        for name, pulled in self._tensors.items():
            tensor = buffers.get(name, pulled)
            if name in edited or self._is_written(name):
                continue
            if tensor is not pulled and not torch.equal(tensor, pulled.to(tensor)):
                continue
            if tensor.shape == self._kept[name].shape:
                tensor.detach().copy_(self._kept[name])
            else:
                tensor.data = self._kept[name].to(tensor.device)

    def _is_written(self, name: str) -> bool:
        return _writes(self._tensors[name]) > self._versions[name]
