"""Tells a slow worker that the others are waiting for it."""

import threading
import weakref

from paramd import _core
from paramd.errors import DeadlineExceededError, Error, UnavailableError


class QuorumWatch:
    """Its thread ends within one call of being dropped, or of the job's closing."""

    def __init__(self, job: _core.Job) -> None:
        self.step: int | None = None
        """The last that had its quorum without this worker, which resets it."""
        arguments = job, weakref.ref(self)
        threading.Thread(target=_watch, args=arguments, name="paramd-quorum", daemon=True).start()


def _watch(job: _core.Job, owner: "weakref.ref[QuorumWatch]") -> None:
    step = None
    while (watch := owner()) is not None:
        if step is not None:
            watch.step = step
        del watch
        try:
            # After a quiet call any step counts again, since a load may have moved the job back.
            step = job.await_quorum(0 if step is None else step + 1)
        except (UnavailableError, DeadlineExceededError):
            step = None
        except Error:
            # The worker's next push reports it.
            return
