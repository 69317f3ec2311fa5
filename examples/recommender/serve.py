"""Trains a table that is larger than its shards' memory, while a follower serves it.

A shard is killed midway. At the end the follower, an export and the job are compared row for row.
The clicks are made up: users and items have one of four tastes, and users like their own.
"""

import argparse
import sys
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import paramd

Ids: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]

SHARDS = 2
DIM = 128
BATCH = 2048
ITEMS = 500
REGULARS = 1000
TASTES = 4
MIB = 2**20


def clicks(rng: np.random.Generator, visitors: int) -> tuple[dict[str, Ids], Floats]:
    """Visitors come once, so they make the table grow."""
    users = rng.integers(0, REGULARS, BATCH)
    users[:visitors] = rng.integers(REGULARS, 2**63, visitors)
    items = rng.integers(0, ITEMS, BATCH)
    chance = np.where(users % TASTES == items % TASTES, 0.9, 0.1)
    return {"users": users, "items": items}, (rng.random(BATCH) < chance).astype(np.float32)


def predict(rows: dict[str, Floats]) -> Floats:
    chance: Floats = 0.5 + 0.5 * np.tanh((rows["users"] * rows["items"]).sum(axis=1) / 2)
    return chance


def train(job: paramd.Job, steps: range) -> None:
    for step in steps:
        ids, clicked = clicks(np.random.default_rng(step), visitors=BATCH // 2)
        rows = job.lookup(ids)
        error = (predict(rows) - clicked)[:, None]
        job.push(
            sparse={
                "users": (ids["users"], error * rows["items"]),
                "items": (ids["items"], error * rows["users"]),
            }
        )


def accuracy(served: paramd.Job) -> float:
    ids, clicked = clicks(np.random.default_rng(2**32), visitors=0)
    return float(np.mean((predict(served.lookup(ids)) > 0.5) == clicked))


def serve(served: paramd.Job, done: threading.Event) -> list[int | None]:
    """Stands for the serving machines, and returns the step of each answer."""
    steps = []
    while not done.wait(0.05):
        accuracy(served)
        steps.append(served.step_read)
    return steps


def by_id(batches: Iterable[tuple[Ids, Floats]]) -> tuple[Ids, Floats]:
    ids, rows = map(np.concatenate, zip(*batches, strict=True))
    order = ids.argsort()
    return ids[order], rows[order]


def compare(job: paramd.Job, served: paramd.Job, files: list[Path]) -> None:
    [exported] = map(safetensors.numpy.load_file, files)
    for table in ("users", "items"):
        ids, rows = by_id(job.scan_rows(table))
        copies = {
            "the follower": by_id(served.scan_rows(table)),
            "the export": by_id([(exported[f"{table}.ids"], exported[f"{table}.rows"])]),
        }
        for name, (other_ids, other_rows) in copies.items():
            if not (np.array_equal(ids, other_ids) and np.array_equal(rows, other_rows)):
                sys.exit(f"the job and {name} differ in {table}")
        print(f"the job, the follower and the export agree on {len(ids)} {table}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--memory", type=int, default=64, help="MiB for each server")
    flags = parser.parse_args()
    limit = [f"--memory-limit={flags.memory}MiB"]
    half = flags.steps // 2

    with (
        tempfile.TemporaryDirectory() as folder,
        paramd.LocalCluster(SHARDS, folder, flags=limit) as trainers,
        paramd.LocalCluster(1, folder, flags=[*limit, f"--follow={trainers.address}"]) as follower,
    ):
        client = paramd.connect(trainers.address)
        users = {"dim": DIM, "max_idle_steps": flags.steps * 3 // 4}
        job = client.open_job(
            "clicks",
            optimizer={"type": "adagrad", "lr": 0.02},
            tables={"users": users, "items": {"dim": DIM}},
        )
        reader = paramd.connect(follower.address)
        served = reader.open_job("clicks")
        print(f"step 0: the follower's rows predict {accuracy(served):.1%} of the clicks")

        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            answers = pool.submit(serve, reader.open_job("clicks"), done)
            try:
                train(job, range(half))
                trainers.kill(1)
                right = accuracy(served)
                print(f"shard 1 is down; step {served.step_read} is served: {right:.1%}")
                trainers.restart(1)
                train(job, range(half, flags.steps))
                served.wait_for_step(flags.steps)
            finally:
                done.set()
        right = accuracy(served)
        print(f"step {served.step_read}: the follower's rows predict {right:.1%} of the clicks")
        steps = answers.result()
        print(f"it gave {len(steps)} answers meanwhile, from {len(set(steps))} steps")

        table = job.describe().tables["users"]
        # Adagrad keeps a second float for each weight.
        size = table.rows * DIM * 2 * 4 / SHARDS / MIB
        print(f"users: {size:.0f} MiB on each shard of {flags.memory} MiB")
        compare(job, served, client.export("clicks", Path(folder) / "clicks.safetensors").files)


if __name__ == "__main__":
    main()
