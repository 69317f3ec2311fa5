"""What the step log, a checkpoint and a recovery cost, beside plain writes to the same disk.

Usage: durability.py [FOLDER]. Each figure is the median of rounds in which the rivals take turns.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import paramd

ROUNDS = 7
MIB = 2**20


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


def measure_log(client, folder, size, workers, count):
    gradient = {"w": np.ones(size // 4, np.float32)}

    def pushing(durability):
        recipe = {"optimizer": "adan", "dense": gradient, "durability": durability}
        jobs = [client.open_job(durability, **recipe) for _ in range(workers)]

        def work(job):
            for _ in range(count // workers):
                job.push(gradient)

        def run():
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(work, jobs))

        return run

    rivals = (pushing("checkpoint"), pushing("log"))
    times = medians(*rivals, lambda: append_and_sync(folder / "plain", size, count))
    without, logged, plain = (1e3 * taken / count for taken in times)
    print(
        f"{size // 1024:6} KiB, {workers} workers: {without:6.2f} ms a step without the log, "
        f"{logged:6.2f} with it ({logged / without:.1f} times); a plain synced write {plain:6.2f}"
    )
    for name in client.list_jobs():
        client.delete_job(name)


def measure_checkpoint(cluster, client, folder):
    gradient = {"w": np.ones(16 * MIB, np.float32)}
    job = client.open_job("j", optimizer="adan", dense=gradient, checkpoints={"keep": 1})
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


def main():
    with (
        tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name,
        paramd.LocalCluster(1, name) as cluster,
    ):
        client, folder = paramd.connect(cluster.address), Path(name)
        for size, workers, count in [(1024, 1, 400), (1024, 8, 400), (16 * MIB, 1, 8)]:
            measure_log(client, folder, size, workers, count)
        measure_checkpoint(cluster, client, folder)


if __name__ == "__main__":
    main()
