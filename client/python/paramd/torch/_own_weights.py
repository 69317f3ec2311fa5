"""The weights that a model had when it joined a job that had others.

The job's win. But many programs load a model, make its optimizer, and only then load that one's
state. By that they mean to go on from the weights that they loaded, so those are put back.
"""

from collections.abc import Mapping

from torch import Tensor

from paramd.torch._digest import digest


class OwnWeights:
    """Make it before the job's weights are pulled, and call `note_pulled` afterwards."""

    def __init__(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        self._tensors = {**parameters, **buffers}
        self._kept = {name: t.detach().to("cpu", copy=True) for name, t in self._tensors.items()}
        self._parameter_names = list(parameters)

    def note_pulled(self) -> None:
        self._versions = {name: tensor._version for name, tensor in self._tensors.items()}

    def digest(self) -> str:
        return digest({name: self._kept[name] for name in self._parameter_names})

    def are_parameters_written(self) -> bool:
        return any(map(self._is_written, self._parameter_names))

    def put_back(self, edited: Mapping[str, object]) -> None:
        """Leaves alone what the program has written since."""
        for name, tensor in self._tensors.items():
            if name in edited or self._is_written(name):
                continue
            if tensor.shape == self._kept[name].shape:
                tensor.detach().copy_(self._kept[name])
            else:
                tensor.data = self._kept[name].to(tensor.device)

    def _is_written(self, name: str) -> bool:
        return self._tensors[name]._version != self._versions[name]
