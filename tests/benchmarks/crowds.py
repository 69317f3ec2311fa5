"""What many waiting workers, and many idle jobs, cost one shard.

    .venv/bin/python tests/benchmarks/crowds.py [sync_workers] [idle_jobs]

PARAMD_SERVER names another server program.
"""

import asyncio
import contextlib
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import grpc
import numpy as np
from google.protobuf import message_factory
from support.stock_client import SERVICE
from usage import cpu_seconds, mebibytes, thread_count

import paramd

GRADIENT = np.ones(256, np.float32)
STEPS = 10
IDLE_SECONDS = 10
CALL_SECONDS = 120


class Worker:
    """Stock stubs on a connection of their own. A step pushes and pulls 1 KiB in one Write."""

    def __init__(self, address):
        self.channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        self.sequence = 0

    def _method(self, name, kind):
        method = SERVICE.methods_by_name[name]
        request = message_factory.GetMessageClass(method.input_type)
        response = message_factory.GetMessageClass(method.output_type)
        path = f"/{SERVICE.full_name}/{name}"
        return getattr(self.channel, kind)(
            path, request.SerializeToString, response.FromString
        ), request

    async def join(self, workers):
        spec = {
            "optimizer": {"type": "sgd", "lr": 1},
            "tensors": [{"name": "w", "shape": [GRADIENT.size]}],
            "mode": {"synchronous": {"workers": workers}},
        }
        call, request = self._method("OpenJob", "unary_unary")
        self.opened = await call(request(job="crowd", spec=spec), timeout=CALL_SECONDS)

    async def push(self):
        """Returns the call, once the shard has first answered."""
        self.sequence += 1
        write_id = {"worker_id": self.opened.worker_id, "sequence": self.sequence}
        header = {"job": "crowd", "cursor": self.opened.cursor, "id": write_id, "tensors": ["w"]}
        start, request = self._method("Write", "stream_stream")
        chunk = {"dense": [{"name": "w", "data": GRADIENT.tobytes()}]}
        message = request(header={**header, "pull": {}}, chunk=chunk, commit={})
        call = start([message], timeout=CALL_SECONDS)
        return call, await call.read()

    async def finish(self, call, answer):
        while not answer.HasField("result"):
            answer = await call.read()
        assert np.frombuffer(answer.weights.dense[0].data, "<f4")[0] == -self.sequence
        assert await call.code() == grpc.StatusCode.OK


async def _train(cluster, count):
    [pid] = cluster.pids
    workers = [Worker(cluster.address) for _ in range(count)]
    for worker in workers:
        await worker.join(count)
    threads = resident = 0

    async def step():
        nonlocal threads, resident
        pushes = await asyncio.gather(*(worker.push() for worker in workers[:-1]))
        # All but one now wait for the step to close.
        threads, resident = max(threads, thread_count(pid)), max(resident, mebibytes(pid))
        pushes.append(await workers[-1].push())
        await asyncio.gather(*(w.finish(*push) for w, push in zip(workers, pushes, strict=True)))

    await step()
    began, cpu = time.perf_counter(), cpu_seconds(pid)
    for _ in range(STEPS):
        await step()
    row = {
        "workers": count,
        "threads": threads,
        "resident MiB": resident,
        "ms of CPU a step": 1000 * (cpu_seconds(pid) - cpu) / STEPS,
        "ms a step": 1000 * (time.perf_counter() - began) / STEPS,
    }
    await asyncio.gather(*(worker.channel.close() for worker in workers))
    return row


def sync_workers():
    """The shard's threads, memory and CPU. The time of a step is mostly this one client's."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with asyncio.Runner() as runner:
        for count in (10, 100, 1000):
            with paramd.LocalCluster() as cluster:
                yield runner.run(_train(cluster, count))


def idle_jobs():
    """Threads, and percent of a core, while logged jobs rest and their workers renew leases."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        cluster = stack.enter_context(paramd.LocalCluster(1, folder))
        client, jobs = paramd.connect(cluster.address), []
        processes = {"server": cluster.pids[0], "client": os.getpid()}
        for count, workers in [(1, 1), (20, 20), (200, 200), (200, 0)]:
            while len(jobs) < count:
                recipe = {"optimizer": "sgd", "dense": {"w": GRADIENT}, "durability": "log"}
                jobs.append(stack.enter_context(client.open_job(f"job-{len(jobs)}", **recipe)))
                jobs[-1].push({"w": GRADIENT})
            for job in jobs[workers:]:
                job.close()
            time.sleep(1)
            before = {name: cpu_seconds(pid) for name, pid in processes.items()}
            time.sleep(IDLE_SECONDS)
            row = {"jobs": count, "workers": workers}
            for name, pid in processes.items():
                row[f"{name} threads"] = thread_count(pid)
                row[f"{name} % CPU"] = 100 * (cpu_seconds(pid) - before[name]) / IDLE_SECONDS
            yield row


TABLES = {table.__name__: table for table in (idle_jobs, sync_workers)}


def print_table(name):
    """Returns its rows."""
    print(f"\n{name}: {TABLES[name].__doc__}")
    rows = []
    for row in TABLES[name]():
        if not rows:
            print("".join(f"{heading:>18}" for heading in row))
        cells = (
            f"{cell:18.2f}" if isinstance(cell, float) else f"{cell:18}" for cell in row.values()
        )
        print("".join(cells), flush=True)
        rows.append(row)
    return rows


if __name__ == "__main__":
    for wanted in sys.argv[1:] or TABLES:
        print_table(wanted)
