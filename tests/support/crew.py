"""Processes of counting_worker.py."""

import itertools
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.common import SPANNING

COUNTING = {
    "optimizer": {"type": "sgd", "lr": 1},
    "dense": {"w": np.zeros(SPANNING)},
    "tables": {"pushes": {"dim": 1, "init": "zeros"}},
}


class Acknowledged(NamedTuple):
    row: int
    step: int
    workers: int
    steps_lost: int
    lr: float


class Crew:
    def __init__(self, address, folder, lease=1, pause=0):
        self._pause = pause
        self._address, self._folder, self._lease = address, folder, lease
        self._launches = itertools.count()
        self.processes = {}

    def start(self, rank):
        """In place of the rank's last process."""
        self.kill(rank)
        program = Path(__file__).with_name("counting_worker.py")
        arguments = [self._address, rank, next(self._launches) << 32, self._lease, self._pause]
        with (self._folder / f"rank-{rank}").open("a") as output:
            command = [sys.executable, program, *map(str, arguments)]
            self.processes[rank] = subprocess.Popen(command, stdout=output)

    def kill(self, rank):
        if process := self.processes.pop(rank, None):
            assert process.poll() is None, f"rank {rank} ended by itself"
            process.kill()
            process.wait()

    def output_bytes(self):
        """Grows with each acknowledgement."""
        return sum(path.stat().st_size for path in self._folder.glob("rank-*"))

    def acknowledged(self, rank="*"):
        paths = self._folder.glob(f"rank-{rank}")
        lines = [line.split() for path in paths for line in path.read_text().split("\n")[:-1]]
        return [Acknowledged(*map(int, line[:-1]), float(line[-1])) for line in lines]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes.values():
            process.kill()
            process.wait()
