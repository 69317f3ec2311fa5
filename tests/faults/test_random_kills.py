"""Shards and workers die at random, and the power fails."""

import random
import time

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.common import eventually
from support.crew import COUNTING, Crew

SHARDS = WORKERS = 3


@pytest.mark.parametrize(
    "mode", ["async", {"type": "sync", "workers": WORKERS}], ids=["async", "sync"]
)
def test_no_acknowledged_step_is_lost_or_doubled(disk, stored, tmp_path, soak, mode):
    draw = random.Random(str(mode))
    cluster, client = stored(SHARDS, timeout=60)
    options = {"mode": mode, "checkpoints": {"every_steps": 25, "keep": 2}}
    client.open_job("j", **COUNTING, **options).close()
    observer = client.open_job("j", role="observer")

    with Crew(cluster.address, tmp_path, lease=2) as crew:
        for rank in range(WORKERS):
            crew.start(rank)
        for _ in range(200 if soak else 12):
            # Mostly in the middle of training, but also in the middle of a recovery.
            if draw.random() < 0.75:
                observer.wait_for_step(observer.step + draw.randint(1, 10), timeout=60)
            time.sleep(draw.uniform(0, 0.05))
            victim = draw.choice(["worker", "shard", "shard", "power"])
            if victim == "worker":
                crew.start(draw.randrange(WORKERS))
            elif victim == "shard":
                cluster.restart(*draw.sample(range(SHARDS), draw.randint(1, 2)))
            else:
                cluster.kill()
                disk.lose_power(draw)
                cluster.restart()
        seen = len(crew.acknowledged())
        eventually(lambda: len(crew.acknowledged()) > seen + 10, 60)
        for rank in range(WORKERS):
            crew.kill(rank)

    last = observer.checkpoint("last")
    state = load_file(client.export("j", tmp_path / "export", checkpoint="last").files[0])
    rows = dict(zip(state["pushes.ids"].tolist(), state["pushes.rows"][:, 0], strict=True))
    for push in crew.acknowledged():
        assert push.steps_lost == 0
        assert rows[push.row] == np.float32(1 / max(push.workers, 1))
    assert sum(map(float, rows.values())) == pytest.approx(last.step, abs=0.01)
    assert (state["w"] == last.step).all()
    assert [one.damage for one in client.list_checkpoints("j") if one.damage] == []
    print(f"{last.step} steps, {len(crew.acknowledged())} acknowledged pushes")


def test_a_published_checkpoint_survives_a_loss_of_power(disk, stored):
    cluster, client = stored(SHARDS)
    job = client.open_job("j", **COUNTING)
    job.push(sparse={"pushes": ([1], [[-1]])})
    job.checkpoint()
    cluster.kill()
    (disk.path / "unsynced").write_text("The simulation must lose this.")
    disk.lose_power(random.Random(0))
    assert not (disk.path / "unsynced").exists()
    cluster.restart()
    assert job.lookup("pushes", [1]) == 1
