"""What a running process uses, by its id."""

import time
from pathlib import Path


def _status(path, key):
    lines = Path(path).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def thread_count(pid):
    return _status(f"/proc/{pid}/status", "Threads")


def mebibytes(pid, key="VmRSS"):
    return _status(f"/proc/{pid}/status", key) / 1024


def cpu_seconds(pid):
    """Of all threads, those that have ended too."""
    return time.clock_gettime((~pid << 3) | 2)
