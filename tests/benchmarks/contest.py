"""Runs contenders in processes of their own, and has them take turns.

A contender is a generator function. It sets up, yields a function that measures one round, and
cleans up. Taking turns makes all meet the same noise, so a ratio is taken round by round.
"""

import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field


def timed(step, count=9):
    """A round of `count` steps, after one that warms the caches. It gives their median in ms."""

    def measure():
        step()
        times = []
        for _ in range(count):
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
        return 1000 * statistics.median(times)

    return measure


@dataclass(frozen=True)
class Contender:
    label: str
    function: str
    """As module.name."""
    arguments: dict = field(default_factory=dict)
    python: str = sys.executable
    environment: dict = field(default_factory=dict)


class UnavailableError(Exception):
    pass


@contextlib.contextmanager
def running(contender):
    command = [contender.python, __file__, contender.function, json.dumps(contender.arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log, contextlib.ExitStack() as stack:
        try:
            process = stack.enter_context(
                subprocess.Popen(
                    command, stderr=log, env=os.environ | contender.environment, **pipes
                )
            )
        except OSError as error:
            raise UnavailableError(str(error)) from error

        def measure():
            with contextlib.suppress(BrokenPipeError):
                print(file=process.stdin, flush=True)
            if line := process.stdout.readline():
                return json.loads(line)
            log.seek(0)
            raise UnavailableError((log.read().strip().splitlines() or ["it gave no reason"])[-1])

        measure()
        yield measure


def take_turns(contenders, rounds):
    """By label: the figure of each round, and why the others could not run."""
    figures, absent = {}, {}
    with contextlib.ExitStack() as stack:
        measures = {}
        for contender in contenders:
            try:
                measures[contender.label] = stack.enter_context(running(contender))
            except UnavailableError as error:
                absent[contender.label] = str(error)
        for _ in range(rounds):
            for label, measure in measures.items():
                figures.setdefault(label, []).append(measure())
    return figures, absent


def spread(values):
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def _serve(function, arguments):
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, name = function.split(".")
    contender = contextlib.contextmanager(getattr(importlib.import_module(module), name))
    with contender(**json.loads(arguments)) as measure:
        for _ in sys.stdin:
            print(json.dumps(measure()), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
