"""Follows a container that runs worker.py."""

import itertools

from support.common import ROOT, eventually

WORKER = ROOT / "tests/deploy/worker.py"


def steps_of(worker):
    """The time of each step that it has made."""
    lines = [line.split() for line in worker.log.read_text().splitlines()]
    return {int(line[1]): float(line[2]) for line in lines if len(line) == 3 and line[0] == "step"}


def await_steps(worker, count):
    goal = len(steps_of(worker)) + count
    eventually(lambda: len(steps_of(worker)) >= goal or worker.status is not None, 120)
    assert worker.status is None, worker.log.read_text()[-2000:]


def longest_pause(worker):
    return max(b - a for a, b in itertools.pairwise(steps_of(worker).values()))


def finish(worker, seconds=300):
    status = worker.wait(seconds)
    assert status == 0, worker.log.read_text()[-2000:]
    return worker.log.read_text()


def stop(worker):
    """Has it check its weights and end. Returns its longest pause."""
    worker.stop(60)
    finish(worker)
    return longest_pause(worker)
