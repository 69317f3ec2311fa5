"""Runs paramd and its peers in turn, and prints medians, spread and ratios. See scripts/bench."""

import argparse
import json
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from contest import Contender, spread, take_turns
from workloads import PARAMETERS

CORES = len(os.sched_getaffinity(0))
PEERS = Path(__file__).resolve().parents[2] / ".cache/peers/bin"
PEER_ENVIRONMENT = {
    "PATH": f"{PEERS}:{os.environ['PATH']}",
    "TP_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "no_proxy": "*",
}
# Spares a process the page faults of large temporaries. Few users know of this, so each contender
# that it helps runs both ways.
KEEP_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}
TUNED = ", tuned malloc"


def ours(label, function, **arguments):
    return Contender(label, f"ours.{function}", arguments)


def peer(label, function, environment=None, **arguments):
    variables = PEER_ENVIRONMENT | (environment or {})
    if "threads" in arguments:
        variables["OMP_NUM_THREADS"] = str(arguments["threads"])
    return Contender(label, f"peer_{function}", arguments, str(PEERS / "python"), variables)


def both_ways(label, function, **arguments):
    return [
        peer(label, function, **arguments),
        peer(label + TUNED, function, KEEP_PAGES, **arguments),
    ]


@dataclass(frozen=True)
class Ratio:
    """Of the figure of `above` to that of `below`, or of `above` alone, with its target."""

    above: str
    below: str | None = None
    at_least: float | None = None
    at_most: float | None = None

    def judge(self, figures):
        if not {self.above, self.below or self.above} <= figures.keys():
            return None
        values = figures[self.above]
        if self.below is not None:
            values = [a / b for a, b in zip(values, figures[self.below], strict=True)]
        found = spread(values)
        target, met = None, None
        if self.at_least is not None:
            target, met = f">= {self.at_least:g}", found["median"] >= self.at_least
        if self.at_most is not None:
            target, met = f"<= {self.at_most:g}", found["median"] <= self.at_most
        name = self.above if self.below is None else f"{self.above} / {self.below}"
        return {"name": name, **found, "target": target, "met": met}


def faster_both_ways(peer_label, our_label, times):
    return [Ratio(peer_label + suffix, our_label, at_least=times) for suffix in ("", TUNED)]


def plain_loop():
    contenders = [
        ours(f"{rule}, {threads} threads", "kernel", rule=rule, threads=threads, figure="speed")
        for rule in ("adan", "adabound", "qhm")
        for threads in sorted({1, CORES})
    ]
    targets = [Ratio(contender.label, at_least=0.95) for contender in contenders]
    return "of the plain loop's speed", contenders, targets


def kernels():
    contenders = [
        ours("Adan", "kernel", rule="adan", threads=1),
        *both_ways("PyTorch foreach Adan", "torch.kernel", rule="adan", threads=1),
        ours("QHM", "kernel", rule="qhm", threads=1),
        *both_ways("PyTorch eager QHM", "torch.kernel", rule="qhm", threads=1),
    ]
    targets = faster_both_ways("PyTorch foreach Adan", "Adan", 8)
    targets += faster_both_ways("PyTorch eager QHM", "QHM", 2.3)
    for threads in sorted({1, CORES}):
        adam = ours(f"Adam, {threads} threads", "kernel", rule="adam", threads=threads)
        contenders.append(adam)
        for name, rule in [("PyTorch fused", "fused"), ("DeepSpeed CPU", "deepspeed")]:
            label = f"{name} {adam.label}"
            contenders.append(peer(label, "torch.kernel", rule=rule, threads=threads))
            targets.append(Ratio(label, adam.label, at_least=1))
    return "ms", contenders, targets


def dense():
    contenders = [
        Contender("TCP echo", "peer_tcp.echo"),
        ours("paramd", "dense"),
        Contender("paramd" + TUNED, "ours.dense", environment=KEEP_PAGES),
        ours("paramd, bfloat16", "dense", wire="bfloat16"),
        ours("paramd, 300 tensors", "dense", mixed=True),
    ]
    targets = [
        Ratio("paramd", "TCP echo", at_most=1.6),
        Ratio("paramd" + TUNED, "TCP echo"),
        Ratio("paramd, bfloat16", "TCP echo", at_most=1.1),
        Ratio("paramd, 300 tensors", "paramd", at_most=1.15),
    ]
    # Several connections make torch RPC a quarter faster here, but not in the sparse step.
    contenders += both_ways("torch RPC", "torch.rpc_dense", channel="mpt_uv")
    contenders += both_ways("TensorFlow", "tensorflow.dense")
    targets += faster_both_ways("torch RPC", "paramd", 3.5)
    targets += faster_both_ways("TensorFlow", "paramd", 1.8)
    return "ms", contenders, targets


