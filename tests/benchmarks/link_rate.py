"""How much of a long link one push and one pull use. It makes a network of its own."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import paramd

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.common import serving
from support.long_link import FAR, NEAR, long_link
from support.own_network import INSIDE, UNSHARE, ip

PORT = 7070


def seconds_of(call, repeats):
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def measure(flags, direct):
    client = paramd.connect(f"{FAR}:{PORT}", direct=direct, shared_memory=False)
    big, small = np.ones(flags.mib << 18, np.float32), np.ones(1 << 20, np.float32)
    dense = {"big": big, "small": small}
    with client.open_job("link", optimizer="sgd", dense=dense) as job:
        ideal = 8 * big.nbytes / (flags.gbit * 1e9)
        push = ideal / seconds_of(lambda: job.push({"big": big}), flags.repeats)
        pull = ideal / seconds_of(lambda: job.pull(out={"big": big}), flags.repeats)
        both = seconds_of(lambda: job.push_pull({"small": small}, out={"small": small}), 9)
    path = "direct" if direct else "gRPC"
    print(f"| {path} | {push:.0%} | {pull:.0%} | {1000 * both:.0f} ms |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip-ms", type=float, default=100)
    parser.add_argument("--gbit", type=float, default=1)
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--congestion", choices=["bbr", "cubic", "reno"])
    flags = parser.parse_args()
    if not os.environ.get(INSIDE):
        command = [*UNSHARE, sys.executable, *sys.argv]
        sys.exit(subprocess.call(command, env=os.environ | {INSIDE: "1"}))
    ip("link set lo up")
    with contextlib.ExitStack() as stack:
        stack.enter_context(long_link(PORT, flags.round_trip_ms / 1000, flags.gbit * 1e9))
        if flags.congestion:
            ip(f"route replace {FAR} dev long congctl {flags.congestion}")
        stack.enter_context(serving(f"--listen={NEAR}:{PORT}", "--insecure"))
        print("| path | push | pull | 4 MiB there and back |\n|---|---|---|---|")
        for direct in (True, False):
            measure(flags, direct)


if __name__ == "__main__":
    main()
