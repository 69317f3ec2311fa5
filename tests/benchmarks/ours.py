"""paramd as a contender: from Python, on one shard, async, in memory, and over TCP unless said."""

import contextlib
import itertools
import json
import mmap
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time

import numpy as np
from contest import timed
from relay import relayed
from usage import cpu_seconds, mebibytes
from workloads import BATCH_ROWS, DIM, PARAMETERS, batches, gradient, transformer_sizes

import paramd
from paramd.local_cluster import server_program

PATHS = {"shared memory": {}, "tcp": {"shared_memory": False}, "grpc": {"direct": False}}


@contextlib.contextmanager
def connected(shards=1, path="tcp", folder=None):
    with paramd.LocalCluster(shards, folder) as cluster:
        yield cluster, paramd.connect(cluster.address, **PATHS[path])


def dense_stepper(client, sizes, **options):
    weights = {f"layer.{i}.weight": gradient(size) for i, size in enumerate(sizes)}
    gradients = {name: values.copy() for name, values in weights.items()}
    job = client.open_job("dense", optimizer="adan", dense=weights, **options)
    return lambda: job.push_pull(gradients, out=weights)


def sparse_stepper(client, rows, optimizer, **options):
    job = client.open_job("sparse", optimizer=optimizer, tables={"t": {"dim": DIM}}, **options)
    filling = gradient(100_000, DIM)
    for first in range(0, rows, len(filling)):
        job.push(sparse={"t": (np.arange(first, first + len(filling)), filling)})
    drawn, gradients = batches(rows), gradient(BATCH_ROWS, DIM)
    pairs = itertools.pairwise(drawn)

    def step():
        ids, next_ids = next(pairs)
        job.push_lookup(sparse={"t": (ids, gradients)}, lookup={"t": next_ids})

    return step


def program(name):
    return server_program().resolve().with_name(name)


def bare(step, name="bare_server"):
    """The yardstick, which sets itself up for each round."""
    yield lambda: json.loads(subprocess.check_output(program(name)))[step]


def kernel(rule, threads, figure="ours_ms"):
    """`figure` may also be "peer_ms", the plain loop, or "speed", their ratio turn by turn."""
    command = [
        program("cpu_benchmark"),
        f"--benchmark_filter=^{rule}/plain_loop/threads:{threads}/",
    ]
    command.append("--benchmark_format=json")
    yield lambda: json.loads(subprocess.check_output(command))["benchmarks"][0][figure]


def dense(wire="float32", mixed=False, path="tcp"):
    sizes = transformer_sizes(PARAMETERS) if mixed else [PARAMETERS]
    with connected(path=path) as (_, client):
        yield timed(dense_stepper(client, sizes, push_dtype=wire, pull_dtype=wire))


def sparse(rows, optimizer, path="tcp"):
    with connected(path=path) as (_, client):
        yield timed(sparse_stepper(client, rows, optimizer), 61)


def stepper(client, step):
    if step == "dense":
        return dense_stepper(client, [PARAMETERS]), 9
    return sparse_stepper(client, 10**6, "adam"), 25


def unlogged(step):
    with connected() as (_, client):
        yield timed(*stepper(client, step))


def logged(step):
    """Over spent segments, as a log is after its job's first checkpoints."""
    with tempfile.TemporaryDirectory() as folder, connected(folder=folder) as (_, client):
        run, job = timed(*stepper(client, step)), client.open_job(step)

        def measure():
            taken = run()
            job.checkpoint()
            os.sync()
            return taken

        for _ in range(2):
            measure()
        yield measure


def disk_write(step):
    """The step's push, past the page cache and synced, over a file that has been written."""
    size, count = (4 * PARAMETERS, 9) if step == "dense" else (BATCH_ROWS * (4 * DIM + 8), 25)
    data = mmap.mmap(-1, size)
    data.write(os.urandom(size))
    with tempfile.NamedTemporaryFile() as scratch:
        file = os.open(scratch.name, os.O_WRONLY | os.O_DIRECT)
        places = itertools.cycle(range(count + 1))
        yield timed(lambda: (os.pwrite(file, data, next(places) * size), os.fdatasync(file)), count)


def commit(shards, touched=1, workers=16):
    """The microseconds of shard 0's CPU for a push of 4 bytes to each of so many shards."""
    with paramd.LocalCluster(shards) as cluster:
        command = [server_program(), "bench", f"--address={cluster.address}", "--json"]
        command += [f"--workers={workers}", f"--dense={4 * touched}", f"--tensors={touched}"]

        def measure():
            before = cpu_seconds(cluster.pids[0])
            report = json.loads(subprocess.check_output([*command, "--push-only", "--seconds=2"]))
            return 1e6 * (cpu_seconds(cluster.pids[0]) - before) / report["pushes"]

        yield measure


def round_trips(size, shards=1, milliseconds=100):
    """How many a push and pull waits for: what one of so many ms adds, in such trips."""
    with paramd.LocalCluster(shards) as cluster, relayed(cluster, milliseconds) as link:
        run = timed(dense_stepper(link.client, [size // 4]), 3)
        yield lambda: link.round_trips(run)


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


def peak_memory():
    """In MiB, under the dense step."""
    with connected() as (cluster, client):
        run = timed(dense_stepper(client, [PARAMETERS]))

        def measure():
            run()
            return mebibytes(cluster.pids[0], "VmHWM")

        yield measure


def memory_growth(steps):
    """The MiB that are resident after so many more steps of a 1 MiB model, beyond those before."""
    with connected() as (cluster, client):
        step = dense_stepper(client, [2**18])

        def measure():
            before = mebibytes(cluster.pids[0], "VmRSS")
            for _ in range(steps):
                step()
            return mebibytes(cluster.pids[0], "VmRSS") - before

        yield measure
