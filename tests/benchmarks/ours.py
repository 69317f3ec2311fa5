"""paramd as a contender: from Python, on one shard, async, with default flags."""

import contextlib
import json
import multiprocessing
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
from contest import timed
from workloads import BATCH_ROWS, DIM, PARAMETERS, batches, gradient, transformer_sizes

import paramd
from paramd.local_cluster import server_program


@contextlib.contextmanager
def connected(shards=1):
    with paramd.LocalCluster(shards) as cluster:
        yield cluster, paramd.connect(cluster.address)


def dense_stepper(client, sizes, **options):
    weights = {f"layer.{i}.weight": gradient(size) for i, size in enumerate(sizes)}
    gradients = {name: values.copy() for name, values in weights.items()}
    job = client.open_job("dense", optimizer="adan", dense=weights, **options)
    return lambda: job.push_pull(gradients, out=weights)


def sparse_stepper(client, rows, optimizer):
    job = client.open_job("sparse", optimizer=optimizer, tables={"t": {"dim": DIM}})
    filling = gradient(100_000, DIM)
    for first in range(0, rows, len(filling)):
        job.push(sparse={"t": (np.arange(first, first + len(filling)), filling)})
    drawn, gradients = batches(rows), gradient(BATCH_ROWS, DIM)

    def step():
        ids = next(drawn)
        job.lookup("t", ids)
        job.push(sparse={"t": (ids, gradients)})

    return step


def kernel(rule, threads, figure="ours_ms"):
    """`figure` may also be "peer_ms", the plain loop, or "speed", their ratio turn by turn."""
    program = server_program().resolve().with_name("cpu_benchmark")
    command = [program, f"--benchmark_filter=^{rule}/plain_loop/threads:{threads}/"]
    command.append("--benchmark_format=json")
    yield lambda: json.loads(subprocess.check_output(command))["benchmarks"][0][figure]


def dense(wire="float32", mixed=False):
    sizes = transformer_sizes(PARAMETERS) if mixed else [PARAMETERS]
    with connected() as (_, client):
        yield timed(dense_stepper(client, sizes, push_dtype=wire, pull_dtype=wire))


def sparse(rows, optimizer):
    with connected() as (_, client):
        yield timed(sparse_stepper(client, rows, optimizer), 25)


def small_call(kind):
    with connected() as (_, client):
        gradients, weights = {"w": gradient(256)}, {"w": gradient(256)}
        job = client.open_job("small", optimizer="adan", dense=gradients)
        calls = {
            # Its request is empty, and its answer is one name.
            "empty": client.list_jobs,
            "push": lambda: job.push(gradients),
            "push_pull": lambda: job.push_pull(gradients, out=weights),
            "rate": job.learning_rate,
        }
        yield timed(calls[kind], 1000)


def _work(address, size, stop, steps, index):
    step = dense_stepper(paramd.connect(address), [size])
    while not stop.is_set():
        step()
        steps[index] += 1


@contextlib.contextmanager
def loaded(address, workers, size):
    """Processes that push and pull without a pause. Yields their counts of steps."""
    context = multiprocessing.get_context("forkserver")
    stop, steps = context.Event(), context.RawArray("q", workers)
    processes = [
        context.Process(target=_work, args=(address, size, stop, steps, index), daemon=True)
        for index in range(workers)
    ]
    for process in processes:
        process.start()
    try:
        while min(steps) < 2:
            assert all(process.is_alive() for process in processes)
            time.sleep(0.05)
        yield steps
    finally:
        stop.set()
        for process in processes:
            process.join()


def rate_beside_load():
    """The 99th percentile, in ms."""
    with connected() as (cluster, client):

        def measure():
            times = []
            with loaded(cluster.address, 1, PARAMETERS), client.open_job("dense") as job:
                for _ in range(1000):
                    time.sleep(0.001)
                    began = time.perf_counter()
                    job.learning_rate()
                    times.append(time.perf_counter() - began)
            return 1000 * statistics.quantiles(times, n=100)[98]

        yield measure


def crowd(workers, size):
    """The ms from one step to the next, whoever pushed it."""
    with connected() as (cluster, _):

        def measure():
            with loaded(cluster.address, workers, size) as steps:
                began, before = time.perf_counter(), sum(steps)
                time.sleep(2)
                return 1000 * (time.perf_counter() - began) / (sum(steps) - before)

        yield measure


def _mebibytes(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def peak_memory():
    """In MiB, under the dense step."""
    with connected() as (cluster, client):
        run = timed(dense_stepper(client, [PARAMETERS]))

        def measure():
            run()
            return _mebibytes(cluster.pids[0], "VmHWM")

        yield measure


def memory_growth(steps):
    """The MiB that are resident after so many more steps of a 1 MiB model, beyond those before."""
    with connected() as (cluster, client):
        step = dense_stepper(client, [2**18])

        def measure():
            before = _mebibytes(cluster.pids[0], "VmRSS")
            for _ in range(steps):
                step()
            return _mebibytes(cluster.pids[0], "VmRSS") - before

        yield measure
