"""The weights that a model had when it joined a job that had others.

The job's win. But many programs load a model, make its optimizer, and only then load that one's
state. By that they mean to go on from the weights that they loaded, so those are put back.
"""

import weakref
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from paramd.errors import FailedPreconditionError
from paramd.torch._digest import digest

_kept: weakref.WeakSet["OwnWeights"] = weakref.WeakSet()


def _note_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DistributedDataParallel writes each tensor once as it wraps a model, which is not a load."""
    if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
        for own in list(_kept):
            own.allow_a_write(set(map(id, (*child.parameters(), *child.buffers()))))


nn.modules.module.register_module_module_registration_hook(_note_wrapping)


class OwnWeights:
    """Make it before the job's weights are pulled, and call `note_pulled` afterwards."""

    def __init__(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._tensors = {**parameters, **buffers}
        self._own = {name: t.detach().to("cpu", copy=True) for name, t in self._tensors.items()}

    def note_pulled(self) -> None:
        self._versions = {name: {tensor._version} for name, tensor in self._tensors.items()}
        _kept.add(self)

    def allow_a_write(self, ids: Collection[int]) -> None:
        for name, versions in self._versions.items():
            if id(self._tensors[name]) in ids:
                versions.add(max(versions) + 1)

    def digest(self) -> str:
        return digest({name: self._own[name] for name in self._parameters})

    def written(self, edited: Collection[str]) -> list[str]:
        """The parameters that the program has written since the pull, if only with equal values."""
        return [name for name in self._parameters if name in edited or self._is_written(name)]

    def put_back(self, edited: Collection[str], buffers: Mapping[str, Tensor]) -> None:
        """Leaves alone what the program has loaded since."""
        written = set(self.written(edited))
        changed = (n for n in sorted(written) if digest(self._tensors[n]) != digest(self._own[n]))
        if len(written) < len(self._parameters) and (name := next(changed, None)):
            raise FailedPreconditionError(
                f"parameter {name!r} was changed while the model held its job's weights, and not "
                "those that it had before; load the optimizer's state first, or the model's again"
            )
        for name, pulled in self._tensors.items():
            # `Module.to` replaces buffers.
            tensor = buffers.get(name, pulled)
            if name in written or self._is_written(name):
                continue
            if tensor is not pulled and not torch.equal(tensor, pulled.to(tensor)):
                continue
            if tensor.shape == self._own[name].shape:
                tensor.detach().copy_(self._own[name])
            else:
                tensor.data = self._own[name].to(tensor.device)

    def _is_written(self, name: str) -> bool:
        return self._tensors[name]._version not in self._versions[name]
