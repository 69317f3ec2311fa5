"""Trains a small language model on 4 workers behind relays, in each way of sharing their work."""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import language_model
import torch
from relay import Relay

import paramd
import paramd.torch

WORKERS, RATE, WARMUP = 4, 3e-3, 64
STREAMING = {"inner_steps": 64, "fragments": 4, "overlap": 1, "compression": "int4"}
MODES = {
    "data-parallel": {},
    "DiLoCo, 64 steps": {"inner_steps": 64},
    "streaming with int4, 64 steps": STREAMING,
    "DiLoCo, 16 steps": {"inner_steps": 16},
    "top-k, 16 steps": {"inner_steps": 16, "compression": "topk"},
}
# For what is timed, a step is made to last as long as on a worker with a processor to itself.
STEP_SECONDS, ROUND_TRIP = 0.05, 0.04


@dataclass(frozen=True)
class Run:
    options: dict
    steps: int
    seed: int = 0
    step_seconds: float = 0
    round_trip: float = 0
    bits_per_second: float = float("inf")
    kill_at_rounds: tuple = ()
    # Workers then go on until the job has had `steps`, however many they take themselves.
    ends_by_rounds: bool = False


@dataclass
class Outcome:
    loss: float = 0
    first_bytes: int = 0
    """For each worker, both ways, until training began."""
    bytes: int = 0
    seconds: float = 0
    steps: list = field(default_factory=list)


def optimizers(run, model, place):
    if "inner_steps" not in run.options:
        optimizer = paramd.torch.AdamW(model.named_parameters(), RATE, **place)
        return optimizer, optimizer
    inner = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    return inner, paramd.torch.DiLoCo(model, inner, **run.options, **place)


def work(run, address, rank, steps, barrier):
    model = language_model.Model(run.seed)
    place = {"address": address, "job": "lm", "rank": rank, "world_size": WORKERS}
    optimizer, shared = optimizers(run, model, place)
    batches = language_model.batches(run.seed, rank)
    if barrier is not None:
        # Between the two, the first bytes are counted.
        barrier.wait()
        barrier.wait()
    for step, batch in enumerate(batches):
        if (shared.rounds * shared.inner_steps if run.ends_by_rounds else step) >= run.steps:
            break
        share = 1 if run.ends_by_rounds else min((step + 1) / WARMUP, 2 - 2 * step / run.steps, 1)
        for group in optimizer.param_groups:
            group["lr"] = RATE * share
        due = time.monotonic() + run.step_seconds
        optimizer.zero_grad()
        model(batch).backward()
        time.sleep(max(due - time.monotonic(), 0))
        optimizer.step()
        steps[rank] += 1
    shared.close()


def train(run):
    # As a launcher that keeps Python and the data loaded would start a worker.
    processes = multiprocessing.get_context("forkserver")
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    processes.set_forkserver_preload(["slow_links", "torch._dynamo"])
    steps, barrier = processes.RawArray("q", WORKERS), processes.Barrier(WORKERS + 1, timeout=300)
    with paramd.LocalCluster() as cluster, contextlib.ExitStack() as stack:
        relays = [
            stack.enter_context(
                contextlib.closing(Relay(cluster.address, run.round_trip / 2, run.bits_per_second))
            )
            for _ in range(WORKERS)
        ]

        def start(rank, barrier=None):
            arguments = run, relays[rank].address, rank, steps, barrier
            worker = processes.Process(target=work, args=arguments, daemon=True)
            worker.start()
            return worker

        def moved():
            return sum(relay.bytes for relay in relays) // WORKERS

        workers = [start(rank, barrier) for rank in range(WORKERS)]
        barrier.wait()
        outcome = Outcome(first_bytes=moved())
        barrier.wait()
        began = time.monotonic()
        job = paramd.connect(cluster.address).open_job("lm", role="observer")
        for number, rounds in enumerate(run.kill_at_rounds):
            job.wait_for_step(rounds * run.options["fragments"])
            workers[number % WORKERS].kill()
            workers[number % WORKERS] = start(number % WORKERS)
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
        outcome.seconds, outcome.steps = time.monotonic() - began, list(steps)
        outcome.bytes = moved() - outcome.first_bytes
        paramd.torch.load_weights(model := language_model.Model(run.seed), job)
        outcome.loss = language_model.held_out_loss(model)
    return outcome


def compare_modes(flags):
    results = {}
    print(
        "| mode | held-out loss | by seed | MB for a worker | MB to start |\n|---|---|---|---|---|"
    )
    for name, options in MODES.items():
        if flags.only not in name:
            continue
        runs = [train(Run(options, flags.steps, seed)) for seed in range(flags.seeds)]
        losses = [one.loss for one in runs]
        moved, first = (statistics.mean(vars(r)[k] for r in runs) for k in ("bytes", "first_bytes"))
        results[name] = {"losses": losses, "bytes": moved, "first_bytes": first}
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        row = (
            name,
            f"{statistics.mean(losses):.4f}",
            each,
            f"{moved / 1e6:.3f}",
            f"{first / 1e6:.3f}",
        )
        print("|", " | ".join(row), "|", flush=True)
    return results


def slow_link_run(options, rounds):
    """On a link over which the whole model's way there and back takes as long as a round."""
    size = 32 * sum(p.numel() for p in language_model.Model(0).parameters())
    rate = 2 * size / (64 * STEP_SECONDS - ROUND_TRIP)
    return Run(options, 64 * rounds, 0, STEP_SECONDS, ROUND_TRIP, rate)


def computing_shares():
    shares = {}
    for name, options in [
        ("DiLoCo", {"inner_steps": 64}),
        ("streaming", STREAMING | {"overlap": 8, "compression": None}),
        ("streaming with int4", STREAMING | {"overlap": 8}),
    ]:
        run = slow_link_run(options, rounds=6)
        shares[name] = run.steps * STEP_SECONDS / train(run).seconds
        print(f"{name} computes {shares[name]:.1%} of the time", flush=True)
    print(f"at {run.bits_per_second / 1e6:.2f} Mbit/s")
    return shares


def useful_share_with_kills():
    """A killed worker counts as losing a whole round, which is the most that it can."""
    options = STREAMING | {"overlap": 8, "mode": {"quorum": WORKERS - 1, "grace": 0.1}}
    calm = replace(slow_link_run(options, rounds=15), ends_by_rounds=True)
    rates = []
    for run in (calm, replace(calm, kill_at_rounds=(2, 7, 12))):
        outcome = train(run)
        rates.append((sum(outcome.steps) - 64 * len(run.kill_at_rounds)) / outcome.seconds)
        print(f"{len(run.kill_at_rounds)} kills: {rates[-1]:.1f} useful steps a second, {outcome}")
    print(f"with kills, {rates[1] / rates[0]:.1%} of the useful steps", flush=True)
    return rates[1] / rates[0]


def main():
    parts = {"modes": lambda: compare_modes(flags), "computing": computing_shares}
    parts["kills"] = useful_share_with_kills
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--steps", type=int, default=2048, help="for each worker")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the modes with this in their names")
    parser.add_argument("--json", type=Path, help="for plot_slow_links.py")
    flags = parser.parse_args()
    results = {name: parts[name]() for name in flags.parts or parts}
    if flags.json:
        flags.json.write_text(json.dumps(results))


torch.set_num_threads(1)
language_model.text()
if __name__ == "__main__":
    main()
