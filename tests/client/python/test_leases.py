"""One thread renews the leases of all of a process's jobs."""

import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support.common import eventually, frozen

import paramd

JOB = {"optimizer": "sgd", "dense": {"w": [0.0]}}


def threads(pid):
    return list(Path(f"/proc/{pid}/task").iterdir())


def switches(task):
    return re.findall(r"ctxt_switches:\s*(\d+)", (task / "status").read_text())


def renewers(pid):
    return [task for task in threads(pid) if (task / "comm").read_text() == "paramd-periodic\n"]


def test_threads_grow_neither_with_jobs_nor_with_clients():
    with paramd.LocalCluster() as cluster:
        jobs = [paramd.connect(cluster.address).open_job("first", **JOB)]
        before = len(threads(os.getpid()))
        jobs += [paramd.connect(cluster.address).open_job(f"j{i}", **JOB) for i in range(200)]
        time.sleep(1.5)  # Each has renewed by now.
        # gRPC may add a few to its pools.
        assert len(threads(os.getpid())) < before + 20
        assert len(renewers(os.getpid())) == 1
        for job in jobs:
            job.close()


def test_a_frozen_server_delays_no_renewal_elsewhere():
    with paramd.LocalCluster() as silent, paramd.LocalCluster() as healthy:
        client = paramd.connect(healthy.address)
        with (
            paramd.connect(silent.address).open_job("j", **JOB, lease=60),
            client.open_job("j", **JOB, lease=2),
            frozen(silent.pids[0]),
        ):
            end = time.monotonic() + 5
            while time.monotonic() < end:
                assert len(client.describe_job("j").workers) == 1
                time.sleep(0.1)


def test_the_renewer_sleeps_once_all_jobs_are_closed():
    script = """
        import sys, paramd
        with paramd.LocalCluster() as cluster:
            paramd.connect(cluster.address).open_job("j", lease=0.2, optimizer="sgd").close()
            print(flush=True)
            sys.stdin.read()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        eventually(lambda: renewers(process.pid))
        (renewer,) = renewers(process.pid)

        def is_asleep():
            before = switches(renewer)
            time.sleep(1.5)
            return switches(renewer) == before

        eventually(is_asleep)
