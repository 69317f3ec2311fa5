"""This process's open runs, and what becomes of their models' last edits."""

import atexit
import gc
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import keras

from paramd import _launch

if TYPE_CHECKING:
    from paramd.keras._run import Run

_open: weakref.WeakValueDictionary[int, "Run"] = weakref.WeakValueDictionary()


def add(run: "Run") -> None:
    _open[id(run)] = run
    # Anew, to come before the end of the job, and of a local server that ranks share.
    atexit.unregister(_send_last_edits)
    atexit.register(_send_last_edits)


def remove(run: "Run") -> None:
    _open.pop(id(run), None)


def every() -> list["Run"]:
    # From a copy, since other threads may be opening jobs.
    return [run for reference in _open.valuerefs() if (run := reference()) is not None]


def supersede(variables: Iterable[keras.Variable]) -> None:
    """Another optimizer is about to train these. What it makes of them are no edits."""
    given = list(variables)
    for run in every():
        run.is_superseded |= run.replica.trains_any_of(given)


def _send_last_edits() -> None:
    if not _open or _launch.is_crashing():
        return
    gc.collect()  # An optimizer that was dropped sends nothing, whenever it is collected.
    for run in every():
        if run.has_stepped and not run.is_superseded:
            run.opened().worker.send_last_edits(run.has_changes, run.send_changes)