def sparse():
    rowwise = {"optimizer": "rowwise_adagrad"}
    contenders = [
        ours("paramd, Adam", "sparse", rows=10**6, optimizer="adam"),
        *both_ways("torch RPC", "torch.rpc_sparse", channel="basic", rows=10**6),
        ours("paramd, row-wise", "sparse", rows=10**6, **rowwise),
        ours("paramd, row-wise, 10M rows", "sparse", rows=10**7, **rowwise),
        peer("FBGEMM, row-wise, in process", "torch.fbgemm", KEEP_PAGES, rows=10**6),
    ]
    targets = [
        *faster_both_ways("torch RPC", "paramd, Adam", 6),
        Ratio("paramd, row-wise, 10M rows", "paramd, row-wise", at_most=1.3),
        Ratio("paramd, row-wise", "FBGEMM, row-wise, in process"),
    ]
    return "ms", contenders, targets


def small():
    contenders = [
        ours("empty call", "small_call", kind="empty"),
        ours("1 KiB push", "small_call", kind="push"),
        ours("1 KiB push and pull", "small_call", kind="push_pull"),
        ours("rate query", "small_call", kind="rate"),
        ours("rate query beside a dense load, p99", "rate_beside_load"),
    ]
    targets = [Ratio(label, "empty call", at_most=1.5) for label in ("1 KiB push", "rate query")]
    targets.append(Ratio("1 KiB push and pull", "empty call"))
    return "ms", contenders, [*targets, Ratio(contenders[-1].label, at_most=5)]


def workers():
    contenders, targets = [], []
    for name, size in [("1 KiB", 256), ("4 MiB", 2**20)]:
        few, many = (ours(f"{n} workers, {name}", "crowd", workers=n, size=size) for n in (2, 64))
        contenders += [few, many]
        targets.append(Ratio(few.label, many.label, at_least=0.8))
    return "ms a step", contenders, targets


def memory():
    # Weights, Adan's four slots, and one staged push.
    needed = 6 * PARAMETERS * 4 / 2**20
    peak = ours(f"peak, where {needed:.0f} are needed", "peak_memory")
    growth = ours("growth in 10,000 steps", "memory_growth", steps=10_000)
    targets = [Ratio(peak.label, at_most=1.1 * needed + 100), Ratio(growth.label, at_most=1)]
    return "MiB", [peak, growth], targets


CONTESTS = {f.__name__: f for f in (plain_loop, kernels, dense, sparse, small, workers, memory)}


def show(found):
    return f"{found['median']:9.3f}  ({found['least']:.3f} to {found['most']:.3f})"


def run(name, flags):
    unit, contenders, targets = CONTESTS[name]()
    chosen = [c for c in contenders if re.search(flags.only, f"{c.function} {c.label}")]
    figures, absent = take_turns(chosen, flags.rounds)
    medians = {label: spread(values) for label, values in figures.items()}
    ratios = [found for target in targets if (found := target.judge(figures))]
    print(f"\n{name}: {unit}, median of {flags.rounds} rounds (least to most)")
    for label, found in medians.items():
        if all(label != ratio["name"] for ratio in ratios):
            print(f"  {label:58}{show(found)}")
    for label, reason in absent.items():
        print(f"  {label:58}did not run: {reason}")
    for found in ratios:
        verdict = {True: "met", False: "MISSED", None: ""}[found["met"]]
        print(f"  {found['name']:58}{show(found)}  {found['target'] or ''} {verdict}", flush=True)
    return {"unit": unit, "figures": medians, "did_not_run": absent, "ratios": ratios}


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"of {', '.join(CONTESTS)} [all]")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="PATTERN", help="'ours|tcp' needs no peers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")
    flags = parser.parse_args()
    if not set(flags.contests) <= CONTESTS.keys() or flags.rounds < 1:
        parser.error(f"give at least 1 round, and contests of {', '.join(CONTESTS)}")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{CORES} cores of {processor[1] if processor else platform.machine()}"
    print(machine)
    results = {name: run(name, flags) for name in flags.contests or CONTESTS}
    if flags.json:
        flags.json.write_text(json.dumps({"machine": machine, "contests": results}, indent=1))
    failed = [label for one in results.values() for label in one["did_not_run"]]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
