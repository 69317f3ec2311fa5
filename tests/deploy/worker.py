"""Usage: worker.py JOB STEP. Trains until the job is at that step, and checks every weight.

Each push adds 1 to all of `w`, and to the row of its step. It prints each step, and its time.
SIGTERM makes it check and end early.
"""

import signal
import sys
import threading
import time

import numpy as np

import paramd

name, last_step = sys.argv[1], int(sys.argv[2])
job = paramd.connect().open_job(
    name,
    optimizer={"type": "sgd", "lr": 1},
    dense={"w": np.zeros(300_000)},
    tables={"steps": {"dim": 1, "init": "zeros"}},
    rank=0,
)
weights, step = job.pull(), job.step
print("resumed", step, flush=True)
stopped = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopped.set())
while step < last_step and not stopped.is_set():
    down = -np.ones_like(weights["w"])
    result = job.push_pull({"w": down}, {"steps": ([step], [[-1]])}, out=weights)
    assert (result.step, result.steps_lost) == (step + 1, 0), result
    step += 1
    print("step", step, time.monotonic(), flush=True)
    time.sleep(0.05)
assert (weights["w"] == step).all()
assert job.lookup("steps", np.arange(step + 1)).ravel().tolist() == [1] * step + [0]
