"""How long a worker waits in a failover or a move, and what replicas cost a step.

A pause is the longest time between two acknowledgements of a worker that pushes without a break.
"""

import argparse
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
from usage import cpu_seconds

import paramd
from paramd.local_cluster import server_program

DIM = 64
IDS_PER_STEP = 1024


def map_of(cluster):
    command = [server_program(), "status", "--json", f"--address={cluster.address}"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["map"]


def await_healed(cluster):
    while not (seen := map_of(cluster))["settled"] or "down" in str(seen["nodes"]):
        time.sleep(0.1)
    return seen


class Worker:
    def __init__(self, cluster, rows):
        client = paramd.connect(cluster.address)
        self._job = client.open_job("j", optimizer="adagrad", tables={"t": {"dim": DIM}})
        for ids in np.array_split(np.arange(rows), rows // 50_000 + 1):
            self._job.push(sparse={"t": (ids, np.ones((len(ids), DIM), np.float32))})
        self._job.checkpoint()
        self._rows, self._times, self._stop = rows, [], threading.Event()
        self._thread = threading.Thread(target=self._push)
        self._thread.start()

    def _push(self):
        rng, gradient = np.random.default_rng(0), np.ones((IDS_PER_STEP, DIM), np.float32)
        while not self._stop.wait(0.01):
            ids = rng.integers(0, self._rows, IDS_PER_STEP)
            assert self._job.push(sparse={"t": (ids, gradient)}).steps_lost == 0
            self._times.append(time.monotonic())

    def _await_steps(self, count):
        wanted = len(self._times) + count
        while len(self._times) < wanted:
            assert self._thread.is_alive()
            time.sleep(0.005)

    def pause_during(self, act, *arguments):
        self._await_steps(3)
        first = len(self._times) - 1
        act(*arguments)
        self._await_steps(3)
        return float(np.diff(self._times[first:]).max())

    def close(self):
        self._stop.set()
        self._thread.join()


def summary(pauses):
    median, p99 = np.percentile(pauses, [50, 99])
    return f"median {median:.2f} s, p99 {p99:.2f} s, longest {max(pauses):.2f} s of {len(pauses)}"


def measure_pauses(rows, kills):
    with (
        paramd.LocalCluster(2, replicas=2) as cluster,
        contextlib.closing(Worker(cluster, rows)) as worker,
    ):
        print(f"{rows:,} rows, {rows * DIM * 8 / 2**20:.0f} MiB with their state")

        def victim(turn):
            """In turn the leader and the other node."""
            copies = await_healed(cluster)["partitions"][0]["copies"]
            return cluster.addresses.index(copies[turn % 2]["address"])

        def heal(node):
            cluster.restart(node)
            await_healed(cluster)

        killed, frozen, healing = [], [], []
        for turn in range(kills):
            print(f"  kill {turn + 1} of {kills}", end="\r", file=sys.stderr)
            node = victim(turn)
            killed.append(worker.pause_during(cluster.kill, node))
            healing.append(worker.pause_during(heal, node))
            # Or the run would mostly replay logs.
            if turn % 10 == 9:
                paramd.connect(cluster.address).open_job("j", role="observer").checkpoint()
        for turn in range(4):
            node = victim(turn)
            frozen.append(worker.pause_during(os.kill, cluster.pids[node], signal.SIGSTOP))
            heal(node)
        moving = [worker.pause_during(cluster.resize, count) for count in (3, 2, 3, 2)]
        pauses = {"SIGKILL": killed, "SIGSTOP": frozen, "healing": healing, "resize": moving}
        for name, values in pauses.items():
            print(f"  {name}: {summary(values)}", flush=True)


def measure_cost(floats, partitions, rounds):
    """Two nodes with two replicas against two fixed shards, in turns."""
    gradient = {"w": np.ones(floats, np.float32)}
    steps = max(20, min(300, 2**26 // floats))
    with (
        tempfile.TemporaryDirectory() as folder,
        paramd.LocalCluster(2, folder) as fixed,
        paramd.LocalCluster(2, replicas=2, flags=[f"--partitions={partitions}"]) as replicated,
    ):
        runs = {}
        for cluster, durability in [
            (fixed, "log"),
            (replicated, "log"),
            (replicated, "replicated"),
        ]:
            job = paramd.connect(cluster.address).open_job(
                durability, optimizer="adam", dense=gradient, durability=durability
            )
            runs[cluster, job] = []
        out = {"w": np.empty(floats, np.float32)}
        for _ in range(rounds):
            for (cluster, job), costs in runs.items():
                cpu, began = sum(map(cpu_seconds, cluster.pids)), time.monotonic()
                for _ in range(steps):
                    job.push_pull(gradient, out=out)
                took = time.monotonic() - began
                costs.append((sum(map(cpu_seconds, cluster.pids)) - cpu, took))
    base, *others = (np.median(costs, axis=0) for costs in runs.values())
    print(f"{floats * 4 / 2**20:g} MiB: fixed shards take {base[0] / steps * 1e3:.2f} ms of CPU")
    for name, cost in zip(("log", "replicated"), others, strict=True):
        cpu, took = cost / base
        print(
            f"  {partitions} partitions, {name}: {cpu:.2f} times the CPU, {took:.2f} times as long"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[20_000, 2_000_000])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--floats", type=int, nargs="*", default=[2**18, 2**22])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    logging.getLogger("paramd.server").setLevel(logging.ERROR)
    for rows in options.rows:
        measure_pauses(rows, options.kills)
    for floats in options.floats:
        # As many as the fixed shards, and the default.
        for partitions in (2, 4):
            measure_cost(floats, partitions, options.rounds)


if __name__ == "__main__":
    main()
