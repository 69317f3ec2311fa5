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
from crowds import TABLES, print_table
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
# By the staleness of their pipeline.
DLRM_FORMS = {"exact": None, "staleness 0": 0, "staleness 1": 1}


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
    """Of the figure of `above` to the largest of those `below`, or of `above` alone."""

    above: str
    below: str | tuple = ()
    at_least: float | None = None
    at_most: float | None = None

    def judge(self, figures):
        below = (self.below,) if isinstance(self.below, str) else self.below
        if not {self.above, *below} <= figures.keys():
            return None
        rounds = zip(figures[self.above], *(figures[label] for label in below), strict=True)
        values = [above / max(others, default=1) for above, *others in rounds]
        found = spread(values)
        target, met = None, None
        if self.at_least is not None:
            target, met = f">= {self.at_least:g}", found["median"] >= self.at_least
        if self.at_most is not None:
            target, met = f"<= {self.at_most:g}", found["median"] <= self.at_most
        name = f"{self.above} / {' or '.join(below)}" if below else self.above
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


def on_each_path(function, label, targets, **arguments):
    """paramd, and the bare server as its yardstick."""
    contenders = [ours("bare server", "bare", step=function)]
    contenders += [ours(f"{label}, {path}", function, path=path, **arguments) for path in targets]
    ratios = [
        Ratio(f"{label}, {path}", "bare server", at_most=most) for path, most in targets.items()
    ]
    return contenders, ratios


def dense():
    most = {"shared memory": 0.65, "tcp": 1, "grpc": None}
    contenders, targets = on_each_path("dense", "paramd", most)
    contenders += [
        ours("paramd, tcp, bfloat16", "dense", wire="bfloat16"),
        ours("paramd, tcp, 300 tensors", "dense", mixed=True),
    ]
    targets += [
        Ratio("paramd, tcp, bfloat16", "bare server"),
        Ratio("paramd, tcp, 300 tensors", "paramd, tcp", at_most=1.15),
    ]
    # Several connections make torch RPC a quarter faster here, but not in the sparse step.
    contenders += both_ways("torch RPC", "torch.rpc_dense", channel="mpt_uv")
    contenders += both_ways("TensorFlow", "tensorflow.dense")
    targets += faster_both_ways("torch RPC", "paramd, tcp", 3.5)
    targets += faster_both_ways("TensorFlow", "paramd, tcp", 1.8)
    return "ms", contenders, targets


def sparse():
    most = {"shared memory": 0.5, "tcp": 0.75, "grpc": None}
    contenders, targets = on_each_path("sparse", "paramd", most, rows=10**6, optimizer="adam")
    contenders.append(ours("bare server, NDEBUG", "bare", step="sparse", name="bare_server_ndebug"))
    targets += [Ratio(f"paramd, {path}", "bare server, NDEBUG") for path in most]
    rowwise = {"optimizer": "rowwise_adagrad"}
    contenders += [
        *both_ways("torch RPC", "torch.rpc_sparse", channel="basic", rows=10**6),
        ours("paramd, row-wise", "sparse", rows=10**6, **rowwise),
        ours("paramd, row-wise, 10M rows", "sparse", rows=10**7, **rowwise),
        peer("FBGEMM, row-wise, in process", "torch.fbgemm", KEEP_PAGES, rows=10**6),
    ]
    targets += [
        *faster_both_ways("torch RPC", "paramd, tcp", 6),
        Ratio("paramd, row-wise, 10M rows", "paramd, row-wise", at_most=1.3),
        Ratio("paramd, row-wise", "FBGEMM, row-wise, in process"),
    ]
    return "ms", contenders, targets


def dlrm():
    contenders, targets = [], []
    for ids, exponent, forms in [("Zipf", 1.05, DLRM_FORMS), ("uniform", 0, {"exact": None})]:
        contenders.append(local := Contender(f"local, {ids}", "dlrm.local", {"exponent": exponent}))
        for form, staleness in forms.items():
            arguments = {"exponent": exponent, "staleness": staleness}
            contenders.append(Contender(f"{form}, {ids}", "dlrm.served", arguments))
            targets.append(Ratio(contenders[-1].label, local.label, at_most=0.8))
    return "ms", contenders, targets


def round_trips():
    contenders = [
        ours(f"push and pull {name}, shards: {shards}", "round_trips", size=size, shards=shards)
        for name, size, shards in [("1 KiB", 2**10, 1), ("16 MiB", 2**24, 1), ("16 MiB", 2**24, 3)]
    ]
    contenders += [
        Contender(
            f"DLRM, {form}, shards: {shards}",
            "dlrm.round_trips",
            {"shards": shards, "staleness": staleness},
        )
        for form, staleness in DLRM_FORMS.items()
        for shards in (1, 3)
    ]
    return "round trips waited for", contenders, []


def commits():
    one = ours("1 shard", "commit", shards=1)
    eight = ours("8 shards", "commit", shards=8)
    spread_out = ours("8 shards, a part on each", "commit", shards=8, touched=8)
    targets = [
        Ratio(one.label, at_most=60),
        Ratio(eight.label, one.label, at_most=1.3),
        Ratio(spread_out.label, one.label),
    ]
    return "us of shard 0's CPU for a commit of 4 bytes", [one, eight, spread_out], targets


def log():
    contenders, targets = [], []
    for step in ("dense", "sparse"):
        trio = [
            ours(f"{step}, {kind}", function, step=step)
            for kind, function in [
                ("logged", "logged"),
                ("in memory", "unlogged"),
                ("disk", "disk_write"),
            ]
        ]
        contenders += trio
        targets.append(Ratio(trio[0].label, (trio[1].label, trio[2].label), at_most=1.15))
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


CONTESTS = {
    contest.__name__: contest
    for contest in (
        dense,
        sparse,
        dlrm,
        round_trips,
        commits,
        log,
        plain_loop,
        kernels,
        small,
        workers,
        memory,
    )
}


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
    names = [*CONTESTS, *TABLES]
    parser.add_argument("contests", nargs="*", help=f"of {', '.join(names)} [all]")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="PATTERN", help="'ours|dlrm' needs no peers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")
    flags = parser.parse_args()
    if not set(flags.contests) <= set(names) or flags.rounds < 1:
        parser.error(f"give at least 1 round, and contests of {', '.join(names)}")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{CORES} cores of {processor[1] if processor else platform.machine()}"
    print(machine)
    chosen = flags.contests or names
    results = {name: run(name, flags) for name in CONTESTS if name in chosen}
    tables = {name: print_table(name) for name in TABLES if name in chosen}
    if flags.json:
        report = {"machine": machine, "contests": results, "tables": tables}
        flags.json.write_text(json.dumps(report, indent=1))
    failed = [label for one in results.values() for label in one["did_not_run"]]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
