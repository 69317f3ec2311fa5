"""The life of an optimizer's training, from the opening of its job to the end of the process."""

import abc
import atexit
import gc
import logging
import sys
import weakref
from collections.abc import Callable
from typing import ClassVar, Self

from paramd._adapter.worker import Worker
from paramd._registry import WeakRegistry
from paramd.errors import Error, FailedPreconditionError, UnavailableError

_log = logging.getLogger("paramd")
_open: WeakRegistry["Training"] = WeakRegistry()


class Training(abc.ABC):
    """One optimizer's training of a model. A subclass finds and sends the program's edits."""

    # Whether only the cycle collector can tell that the program has dropped the optimizer.
    _LIVES_IN_CYCLES: ClassVar[bool] = False

    worker: Worker
    has_stepped = False
    is_closed = False
    is_averaged = False
    """Whether the model holds the averages for a while, which are no edit."""

    @property
    @abc.abstractmethod
    def is_superseded(self) -> bool:
        """Whether the model has gone on elsewhere since the last step. That is no edit either."""

    @abc.abstractmethod
    def has_edits(self) -> bool: ...

    @abc.abstractmethod
    def send_edits(self) -> None: ...

    def flush_quietly(self) -> None:  # noqa: B027
        """Finishes the pushes that run in the background, if it makes such, and logs errors."""

    @classmethod
    def all_open(cls) -> list[Self]:
        return [training for training in _open.alive() if isinstance(training, cls)]

    def register(self, before_saving: Callable[[], None]) -> None:
        """Has that method called before the job is saved, and edits sent when the process ends."""
        method = weakref.WeakMethod(before_saving)
        self.worker.job.before_saving = lambda: (call := method()) and call()
        _open.add(self)
        # Anew, to come before the end of the job, and of a local server that ranks share.
        atexit.unregister(send_last_edits)
        atexit.register(send_last_edits)

    def leave(self) -> None:
        _open.discard(self)
        self.worker.job.before_saving = None
        self.worker.close()

    def may_only_evaluate(self) -> bool:
        """Whether it has never stepped, in a job that others train."""
        return not self.has_stepped and self.worker.world_size == 1 and self._is_trained_by_others()

    def refuse_if_averaged(self, refusal: str) -> None:
        if self.is_averaged:
            raise FailedPreconditionError(f"{refusal} inside averaged()")

    def _is_trained_by_others(self) -> bool:
        return self.worker.has_other_workers()


def send_last_edits() -> None:
    """At the end of the process, which a server that is gone must not hold up."""
    for training in _open.alive():
        training.flush_quietly()
    # An interactive session outlives its exceptions.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return
    if any(training._LIVES_IN_CYCLES for training in _open.alive()):
        gc.collect()
    for training in _open.alive():
        worker, name = training.worker, training.worker.job.name
        # A local server ends with the launch. One that never stepped was there to evaluate.
        if worker.is_forked or worker.own_server is not None or not training.has_stepped:
            continue
        try:
            if not training.is_superseded and training.has_edits():
                if not worker.is_reachable():
                    raise UnavailableError("it does not answer")
                training.send_edits()
                _log.warning("paramd: job %r has taken the model's edits since its last step", name)
        except Error as error:
            _log.warning("paramd: the model's last edits did not reach job %r: %s", name, error)
