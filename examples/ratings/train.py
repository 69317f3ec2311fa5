"""Trains a rating model with Adan, AdaBound and QHM, through real servers and worker processes."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Any

import model
import numpy as np

import paramd

BATCH = 256
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "Adan": {"type": "adan", "lr": 5e-3, "weight_decay": 0.02},
    "AdaBound": {"type": "adabound", "lr": 5e-3, "final_lr": 1.0},
    "QHM": {"type": "qhm", "lr": 0.3, "momentum": 0.9, "nu": 0.7},
}


def work(address: str, job_name: str, rank: int, train: model.Ratings, steps: int) -> float:
    """One worker's training loop. Returns the seconds that it took after its first step."""
    rng = np.random.default_rng(rank)
    with paramd.connect(address).open_job(job_name, rank=rank, step_timeout=60) as job:
        weights = job.pull()
        for step in range(steps):
            if step == 1:
                began = time.perf_counter()
            batch = train[rng.integers(len(train), size=BATCH)]
            dense, by_table = model.gradients(weights, job.lookup(batch.ids), batch)
            sparse = {table: (batch.ids[table], rows) for table, rows in by_table.items()}
            job.push_pull(dense, sparse, out=weights)
    return time.perf_counter() - began


def error_of(job: paramd.Job, ratings: model.Ratings) -> float:
    errors = model.forward(job.pull(), job.lookup(ratings.ids), ratings)[2]
    return float(np.sqrt(np.mean(errors**2)))


def show_progress(
    job: paramd.Job, workers: list[Future[float]], steps: int, test: model.Ratings
) -> None:
    while wait(workers, timeout=1).not_done:
        print(
            f"  step {job.step:5} of {steps}  rate {job.learning_rate():.5f}"
            f"  held-out error {error_of(job, test):.4f}",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of the rows"
    )
    flags = parser.parse_args()
    if min(flags.shards, flags.workers) < 1 or flags.steps < 2:
        parser.error("give at least 1 shard, 1 worker and 2 steps")

    train, test = model.load()
    print(f"InstEval (ETH Zurich, from lme4): {len(train):,} ratings, and {len(test):,} held out")
    baseline = float(np.sqrt(np.mean((test.stars - train.stars.mean()) ** 2)))
    results = {}
    # The matrices are small, so more threads would only take cores from the other processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with (
        tempfile.TemporaryDirectory(prefix="paramd-demo-") as data_dir,
        paramd.LocalCluster(flags.shards, data_dir) as cluster,
        ProcessPoolExecutor(flags.workers, multiprocessing.get_context("spawn")) as pool,
    ):
        client = paramd.connect(cluster.address)
        print(f"{flags.shards} shards; try: build/bin/paramd status --address {cluster.address}")
        instruction_set = client.describe_shards()[0].instruction_set
        for name, optimizer in OPTIMIZERS.items():
            client.open_job(
                name,
                optimizer=optimizer,
                schedule={"type": "cosine_decay", "decay_steps": flags.steps},
                dense=model.initial_weights(train),
                tables={key: table | {"dtype": flags.dtype} for key, table in model.TABLES.items()},
                mode={"type": "sync", "workers": flags.workers},
            ).close()
            evaluator = client.open_job(name, role="observer")
            durability = evaluator.describe().config["durability"]
            print(f"{name}, {flags.workers} workers in sync, durability {durability!r}")
            workers = [
                pool.submit(work, cluster.address, name, rank, train, flags.steps)
                for rank in range(flags.workers)
            ]
            show_progress(evaluator, workers, flags.steps, test)
            seconds = max(worker.result() for worker in workers)
            results[name] = error_of(evaluator, test), (flags.steps - 1) / seconds

    print(f"\n{'':18}{'held-out RMSE':>14}{'steps/s':>10}")
    print(f"{'predict the mean':18}{baseline:14.4f}")
    for name, (error, speed) in results.items():
        print(f"{name:18}{error:14.4f}{speed:10.0f}")
    print(f"\nThe servers computed with {instruction_set}.")
    return 0 if all(error < baseline for error, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
