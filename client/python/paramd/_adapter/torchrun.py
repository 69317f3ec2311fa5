"""Tells a launch of torchrun from its restarts.

None of its variables does. The count of restarts rises only on an agent whose own workers failed,
and the run id is "none" or the user's. But each agent makes a log folder with a random name when it
starts, and keeps it through all restarts. So that name stands for the launch, and a file in the
folder says that the launch has opened a job. An agent that joins later hears of it from the others.
"""

import collections
import contextlib
import hashlib
import itertools
import os
import socket
from dataclasses import dataclass
from pathlib import Path

# A script may replace one job several times, as in a sweep, and a restart repeats those calls.
_create_calls: collections.Counter[tuple[Path, str]] = collections.Counter()


def is_launcher() -> bool:
    return "TORCHELASTIC_RESTART_COUNT" in os.environ


def _worker_folder() -> Path | None:
    """The variable is FOLDER/attempt_N/LOCAL_RANK/error.json, unless torchrun keeps no logs."""
    worker = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
    return worker if worker.parent.name.startswith("attempt_") else None


def hides_restarts() -> bool:
    return "TORCHELASTIC_ERROR_FILE" in os.environ and _worker_folder() is None


def _marker_folder(worker: Path) -> Path:
    folder = worker.parent.parent / "paramd"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def next_name_file() -> Path | None:
    """A file for this call of this worker, which the same call finds again after a restart.

    Calls are counted in the worker's folder, which torchrun empties whenever it starts workers. So
    the programs that a worker runs one after another count as one.
    """
    if (worker := _worker_folder()) is None:
        return None
    calls = worker / "paramd"
    calls.mkdir(parents=True, exist_ok=True)
    for call in itertools.count():
        with contextlib.suppress(FileExistsError):
            (calls / str(call)).touch(exist_ok=False)
            break
    return _marker_folder(worker) / f"job-{worker.name}-{call}"


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class CreateCall:
    """One call of a script that creates a job. It is the same after a restart."""

    run_id: str
    _marker: Path

    @classmethod
    def of(cls, job: str) -> "CreateCall | None":
        """The script's next one, if its agent has a folder."""
        if (worker := _worker_folder()) is None:
            return None
        folder = _marker_folder(worker)
        _create_calls[folder, job] += 1
        call = job, _create_calls[folder, job]
        return cls(digest(socket.gethostname(), str(folder), call), folder / digest(call))

    @property
    def has_succeeded(self) -> bool:
        return self._marker.exists()

    def note_success(self) -> None:
        self._marker.touch()
