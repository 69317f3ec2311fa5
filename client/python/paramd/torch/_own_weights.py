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
from paramd.torch._staging import host_copies
from paramd.torch._tables import Tables

_kept: weakref.WeakSet["OwnWeights"] = weakref.WeakSet()


def _note_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DistributedDataParallel writes each tensor once as it wraps a model, which is not a load."""
    if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
        for own in list(_kept):
            own.allow_a_write(set(map(id, (*child.parameters(), *child.buffers()))))


nn.modules.module.register_module_module_registration_hook(_note_wrapping)


class OwnWeights:
    """A model's parameters, buffers and embeddings, from before its job's were pulled.

    Call `note_pulled` after that.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor], tables: Tables
    ) -> None:
        self._parameters, self._tables = parameters, tables
        self._tensors = {**parameters, **buffers}
        self._own = host_copies(self._tensors)
        self._matrices = host_copies({name: copy.weight for name, copy in tables.copies.items()})
        self._rows = dict(tables.own_rows)
        self._new_tables = {name for name in self._rows if tables.served[name].is_new}
        self.has_dense = True
        """Until the parameters and buffers are restored."""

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

    def restore_dense(self, edited: Collection[str], buffers: Mapping[str, Tensor]) -> None:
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
        self._own, self.has_dense = {}, False

    def restore_rows(self) -> None:
        """Apart from the rest, since the tables' state tells which rows go with it."""
        tables = self._tables
        for name, rows in self._rows.items():
            is_in_doubt = tables.wanted_weights.get(name) or not rows.rows.ids.size
            if not (name in self._new_tables and is_in_doubt) and not tables.was_loaded(name):
                tables.served[name].hold(rows)
        for name, matrix in self._matrices.items():
            wanted = tables.wanted_weights.get(name)
            if not tables.was_loaded(name) and (not wanted or wanted == digest(matrix)):
                tables.copies[name].weight.detach().copy_(matrix)
                tables.copies[name].was_loaded = True
        self._rows, self._matrices = {}, {}

    def _is_written(self, name: str) -> bool:
        return self._tensors[name]._version not in self._versions[name]
