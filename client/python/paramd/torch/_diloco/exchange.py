"""Pushes how far parameters have moved, and brings what the job makes of that into the model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paramd._adapter.worker import Reply
from paramd._arrays import Floats
from paramd.errors import InvalidArgumentError
from paramd.results import PushResult
from paramd.torch._diloco.schedule import Schedule, Turn
from paramd.torch._replica import Replica
from paramd.torch._staging import to_array


@dataclass(eq=False)
class _Push:
    turn: Turn
    moved: dict[str, Floats]
    weights: dict[str, Floats]
    """It fills these, since the model goes on using its own."""
    residuals: dict[str, Floats]
    """From before it."""
    reply: Future[Reply]
    has_failed: bool = False
    """And the program has been told."""


def _call_now(call: Callable[[], Reply]) -> Future[Reply]:
    """Not in a thread, so that Ctrl-C ends it."""
    reply = Future[Reply]()
    try:
        reply.set_result(call())
    except BaseException as error:
        reply.set_exception(error)
    return reply


class Exchange:
    """One push at a time. It is started, arrives, and is then merged.

    Once it has arrived, moves count from the job's new weights. The model has those from the merge.
    """

    def __init__(
        self, replica: Replica, schedule: Schedule, fragments: Sequence[Sequence[str]]
    ) -> None:
        self._replica, self._schedule, self._fragments = replica, schedule, fragments
        self._job = replica.worker.job
        self._push: _Push | None = None
        self.unmerged: list[str] = []
        self.last_result: PushResult | None = None

    @property
    def turn(self) -> Turn | None:
        """That of the push on its way."""
        return None if self._push is None or self._push.has_failed else self._push.turn

    def is_waiting(self) -> bool:
        return self._push is not None and not self._push.reply.done()

    def start(self, turn: Turn, options: Mapping[str, Any], *, in_background: bool) -> None:
        replica = self._replica
        moved, weights = {}, {}
        for fragment in turn.fragments:
            for name in self._fragments[fragment]:
                parameter = replica.dense[name]
                if self._schedule.has_moved(fragment):
                    # As the model had them, or the rounding to its type would count as movement.
                    move = to_array(replica.parameters.as_read(name)) - to_array(parameter)
                    # One that is frozen now may not have been for the whole round.
                    if parameter.requires_grad or move.any():
                        moved[name] = move
                if parameter.requires_grad or name in moved:
                    weights[name] = np.empty(tuple(parameter.shape), np.float32)
        residuals = self._job.residuals(moved) if self._job.compression else {}
        send = replica.sender(moved, {}, options, {})
        run = replica.background.start if in_background else _call_now
        self._push = _Push(turn, moved, weights, residuals, run(lambda: send(weights)))

    def wait(self) -> None:
        """For the push on its way, whose error it raises."""
        push = self._push
        if push is None or push.has_failed:
            return
        futures.wait([push.reply])
        if (error := push.reply.exception()) is not None:
            push.has_failed = True
            if isinstance(error, InvalidArgumentError):
                self._push = None
            raise error
        self._push = None
        result, _ = push.reply.result()
        is_dropped = result.late and not (result.steps_lost or result.pushes_lost)
        # With compression the residuals have its progress. Without, the model keeps it.
        if is_dropped and not self._job.compression:
            self._rebase(push.weights, sent={})
        else:
            # Or it would learn again what it has yet to send, and send that twice.
            if self._job.compression == "topk" or is_dropped:
                for name, residual in self._job.residuals(push.weights).items():
                    push.weights[name] -= residual
            self._replica.parameters.expect(push.weights)
            self.unmerged = list(push.weights)
        self._note(push.turn, result, is_dropped=is_dropped)

    def settle(self) -> None:
        """Also finds out what became of a push that failed, so that its progress counts once."""
        self.wait()
        if (push := self._push) is None:
            return
        result = self._job.resolve()
        # Ctrl-C may have come before the write began, and then the result is an earlier one's.
        is_new = result is not None and result.step != self._replica.parameters.step
        if (
            result is not None
            and result.rates
            and not result.late
            and (is_new or not result.applied)
        ):
            self._rebase(self._job.pull(out=push.weights), sent=push.moved)
            self._note(push.turn, result, is_dropped=False)
        elif push.residuals:
            self._job.load_residuals(push.residuals)
        self._push = None

    def merge(self, mix: float) -> None:
        """The parameters keep that share of their own values."""
        names, self.unmerged = self.unmerged, []
        if names and not mix:
            self._replica.parameters.show(names)
            return
        for name in names:
            read = self._replica.parameters.as_read(name)
            self._replica.dense[name].detach().lerp_(read, 1 - mix)

    def _rebase(self, weights: Mapping[str, Floats], sent: Mapping[str, Floats]) -> None:
        """The parameters take the job's weights, and keep the progress that those lack."""
        parameters = self._replica.parameters
        for name, values in weights.items():
            parameter = self._replica.dense[name]
            unsent = to_array(parameters.as_read(name)) - to_array(parameter) - sent.get(name, 0)
            parameters.expect({name: values})
            parameter.detach().copy_(torch.from_numpy(np.asarray(values - unsent)))

    def _note(self, turn: Turn, result: PushResult, *, is_dropped: bool) -> None:
        self.last_result = result
        self._replica.note(result)
        self._schedule.finish(turn, result, is_dropped=is_dropped)
