"""A worker to kill. Each push adds 1 to all of `w`, and to a row that no other push touches.

Usage: counting_worker.py ADDRESS RANK FIRST_ID LEASE PAUSE. For each applied push it prints that
row's id, the step, the number of workers in the step, the steps lost, and the rate.
"""

import itertools
import os
import sys
import time

import numpy as np

import paramd


def main():
    address, rank, first_id, lease = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    parent = os.getppid()
    # Each path is one rank's.
    path = {"direct": rank % 3 < 2, "shared_memory": rank % 3 < 1}
    job = paramd.connect(address, timeout=60, **path).open_job("j", rank=rank, lease=float(lease))
    weights = job.pull()
    down = -np.ones_like(weights["w"])
    for row in itertools.takewhile(lambda _: os.getppid() == parent, itertools.count(first_id)):
        push = {"pushes": ([row], [[-1]])}
        result, rows = job.push_lookup({"w": down}, push, lookup={"pushes": [row]}, out=weights)
        if result.applied:
            assert (rows["pushes"][0, 0] > 0) == (result.lr > 0)
            line = f"{row} {result.step} {result.workers} {result.steps_lost} {result.lr}\n"
            os.write(sys.stdout.fileno(), line.encode())
        time.sleep(float(sys.argv[5]))


if __name__ == "__main__":
    main()
