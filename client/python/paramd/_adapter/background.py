"""Makes a job's calls behind the program's back, in the order in which they were started."""

import os
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Background:
    """Each call has a thread that waits for the call before, so no thread outlives the work."""

    def __init__(self) -> None:
        self._last: Future[Any] | None = None
        self._running: threading.Thread | None = None
        self._pid = os.getpid()

    def start(self, call: Callable[[], _Result]) -> Future[_Result]:
        """It is made even if an earlier one fails."""
        earlier, future = [self._last] if self._last else [], Future[_Result]()

        def run() -> None:
            futures.wait([earlier.pop()] if earlier else [])
            self._running = threading.current_thread()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="paramd-background", daemon=True).start()
        self._last = future
        return future

    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def wait(self) -> None:
        """For all that have been started. Within one of them it returns at once."""
        if self.is_idle() or threading.current_thread() is self._running:
            return
        # In a forked child no thread would finish them.
        if self._last is not None and os.getpid() == self._pid:
            futures.wait([self._last])
