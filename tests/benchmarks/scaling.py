"""What a cluster of many machines would depend on, as far as one machine can show it.

    .venv/bin/python tests/benchmarks/scaling.py [shards] [estimate] [delay]

It needs the programs that scripts/bench builds, and `ss` and `ip` (iproute2).
`delay` also needs root, vde-switch and vde-wirefilter.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ours import connected, dense_stepper, program, sparse_stepper
from usage import cpu_seconds
from workloads import PARAMETERS

from paramd.local_cluster import server_program


def socket_bytes(address):
    """Both ways, on the connections that the shard has accepted."""
    listing = subprocess.check_output(["ss", "-tinH", "src", address], text=True)
    return sum(map(int, re.findall(r"bytes_(?:received|acked):(\d+)", listing)))


def costs(cluster, work):
    """For each shard, the ms of CPU and the bytes of one step. `work` returns its steps."""

    def read():
        return [
            (1000 * cpu_seconds(pid), socket_bytes(address))
            for pid, address in zip(cluster.pids, cluster.addresses, strict=True)
        ]

    before = read()
    steps = work()
    return [
        [(b - a) / steps for a, b in zip(*pair, strict=True)]
        for pair in zip(before, read(), strict=True)
    ]


def shards():
    print("a step costs the busiest shard   shards   ms of CPU      MiB")
    for name, stepper, steps in [
        ("dense, 64 MiB", lambda client: dense_stepper(client, [PARAMETERS]), 20),
        ("sparse, 16,384 rows", lambda client: sparse_stepper(client, 10**6, "adam"), 100),
    ]:
        for count in (1, 2, 4):
            with connected(count) as (cluster, client):
                step = stepper(client)
                step()
                rounds = [
                    costs(cluster, lambda step=step, n=steps: len([step() for _ in range(n)]))
                    for _ in range(5)
                ]
            cpu, size = (
                statistics.median(max(c[i] for c in one) for one in rounds) for i in (0, 1)
            )
            print(f"{name:33}{count:6}{cpu:12.2f}{size / 2**20:9.2f}", flush=True)


def bench(address, *flags, prefix=()):
    command = [*prefix, server_program(), "bench", f"--address={address}", "--json", *flags]
    return json.loads(subprocess.check_output(command))


def commit_costs(count, workers=64):
    """The us of CPU for a push with a part on every shard: on shard 0, and on another."""
    with connected(count) as (cluster, _):
        flags = [f"--workers={workers}", f"--dense={4 * count}", f"--tensors={count}"]
        # A worker's first push asks one shard after another for memory.
        flags.append("--timeout=60")
        rounds = [
            costs(
                cluster,
                lambda: bench(cluster.address, *flags, "--push-only", "--seconds=2")["pushes"],
            )
            for _ in range(3)
        ]
    leader = statistics.median(one[0][0] for one in rounds)
    return 1000 * leader, 1000 * statistics.median(one[-1][0] for one in rounds)


def simulated_costs(count, workers=1000):
    command = [program("simulated_scale"), str(count), str(workers)]
    found = json.loads(subprocess.check_output(command))
    return found["leader"], found["other"]


def estimate(large=64):
    """Draws a line through small clusters. The simulation can check its own at the large one."""
    counts = [2, 4, 8, 16]
    print("\nus of CPU for a commit with a part on every shard   shards   shard 0   another")
    for title, measure in [("processes", commit_costs), ("simulation", simulated_costs)]:
        rows = [(title, count, *measure(count)) for count in counts]
        lines = [statistics.linear_regression(counts, [row[i] for row in rows]) for i in (2, 3)]
        rows.append(
            (f"{title}, by the line", large, *(slope * large + at_0 for slope, at_0 in lines))
        )
        if measure is simulated_costs:
            rows.append((title, large, *measure(large)))
        for row in rows:
            print("{:52}{:6}{:10.0f}{:10.0f}".format(*row), flush=True)


@contextlib.contextmanager
def distant_hosts(milliseconds):
    """Two network namespaces, joined by a wire that delays each direction. Yields how to run a
    command in each."""
    names = [f"paramd-{os.getpid()}-{side}" for side in ("near", "far")]
    near, far = (["ip", "netns", "exec", name] for name in names)
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(tempfile.TemporaryDirectory()) + "/hub"

        def start(*command):
            process = stack.enter_context(
                subprocess.Popen(
                    [*near, *command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
                )
            )
            stack.callback(process.terminate)

        for name in names:
            subprocess.check_call(["ip", "netns", "add", name])
            stack.callback(subprocess.call, ["ip", "netns", "delete", name])
        for tap in ("a", "b"):
            subprocess.check_call([*near, "ip", "tuntap", "add", "dev", tap, "mode", "tap"])
        start("vde_switch", "--hub", "--tap", "a", "--sock", hub)
        time.sleep(0.5)
        assert Path(hub).exists()
        start("wirefilter", "-v", f"{hub}:tap://b", "-d", str(milliseconds))
        time.sleep(0.5)
        subprocess.check_call([*near, "ip", "link", "set", "dev", "b", "netns", names[1]])
        for host, tap, number in [(near, "a", 1), (far, "b", 2)]:
            subprocess.check_call(
                [*host, "ip", "address", "add", f"10.77.0.{number}/24", "dev", tap]
            )
            for device in (tap, "lo"):
                subprocess.check_call([*host, "ip", "link", "set", "dev", device, "up"])
        yield near, far


def delay():
    print("\nwith 20 ms each way to the worker   shards   ms a step")
    with distant_hosts(20) as (near, far):
        for count in (1, 2):
            peers = [f"10.77.0.1:{7070 + 10 * count + shard}" for shard in range(count)]
            serve = [*near, server_program(), "serve", "--in-memory", "--insecure"]
            serve.append(f"--peers={','.join(peers)}")
            with contextlib.ExitStack() as stack:
                for shard in range(count):
                    command = [*serve, f"--shard={shard}", "--log-level=error"]
                    stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
                for name, flags in [
                    ("push and pull 1 KiB", ["--dense=1KiB", "--tensors=2"]),
                    ("look up and push 64 rows", ["--rows=64", "--batch=64", "--dim=4"]),
                    ("push and pull 4 MiB", ["--dense=4MiB"]),
                ]:
                    report = bench(peers[0], *flags, "--timeout=60", "--seconds=4", prefix=far)
                    print(f"{name:36}{count:6}{report['latency_ms']['p50']:12.1f}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shards, estimate, delay)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
