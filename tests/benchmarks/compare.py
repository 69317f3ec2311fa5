"""Runs two server programs in turn under one client, and prints the new one's cost over the old's.

    .venv/bin/python tests/benchmarks/compare.py OLD [NEW] [--only PATTERN]

A ratio is taken round by round, and under 1 means that the new program is better.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from contest import spread
from ours import dense_stepper, sparse_stepper
from usage import cpu_seconds
from workloads import PARAMETERS

import paramd
from paramd.local_cluster import server_program


def one_worker(make_step):
    """A load is made for a cluster. It runs for some seconds, and gives its steps a second."""

    def load(address, durability):
        step = make_step(paramd.connect(address), durability=durability)

        def run(seconds):
            began, steps = time.perf_counter(), 0
            while time.perf_counter() < began + seconds:
                step()
                steps += 1
            return steps, steps / (time.perf_counter() - began)

        return run

    return load


def many_workers(*flags):
    def load(address, durability):
        command = [server_program(), "bench", f"--address={address}", "--json", *flags]
        command += ["--log"] if durability == "log" else []

        def run(seconds):
            report = json.loads(subprocess.check_output([*command, f"--seconds={seconds}"]))
            # Each worker first takes three steps that are not timed.
            return report["pushes"] + 3 * report["workers"], report["pushes_per_second"]

        return run

    return load


def small_stepper(client, **options):
    gradient = {"w": np.ones(256, np.float32)}
    return partial(
        client.open_job("small", optimizer="adan", dense=gradient, **options).push, gradient
    )


LOADS = {
    "1 KiB push": one_worker(small_stepper),
    "dense 64 MiB": one_worker(partial(dense_stepper, sizes=[PARAMETERS])),
    "sparse": one_worker(partial(sparse_stepper, rows=300_000, optimizer="adam")),
    "64 async, 1 KiB": many_workers("--workers=64", "--dense=1KiB"),
    "64 sync, 1 KiB": many_workers("--workers=64", "--dense=1KiB", "--sync"),
    "8 sync, 4 MiB": many_workers("--workers=8", "--dense=4MiB", "--sync"),
}


@contextlib.contextmanager
def measuring(program, load, shards, durability, seconds):
    """Yields a function that gives a step's ms of wall time, and of all shards' CPU."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, PARAMD_SERVER=str(program)):
            cluster = paramd.LocalCluster(shards, folder)
        with cluster:
            run = load(cluster.address, durability)

            def measure():
                before = sum(map(cpu_seconds, cluster.pids))
                steps, per_second = run(seconds)
                return 1000 / per_second, 1000 * (
                    sum(map(cpu_seconds, cluster.pids)) - before
                ) / steps

            measure()
            yield measure
            # A last checkpoint would only take time.
            cluster.kill()


def compare(flags, *setting):
    with (
        measuring(flags.old, *setting, flags.seconds) as old,
        measuring(flags.new, *setting, flags.seconds) as new,
    ):
        # Each goes first as often as the other.
        rounds = [
            (old(), new()) if number % 2 else (new(), old())[::-1] for number in range(flags.rounds)
        ]
    cells = []
    for figure in (0, 1):
        olds, news = ([one[side][figure] for one in rounds] for side in (0, 1))
        ratio = spread([b / a for a, b in zip(olds, news, strict=True)])
        cells.append(
            f"{spread(olds)['median']:9.3f}{spread(news)['median']:9.3f}"
            f"{ratio['median']:6.2f} ({ratio['least']:.2f} to {ratio['most']:.2f})"
        )
    return "".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path, nargs="?", default=server_program())
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.5, help="of one turn")
    parser.add_argument("--only", default="", metavar="PATTERN", help="such as 'sync.*no log'")
    flags = parser.parse_args()
    print(f"{'ms a step':36}{'wall: old, new, ratio':>39}{'server CPU: old, new, ratio':>39}")
    for name, load in LOADS.items():
        for shards in (1, 3):
            for durability, word in [("checkpoint", "no log"), ("log", "logged")]:
                label = f"{name}, {shards} shard{'s' * (shards > 1)}, {word}"
                if re.search(flags.only, label):
                    print(f"{label:36}{compare(flags, load, shards, durability)}", flush=True)


if __name__ == "__main__":
    main()
