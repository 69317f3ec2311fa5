"""Which fragments a worker pushes when, and how much training stands behind each."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from paramd.results import PushResult


@dataclass(frozen=True)
class Turn:
    """One push."""

    fragments: list[int]
    steps: int
    tokens: float
    """The worker's counts when it began."""
    number: int


@dataclass
class _Counts:
    turn: int
    """The number of the next. In a sync job it is the step, so all ranks push the same fragment."""
    missed_turns: int = 0
    steps: int = 0
    tokens: float = 0
    pushed_at: int = 0
    steps_sent: list[int] = field(default_factory=list)
    tokens_sent: list[float] = field(default_factory=list)
    """By fragment, the counts up to which the job has its progress."""


class Schedule:
    """Spreads the fragments' turns evenly over a round."""

    def __init__(
        self, inner_steps: int, fragments: int, mode: Mapping[str, Any], step: int
    ) -> None:
        self.inner_steps, self._fragments = inner_steps, fragments
        self._is_sync, self._has_grace = mode["type"] == "sync", "grace" in mode
        self.restart(step)

    def restart(self, step: int) -> None:
        """For a model that has the job's weights of that step."""
        none = [0] * self._fragments
        self._counts = _Counts(step, steps_sent=[*none], tokens_sent=[*none])

    @property
    def has_progress(self) -> bool:
        """Whether the model has moved in a way that the job lacks."""
        return min(self._counts.steps_sent) < self._counts.steps

    def steps_since(self, turn: Turn | None) -> int:
        """By default, since the last turn that has finished."""
        return self._counts.steps - (self._counts.pushed_at if turn is None else turn.steps)

    def count_step(self) -> None:
        self._counts.steps += 1

    def count_tokens(self, tokens: float) -> None:
        self._counts.tokens += tokens

    def is_due(self) -> bool:
        fragment = self._counts.turn % self._fragments
        begin, end = (f * self.inner_steps // self._fragments for f in (fragment, fragment + 1))
        return self.steps_since(None) >= end - begin

    def has_reached(self, step: int) -> bool:
        """Whether this worker has had the result of that step."""
        return self._counts.turn > step

    def skip_to(self, step: int) -> None:
        """The fragments of the turns between go with the next push."""
        self._counts.missed_turns += max(step - self._counts.turn, 0)
        self._counts.turn = step

    def begin(self, *, whole: bool) -> Turn:
        counts = self._counts
        number = self._fragments if whole else min(counts.missed_turns + 1, self._fragments)
        due = sorted((counts.turn - back) % self._fragments for back in range(number))
        return Turn(due, counts.steps, counts.tokens, counts.turn)

    def has_moved(self, fragment: int) -> bool:
        return self._counts.steps_sent[fragment] < self._counts.steps

    def weight(self, turn: Turn, *, counts_steps: bool) -> float | None:
        """The tokens behind the push, if the program counts them."""
        counts = self._counts
        if counts.tokens:
            return max(turn.tokens - min(counts.tokens_sent[f] for f in turn.fragments), 1)
        steps = turn.steps - min(counts.steps_sent[f] for f in turn.fragments)
        return max(steps, 1) if counts_steps else None

    def finish(self, turn: Turn, result: PushResult, *, is_dropped: bool) -> None:
        counts = self._counts
        # Otherwise a worker that is always called too late would never be due by itself.
        if not (is_dropped and self._has_grace):
            counts.pushed_at = turn.steps
        if not (is_dropped and self._is_sync):
            counts.turn, counts.missed_turns = counts.turn + 1, 0
        if self._is_sync:
            self.skip_to(result.step)
        for fragment in () if is_dropped else turn.fragments:
            counts.steps_sent[fragment], counts.tokens_sent[fragment] = turn.steps, turn.tokens

    def save(self) -> dict[str, Any]:
        return asdict(self._counts)

    def load(self, saved: dict[str, Any] | None, step: int, local_steps: int) -> None:
        """With another number of fragments, all of them count as moved."""
        self.restart(step)
        if saved is None:
            self._counts.steps = local_steps
        elif len(saved["steps_sent"]) == self._fragments:
            self._counts = _Counts(**saved)
        else:
            self._counts.steps = saved["steps"] - min(saved["steps_sent"])
            self._counts.pushed_at = self._counts.steps - local_steps
