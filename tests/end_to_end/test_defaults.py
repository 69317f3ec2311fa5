"""What a user gets who sets nothing."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support.common import eventually, reserved_address, serving

import paramd

# Above the 30 s that a shard has to be reached at all.
OUTAGE_SECONDS = 40


def test_a_worker_and_every_acknowledged_step_outlive_a_killed_server(tmp_path, caplog):
    bare = {key: value for key, value in os.environ.items() if not key.startswith("PARAMD_")}
    results = []

    def train(job):
        """Goes on for 20 steps after the server is back. Each takes 1 from every weight."""
        while len(results) < last_step:
            results.append(job.push({"w": np.ones(3)}, {"t": ([len(results)], [[1.0]])}))

    last_step = np.inf
    with reserved_address() as address, ThreadPoolExecutor() as pool:
        with serving("--listen", address, cwd=tmp_path, env=bare):
            job = paramd.connect(address).open_job(
                "j",
                optimizer={"type": "sgd", "lr": 1},
                dense={"w": np.zeros(3)},
                tables={"t": {"dim": 1, "init": "zeros"}},
            )
            training = pool.submit(train, job)
            eventually(lambda: len(results) >= 100 or training.done())
        with job:
            time.sleep(OUTAGE_SECONDS)
            last_step = len(results) + 20
            assert not training.done()
            assert address in caplog.text
            with serving("--listen", address, cwd=tmp_path, env=bare):
                training.result(60)
                assert [result.step for result in results] == list(range(1, last_step + 1))
                assert not any(result.steps_lost for result in results)
                assert job.pull()["w"].tolist() == [-last_step] * 3
                assert (job.lookup("t", range(last_step)) == -1).all()
    assert "the wait is over" in caplog.text
    assert (tmp_path / "paramd-data/jobs/j/job.json").exists()
