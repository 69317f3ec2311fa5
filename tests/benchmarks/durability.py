"""What the step log, a checkpoint and a recovery cost, beside plain writes to the same disk.

Usage: durability.py [FOLDER]. Each figure is the median of rounds in which the rivals take turns.
"""

import contextlib
import itertools
import mmap
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import paramd

ROUNDS = 9
MIB = 2**20
CORES = sorted(os.sched_getaffinity(0))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*rivals):
    rounds = [[seconds(rival) for rival in rivals] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def append_and_sync(path, size, count):
    piece = bytes(min(size, MIB))
    with path.open("wb", buffering=0) as file:
        for _ in range(count):
            for _ in range(size // len(piece)):
                file.write(piece)
            os.fsync(file.fileno())
    path.unlink()


def write_direct(path, size, count):
    """Overwrites the file if it exists, as a log does with a spent segment."""
    size = max(size, mmap.PAGESIZE)
    data = mmap.mmap(-1, size)
    data.write(os.urandom(size))
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)

    def run():
        for _ in range(count):
            os.write(file, data)
            os.fdatasync(file)

    return file, run


def dense(size, **options):
    gradient = {"w": np.random.default_rng(0).standard_normal(size // 4, np.float32)}
    wire_bytes = size // 2 if options else size
    return {"dense": gradient, **options}, lambda job: job.push(gradient), wire_bytes


def sparse(rows, dim=64):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((rows, dim), np.float32)
    batches = itertools.cycle(np.split(rng.permutation(16 * rows), 16))

    def push(job):
        job.push(sparse={"t": (next(batches), values)})

    return {"tables": {"t": {"dim": dim}}}, push, values.nbytes + 8 * rows


def measure_log(client, folder, title, workload, workers, count):
    recipe, push, size = workload
    jobs = {
        durability: [
            client.open_job(durability, optimizer="adan", durability=durability, **recipe)
            for _ in range(workers)
        ]
        for durability in ("checkpoint", "log")
    }

    def pushing(durability):
        def work(job):
            for _ in range(count // workers):
                push(job)

        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, jobs[durability]))

    pushing("checkpoint")
    # The fourth segment is the first to overwrite a spent one.
    for phase in ("new files", None, None, "spent files"):
        file, direct = write_direct(folder / "direct", size, count)
        times = medians(partial(pushing, "checkpoint"), partial(pushing, "log"), direct)
        os.close(file)
        jobs["log"][0].checkpoint()
        without, logged, written = (1e3 * taken / count for taken in times)
        if phase:
            print(
                f"{title}, {workers} workers, {phase}: {without:.2f} ms a step without the log, "
                f"{written:.2f} a direct synced write, {logged:.2f} with the log: "
                f"{logged / max(without, written):.2f} times the larger"
            )
    (folder / "direct").unlink()
    for name in client.list_jobs():
        client.delete_job(name)


def measure_checkpoint(cluster, client, folder):
    gradient = {"w": np.ones(16 * MIB, np.float32)}
    job = client.open_job(
        "j", optimizer="adan", dense=gradient, checkpoints={"keep": 1}, durability="checkpoint"
    )
    job.push(gradient)
    size = job.checkpoint().bytes
    step_times = []

    def save():
        job.report_metric(0)  # An unchanged job would not be written again.
        job.checkpoint()

    def recover():
        cluster.restart()
        job.learning_rate()

    def step_while_saving():
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(save)
            while not saving.done():
                step_times.append(seconds(lambda: job.push(gradient)))

    saved, plain = medians(save, lambda: append_and_sync(folder / "plain", size, 1))
    step, _ = medians(lambda: job.push(gradient), step_while_saving)
    [recovered] = medians(recover)
    print(
        f"a checkpoint of {size / MIB:.0f} MiB: {saved:.2f} s, {saved / plain:.1f} times a plain "
        f"synced write ({plain:.2f} s)\n"
        f"a step: {1e3 * step:.0f} ms alone; during a checkpoint {1e3 * np.median(step_times):.0f} "
        f"ms, and {1e3 * max(step_times):.0f} at worst\n"
        f"from the kill to the first answer: {recovered:.2f} s"
    )


def measure_replay(cluster, client):
    """Kills the shard at random moments while it trains a large table of narrow rows."""
    client.delete_job("j")
    rng = np.random.default_rng(0)
    job = client.open_job("j", optimizer="adagrad", tables={"t": {"dim": 4}})
    values, restarts = np.ones((4096, 4), np.float32), []
    for _ in range(ROUNDS):
        until = time.monotonic() + rng.uniform(10, 25)
        while time.monotonic() < until:
            job.push(sparse={"t": (rng.integers(0, 5_000_000, len(values)), values)})
        restarts.append(seconds(lambda: (cluster.restart(), job.learning_rate())))
    print(
        f"{job.describe().tables['t'].rows} narrow rows, {job.step} steps: a restart takes "
        f"{statistics.median(restarts):.1f} s, and {max(restarts):.1f} at worst"
    )


@contextlib.contextmanager
def lone_shard(parent, cores_apart):
    """With `cores_apart` the shard and the worker do not take each other's cores."""
    half = len(CORES) // 2
    with tempfile.TemporaryDirectory(dir=parent) as name:
        os.sched_setaffinity(0, CORES[:half] if cores_apart else CORES)
        with paramd.LocalCluster(1, name) as cluster:
            for thread in Path("/proc/self/task").iterdir():
                os.sched_setaffinity(int(thread.name), CORES[half:] if cores_apart else CORES)
            yield cluster, paramd.connect(cluster.address), Path(name)


def main():
    parent = sys.argv[1] if sys.argv[1:] else None
    for cores_apart in (True, False):
        print("On cores of their own:" if cores_apart else "On the same cores:")
        with lone_shard(parent, cores_apart) as (cluster, client, folder):
            measure_log(client, folder, "16 MiB", dense(16 * MIB), 1, 8)
            measure_log(client, folder, "16,384 rows", sparse(16_384), 1, 16)
            if cores_apart:
                continue
            narrow = dense(16 * MIB, push_dtype="bfloat16")
            measure_log(client, folder, "8 MiB of bfloat16", narrow, 1, 8)
            for workers in (1, 8):
                measure_log(client, folder, "1 KiB", dense(1024), workers, 400)
            measure_checkpoint(cluster, client, folder)
            measure_replay(cluster, client)


if __name__ == "__main__":
    main()
