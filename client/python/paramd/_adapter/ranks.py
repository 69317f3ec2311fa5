"""Finds a worker's place in its launch, and a way to the other ranks."""

import functools
import os
from typing import TYPE_CHECKING

from paramd._adapter import torchrun
from paramd._arguments import integer
from paramd.errors import InvalidArgumentError

if TYPE_CHECKING:
    from paramd._adapter.rendezvous import Rendezvous

# The rank and the size, as srun and mpirun say them.
_TASK_VARIABLES = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def from_environment(variable: str) -> int | None:
    value = os.environ.get(variable)
    return integer(f"${variable}", value, bits=32) if value else None


def _rank_from_environment(world_size: int) -> int | None:
    """Tasks of srun or mpirun may be separate runs, so they alone make no `world_size`."""
    if (rank := from_environment("RANK")) is not None or world_size == 1:
        return rank
    for rank_variable, size_variable in _TASK_VARIABLES:
        if os.environ.get(size_variable) == str(world_size):
            return from_environment(rank_variable)
    return None


class Placement:
    """A worker's rank and world size, as they were given or as the launcher says them.

    With `is_torch`, PyTorch's process group and $MASTER_ADDR count even without torchrun.
    """

    def __init__(self, rank: int | None, world_size: int | None, *, is_torch: bool) -> None:
        launch_size = from_environment("WORLD_SIZE") or 1
        size = integer("world_size", launch_size if world_size is None else world_size, bits=32)
        if size < 1:
            raise InvalidArgumentError(f"world_size must be at least 1, but is {size}")
        self.world_size = size
        self.rank = _rank_from_environment(size) if rank is None else rank
        self.is_elastic = torchrun.is_launcher() and size == launch_size
        self._is_torch = is_torch

    @functools.cached_property
    def ranks(self) -> "Rendezvous | None":
        """The first use waits for all of them. None if there are no others, or no way to them."""
        if self.world_size == 1 or not (self._is_torch or self.is_elastic):
            return None
        has_address = bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))
        if not (has_address or self._is_torch):
            return None
        # Only here, since Keras needs PyTorch for nothing else.
        from paramd._adapter.rendezvous import Rendezvous, has_group_of

        if has_group_of(self.world_size):
            return Rendezvous.in_group()
        if has_address and self.rank is not None:
            return Rendezvous.at_master(self.rank, self.world_size)
        return None

    def barrier(self) -> None:
        """If the ranks have met, rank 0 waits here for the others, since it may hold the store."""
        if vars(self).get("ranks") is not None and self.ranks is not None:
            self.ranks.barrier()
