"""Reading one step's weights from a checkpoint."""

from paramd import _core
from paramd._weights import Weights
from paramd.results import CheckpointInfo, checkpoint_from_core


class Checkpoint(Weights):
    """Made by `Client.open_checkpoint`. It reads the files, so training does not change it.

    Each lookup goes through all of a table's ids, so ask for many rows at a time.
    """

    def __init__(self, core: _core.CheckpointReader) -> None:
        super().__init__(core)
        self._reader = core
        self.info: CheckpointInfo = checkpoint_from_core(core.info)
        self.step = self.info.step

    def __repr__(self) -> str:
        return f"<paramd.Checkpoint {self.info.id} of {self.info.job!r}, step {self.step}>"
