"""How far a follower is behind a sparse load, and what it costs the shard that it follows.

Two like shards with data folders take turns at the same steps, and one of them is followed.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from usage import cpu_seconds

import paramd

DIM = 64
IDS_PER_STEP = 4096
READ_PAUSE = 0.01


def draw_ids(rng, rows, exponent, steps):
    """Zipf's law, cut off at the table's end. The exponent 0 makes them uniform."""
    chances = np.arange(1, rows + 1, dtype=np.float64) ** -exponent
    return rng.choice(rows, (steps, IDS_PER_STEP), p=chances / chances.sum())


def filled_job(cluster, rows):
    client = paramd.connect(cluster.address)
    job = client.open_job("j", optimizer="adagrad", tables={"t": {"dim": DIM}})
    for ids in np.array_split(np.arange(rows), rows // 50_000 + 1):
        job.push(sparse={"t": (ids, np.ones((len(ids), DIM), np.float32))})
    job.checkpoint()
    return job


def train(job, batches, gradient):
    """Returns each step's number, and when it was acknowledged."""
    steps = []
    for ids, following in zip(batches, np.roll(batches, -1, axis=0), strict=True):
        result, _ = job.push_lookup(sparse={"t": (ids, gradient)}, lookup={"t": following})
        steps.append((result.step, time.monotonic()))
    return np.array(steps).T


def read_until(served, last_step, stop):
    """Returns the step of each lookup's answer, and when that came."""
    answers = []
    while served.step_read != last_step and not stop.wait(READ_PAUSE):
        served.lookup("t", np.arange(64))
        answers.append((served.step_read, time.monotonic()))
    return np.array(answers).T


def lags_of_round(job, served, batches, gradient):
    """For each step, from its acknowledgement to the first answer that has it."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_until, served, job.step + len(batches), stop)
        try:
            steps, acknowledged = train(job, batches, gradient)
            shown, answered = reading.result(120)
        finally:
            stop.set()
    lags = answered[np.searchsorted(shown, steps)] - acknowledged
    return lags, acknowledged[-1] - acknowledged[0]


def measure(flags, title, exponent):
    rng = np.random.default_rng(0)
    gradient = rng.standard_normal((IDS_PER_STEP, DIM), np.float32)
    with contextlib.ExitStack() as stack:

        def start(*more):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=flags.folder))
            return stack.enter_context(paramd.LocalCluster(1, folder, flags=more))

        alone, followed = start(), start()
        alone_job, followed_job = (filled_job(one, flags.rows) for one in (alone, followed))
        interval = [f"--follow-interval={flags.interval}"] if flags.interval else []
        follower = start(f"--follow={followed.address}", *interval)
        served = paramd.connect(follower.address).open_job("j")

        # Whatever a shard does between its rounds counts too.
        pids = [one.pids[0] for one in (alone, followed, follower)]
        before = np.array([cpu_seconds(pid) for pid in pids])
        rounds, seconds_alone = [], 0
        for _ in range(flags.rounds):
            batches = draw_ids(rng, flags.rows, exponent, flags.steps)
            _, acknowledged = train(alone_job, batches, gradient)
            seconds_alone += acknowledged[-1] - acknowledged[0]
            rounds.append(lags_of_round(followed_job, served, batches, gradient))
        used = np.array([cpu_seconds(pid) for pid in pids]) - before

    lags, seconds = zip(*rounds, strict=True)
    median, p99 = np.percentile(np.concatenate(lags), [50, 99])
    steps = flags.rounds * flags.steps
    without, beside, own = 1e3 * used / steps
    print(
        f"| {title} | {median:.2f} s | {p99:.2f} s "
        f"| {without:.2f} ms, {beside:.2f} ms ({beside / without - 1:+.0%}) "
        f"| {steps / seconds_alone:.0f}, {steps / sum(seconds):.0f} | {own:.2f} ms |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=2000, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--interval", type=float, help="the follower's --follow-interval")
    parser.add_argument("--folder", help="where the data folders go")
    flags = parser.parse_args()
    print(
        "| ids | median lag | p99 lag | the shard's CPU a step: alone, followed "
        "| steps a second: alone, followed | the follower's CPU a step |\n|---|---|---|---|---|---|"
    )
    measure(flags, "Zipf(1.05)", 1.05)
    measure(flags, "uniform", 0)


if __name__ == "__main__":
    main()
