"""What an optimizer's attributes mean for the next step."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


@dataclass(slots=True)
class Builtin:
    """Keras's optimizer of the same name, and how its variables map to the server's slots."""

    slots: Sequence[Sequence[str]]
    """It makes one group's variables for each weight in turn, and then the next group's."""
    squares_gradients: bool = True
    offset: float = 0.0
    """What the server's slots hold more than its variables."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """What the server's rule needs to give the same results."""


@dataclass(slots=True)
class Rule:
    """The server's keys, and what the adapter itself must do to step as Keras does."""

    keys: dict[str, Any]
    """The job is opened with these. Those of `builtin` leave the state's meaning alone, and are set
    afterwards, so that a job may be joined whether or not it began with them."""
    builtin: Builtin | None
    batches_per_step: int
    loss_scale: float
    ema_momentum: float | None
    overwrite_every: int
    undecayed: Set[str]
    rate_factor: float = 1.0
    """The server's rate over Keras's."""
    alternative: "Rule | None" = None
    """For joining a job whose state is of another type."""

    @property
    def has_state(self) -> bool:
        """Whether there is more to it than the count and the rate."""
        has_slots = self.builtin is None or self.builtin.slots or "average" in self.keys
        return bool(has_slots or self.batches_per_step > 1)
