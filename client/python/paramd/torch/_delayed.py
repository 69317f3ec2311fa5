"""Pushes that run behind the program's work, and whose weights reach the model later."""

import logging
import math
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from paramd._adapter.worker import Reply, Worker
from paramd._arrays import Floats
from paramd.results import PushResult
from paramd.torch._parameters import Parameters

_log = logging.getLogger("paramd")


@dataclass(eq=False)
class _Push:
    batch: int
    reply: Future[Reply]
    weights: dict[str, Floats]
    """It fills these, since the model goes on using its own."""
    note: Callable[[PushResult], None]


class DelayedPushes:
    """A push is pending until the model has its weights, or the program has been told its error."""

    def __init__(self, worker: Worker, parameters: Parameters) -> None:
        self._worker, self._parameters = worker, parameters
        self._pending: deque[_Push] = deque()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def start(
        self,
        batch: int,
        send: Callable[[dict[str, Floats]], Reply],
        shapes: dict[str, tuple[int, ...]],
        note: Callable[[PushResult], None],
    ) -> Future[Reply]:
        """`send` gets arrays of these shapes for the new weights. `note` follows their arrival."""
        weights = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        reply = self._worker.job.background.start(lambda: send(weights))
        self._pending.append(_Push(batch, reply, weights, note))
        return reply

    def finish(self, last_batch: float = math.inf, *, keeps_errors: bool = False) -> None:
        """Waits for the pushes up to that batch, and gives the model their weights.

        Then it raises the first error among them. With `keeps_errors` a later call does.
        """
        due = [push for push in self._pending if push.batch <= last_batch]
        futures.wait([push.reply for push in due])
        failed = [push for push in due if push.reply.exception() is not None]
        for push in due:
            if push.reply.exception() is None:
                self._parameters.take(push.weights)
                push.note(push.reply.result()[0])
                self._pending.remove(push)
        for push in failed if keeps_errors else failed[1:]:
            _log.error(
                "paramd: the push of batch %d failed: %s", push.batch, push.reply.exception()
            )
        if failed and not keeps_errors:
            for push in failed:
                self._pending.remove(push)
            error = failed[0].reply.exception()
            assert error is not None
            error.add_note(f"It was the push of a pipeline's batch {failed[0].batch}.")
            raise error
