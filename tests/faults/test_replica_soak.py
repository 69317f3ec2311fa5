"""Random faults of real nodes, their network and a real etcd, while workers push."""

import collections
import os
import random
import time

import numpy as np
import pytest
from support.common import BLOCK, eventually, frozen, run_paramd
from support.crew import COUNTING, Crew
from support.machines import Machines, needs_etcd
from support.own_network import in_own_network

import paramd

pytestmark = needs_etcd
WORKERS = 2
NODES = 4


class Nemesis:
    """Each method named in WEIGHTS is a fault, and returns once it has passed."""

    WEIGHTS = (
        ("kill", 24),
        ("kill_leader", 14),
        ("orderly_stop", 8),
        ("two_kills_in_a_row", 8),
        ("kill_all", 3),
        ("lost_disk", 8),
        ("resize", 8),
        ("drain", 4),
        ("kill_during_resize", 6),
        ("store_down", 5),
        ("frozen_leader", 3),
        ("cut_off", 3),
        ("two_way_split", 3),
        ("one_way_split", 3),
    )

    def __init__(self, machines, crew, replicas, seed):
        self._machines, self._crew, self._replicas = machines, crew, replicas
        self._random = random.Random(seed)
        self.counts = collections.Counter()

    def strike(self, fault=None):
        names, weights = zip(*self.WEIGHTS, strict=True)
        fault = fault or self._random.choices(names, weights)[0]
        getattr(self, fault)()
        self.counts[fault] += 1
        self.await_progress()

    def await_progress(self):
        # Each worker may still be told of one earlier push.
        before = self._crew.output_bytes()
        eventually(lambda: self._crew.output_bytes() > before + 40 * WORKERS, 90)

    def _node(self):
        return self._random.randrange(NODES)

    def _pause(self):
        time.sleep(self._random.uniform(0, 0.2))

    def _command(self, *words):
        done = run_paramd(*words, "--no-wait", "--address", self._machines.address, "--timeout", 30)
        assert done.returncode == 0, done.stderr

    def kill(self, node=None):
        node = self._node() if node is None else node
        self._machines.kill(node)
        self._pause()
        self._machines.start(node)

    def kill_leader(self):
        self.kill(self._machines.leader())

    def orderly_stop(self):
        self._machines.await_healed()
        node = self._node()
        self._machines.stop(node)
        self._machines.start(node)

    def two_kills_in_a_row(self):
        nodes = self._random.sample(range(NODES), 2)
        for act in (self._machines.kill, self._machines.start):
            for node in nodes:
                act(node)
                self._pause()

    def kill_all(self):
        for act in (self._machines.kill, self._machines.start):
            for node in range(NODES):
                act(node)

    def lost_disk(self):
        self._machines.await_healed()
        node = self._node()
        self._machines.lose_disk(node)
        self._machines.start(node)
        self.await_progress()
        self._machines.await_healed()

    def resize(self):
        size = self._machines.await_healed()["size"]
        others = [count for count in range(self._replicas, NODES + 1) if count != size]
        self._command("resize", self._random.choice(others))

    def drain(self):
        seen = self._machines.await_healed()
        if seen["size"] == self._replicas:
            self._command("resize", NODES)
        holders = [node["address"] for node in seen["nodes"] if node["state"] == "up"]
        self._command("drain", self._random.choice(holders))

    def kill_during_resize(self):
        self.resize()
        self._pause()
        self.kill()

    def store_down(self):
        self._machines.await_healed()
        self._machines.kill("store")
        self.await_progress()
        self.kill()
        self._machines.start_store()

    def _outlast(self, fault):
        """Others must take over while the fault lasts."""
        with fault:
            time.sleep(0.2)
            self.await_progress()

    def frozen_leader(self):
        self._machines.await_healed()
        self._outlast(frozen(self._machines.processes[self._machines.leader()].pid))

    def cut_off(self):
        self._machines.await_healed()
        self._outlast(self._machines.cut_off(self._node()))

    def two_way_split(self):
        self._machines.await_healed()
        self._outlast(self._machines.split(self._node()))

    def one_way_split(self):
        self._machines.await_healed()
        is_inward = self._random.random() < 0.5
        self._outlast(self._machines.split(self._node(), is_inward, not is_inward))


def check_acknowledgements(job, acknowledged):
    """Every acknowledged push is in the weights once, and no two were given the same step."""
    ids, rows = map(np.concatenate, zip(*job.scan_rows("pushes"), strict=True))
    assert (rows == 1).all()
    assert np.isin([push.row for push in acknowledged], ids).all()
    # A worker that was killed may not have heard of its last push.
    assert len(ids) - len(acknowledged) <= WORKERS
    assert (job.pull()["w"] == len(ids)).all()
    assert job.describe().step == len(ids)
    assert len({push.step for push in acknowledged}) == len(acknowledged)
    assert not any(push.steps_lost for push in acknowledged)


@pytest.mark.parametrize(("replicas", "share"), [(2, 0.7), (3, 0.3)])
@in_own_network
def test_no_fault_loses_doubles_or_forks_a_step(tmp_path, monkeypatch, soak, replicas, share):
    if soak:
        # The check takes most of the servers' time.
        monkeypatch.delenv("PARAMD_CHECK_LOCK_ORDER")
    seed = int(os.environ.get("PARAMD_SEED", time.time() if soak else 1))
    flags = [f"--replicas={replicas}", "--nodes=3", "--partitions=4"]
    with (
        Machines(tmp_path, NODES, flags) as machines,
        Crew(machines.address, tmp_path, lease=60, pause=0.08) as crew,
    ):
        for node in range(NODES):
            machines.start(node)
        client = paramd.connect(machines.address, timeout=60)
        model = COUNTING | {"dense": {"w": np.zeros(BLOCK + 1)}}
        job = client.open_job("j", **model, checkpoints={"every_steps": 40, "keep": 2})
        for rank in range(WORKERS):
            crew.start(rank)
        nemesis = Nemesis(machines, crew, replicas, seed)
        nemesis.await_progress()
        print(f"seed {seed}")
        if soak:
            for _ in range(round(share * int(os.environ.get("PARAMD_FAULTS", "1000")))):
                nemesis.strike()
        else:
            for fault, _ in Nemesis.WEIGHTS[replicas - 2 :: 2]:
                nemesis.strike(fault)

        seen = machines.await_healed()
        for rank in range(WORKERS):
            crew.kill(rank)
        acknowledged = crew.acknowledged()
        # Each copy is the primary at some time, so that a standby that differs is found.
        for node in range(NODES):
            machines.kill(node)
            check_acknowledgements(job, acknowledged)
            machines.start(node)
            machines.await_healed()
        print(f"{replicas} replicas: {nemesis.counts.total()} faults, {dict(nemesis.counts)}")
        print(f"{seen['failovers']} failovers, {len(acknowledged)} acknowledged pushes")
