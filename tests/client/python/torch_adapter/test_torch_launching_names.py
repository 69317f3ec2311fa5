"""Which job a worker joins, and as which rank."""

import collections
import contextlib
import re
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from support.torch_models import seeded, small, train

import paramd
import paramd.torch
from paramd._adapter import job_names
from paramd._adapter.launch import open_worker


@pytest.fixture
def address(clients):
    return clients[1].address


def test_optimizers_that_name_no_job_share_nothing(address, caplog):
    first, second = seeded(small), seeded(small)
    with paramd.torch.SGD(first, lr=0.1, address=address) as earlier:
        train(first, earlier, 2)
        beside = paramd.torch.SGD(second, lr=0.1, address=address, if_exists="replace")
        train(first, earlier, 1)
    later = paramd.torch.SGD(second, lr=0.1, address=address)
    torch.testing.assert_close(second.state_dict(), seeded(small).state_dict(), rtol=0, atol=0)
    names = [one.job.name for one in (earlier, beside, later)]
    assert [later.client.describe_job(name).step for name in names] == [3, 0, 0]
    assert all(repr(name) in caplog.text for name in names)


@pytest.mark.parametrize(
    "options",
    [{"from_checkpoint": "latest"}, {"if_exists": "resume"}, {"rank": 0, "world_size": 2}],
)
def test_what_only_a_name_can_settle_asks_for_one(address, options):
    with pytest.raises(paramd.InvalidArgumentError, match=r"give .*job="):
        paramd.torch.SGD(small(), address=address, **options)
    assert paramd.connect(address).list_jobs() == []


def test_a_checkpoint_of_a_named_job_starts_an_unnamed_one(stored):
    cluster, _ = stored(1)
    model = seeded(small)
    with paramd.torch.SGD(model, address=cluster, job="first") as first:
        train(model, first, 2)
        saved = first.job.checkpoint()
    for source in (saved, ("first", "latest")):
        job = paramd.torch.SGD(small(), address=cluster, from_checkpoint=source).job
        assert (job.created, job.step) == (True, 2)


def test_ranks_with_one_run_id_pair_their_optimizers_in_order(address, monkeypatch):
    monkeypatch.setattr(job_names, "_opened", collections.Counter())

    def name(run_id, rank, **options):
        place = {"address": address, "run_id": run_id, "rank": rank, "world_size": 2}
        return paramd.torch.SGD(small(), **place, **options).job.name

    first = [name("a", 0), name("a", 0)]
    with pytest.raises(paramd.InvalidArgumentError):
        name("a", 1, lease=0.01)
    assert [name("a", 1), name("a", 1)] == first
    assert len({*first, name("b", 0)}) == 3


def test_only_a_restart_of_the_same_torchrun_worker_finds_its_jobs(address, monkeypatch, tmp_path):
    def start(worker):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / worker / "error.json"))
        return [paramd.torch.SGD(small(), address=address).job.name for _ in range(2)]

    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    first = start("agent/attempt_0/0")
    others = start("agent/attempt_0/0") + start("agent/attempt_0/1") + start("next/attempt_0/0")
    assert len({*first, *others}) == 8
    assert start("agent/attempt_1/0") == first
    shutil.rmtree(tmp_path / "agent/attempt_1")  # As in a resize, which is no new attempt.
    assert start("agent/attempt_1/0") == first
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/dev/null")
    with pytest.raises(paramd.InvalidArgumentError, match="give job="):
        paramd.torch.SGD(small(), address=address)


def test_a_full_server_points_to_the_jobs_that_runs_have_left():
    with paramd.LocalCluster(flags=["--memory-limit", "64MiB"]) as cluster:
        left = paramd.torch.SGD(small(), address=cluster).job.name
        with pytest.raises(paramd.ResourceExhaustedError, match=f"{left}'; `paramd delete`"):
            paramd.torch.Adam([torch.zeros(2**23, requires_grad=True)], address=cluster)


@pytest.mark.parametrize(
    ("variables", "rank", "seats"),
    [
        ("WORLD_SIZE=3 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3", 2, 3),
        ("WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3", 1, 3),
        ("WORLD_SIZE=3 RANK=1 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3", 1, 3),
        # A task for each machine is no rank, so the worker takes the first free seat.
        ("WORLD_SIZE=4 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", 0, 4),
        ("WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0", 0, 2),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3", None, None),
    ],
)
def test_ranks_without_torchrun_or_a_process_group(place, monkeypatch, variables, rank, seats):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    job = paramd.torch.SGD(small(), **place).job
    assert (job.rank, job.describe().config["mode"].get("workers")) == (rank, seats)
    if seats:
        with pytest.raises(paramd.InvalidArgumentError, match="same job="):
            paramd.torch.SGD(small(), address=place["address"])


def lone_worker(place, **options):
    form = {"optimizer": "sgd", "dense": {"w": [0.0]}, "lease": 0.5}
    return open_worker(needs_world_size=True, **form, **place, **options)


def test_a_worker_that_needs_the_world_size_does_not_join_another_unasked(place):
    first = lone_worker(place)
    observer = first.client.open_job(place["job"], role="observer")
    with pytest.raises(paramd.FailedPreconditionError, match="give each world_size="):
        lone_worker(place)
    assert len(observer.describe().workers) == 2
    lone_worker(place, mode="async").close()
    first.job.push({"w": [1.0]})
    first.close()
    assert lone_worker(place).job.step == 1


@pytest.mark.parametrize("rule", ["sgd", "qhm"])
@pytest.mark.parametrize("mode", [{"type": "async"}, {"type": "sync", "workers": 1}])
def test_a_refusal_names_only_what_no_other_try_would_mend(place, rule, mode):
    form = {"dense": {"w": [0.0]}, **place}
    open_worker(optimizer={"type": rule, "momentum": 0.5}, mode=mode, **form).close()

    def join(momentum):
        first, second = ({"type": one, "momentum": momentum} for one in ("sgd", "qhm"))
        return open_worker(optimizer=first, fallback_optimizer=second, **form)

    with pytest.raises(paramd.FailedPreconditionError, match="momentum") as refusal:
        join(0.25)
    assert not re.search(r"\b(mode|type)\b", str(refusal.value))
    worker = join(0.5)
    assert (worker.has_fallback_optimizer, worker.is_sync) == (rule == "qhm", "workers" in mode)


def test_open_jobs_take_no_python_threads(place):
    before = set(threading.enumerate())
    place["address"] = paramd.connect(place["address"])
    with contextlib.ExitStack() as optimizers:
        for number in range(20):
            own = place | {"job": f"{place['job']}-{number}"}
            optimizers.enter_context(paramd.torch.SGD(small(), **own)).step()
        assert set(threading.enumerate()) <= before


def test_it_follows_a_worker_that_has_died(place):
    program = f"""if True:
        import os, paramd
        job = paramd.connect({place["address"]!r}).open_job(
            {place["job"]!r}, optimizer="sgd", dense={{"w": [0.0]}}, lease=0.5
        )
        job.push({{"w": [1.0]}})
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert lone_worker(place).job.step == 1
