"""Tells a load of other weights from the progress of a round."""

from torch import Tensor, nn

from paramd.torch._hooks import JobHook
from paramd.torch._replica import Replica
from paramd.torch._watch import have_same_bits


class Loads(JobHook):
    """A hook that notes the weights from before a load in the middle of a round.

    A program that loads other weights to evaluate them, and then its own again, has edited nothing.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._names = replica.names()
        self._before: dict[str, Tensor] = {}
        self.from_before_saving: set[str] = set()
        self.is_resuming = False
        """Whether weights that are loaded are those of the round that a saved state was in."""

    def __call__(self, module: nn.Module, *hook_arguments: object) -> None:
        for parameter in () if self.is_resuming else module.parameters(recurse=False):
            name = self._names.get(id(parameter))
            if name in self._replica.moving and name not in self._before:
                self._before[name] = parameter.detach().clone()

    def has_any(self) -> bool:
        return bool(self._before)

    def changed(self) -> set[str]:
        dense = self._replica.dense
        return self.from_before_saving | {
            n for n, was in self._before.items() if not have_same_bits(was, dense[n])
        }

    def forget(self) -> None:
        self._before, self.from_before_saving = {}, set()
