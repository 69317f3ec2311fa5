"""Restarts and resizes under real torchrun agents."""

import pytest
from support.common import eventually, reserved_address
from support.torchrun import Launch

import paramd

PROGRAM = """
import torch, paramd.torch
unnamed = paramd.torch.SGD([torch.nn.Parameter(torch.zeros(1))], address=OPTIONS["address"])
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = paramd.torch.SGD([weight], lr=1, **OPTIONS)

def step():
    weight.grad = torch.ones(1)
    optimizer.step()
"""


@pytest.fixture
def launch(place, tmp_path):
    def make(if_exists, *flags, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return Launch(folder, PROGRAM, place | {"if_exists": if_exists}, flags, **options)

    return make


@pytest.fixture
def new_unnamed_jobs(place):
    def count():
        return sum(name.startswith("unnamed-") for name in client.list_jobs())

    client = paramd.connect(place["address"])
    before = count()
    return lambda: count() - before


def old_job(place):
    client = paramd.connect(place["address"])
    client.open_job(place["job"], optimizer="sgd", dense={"old": [0.0]})
    return client


def test_a_restart_rejoins_though_one_agent_does_not_count_it(place, launch, new_unnamed_jobs):
    client = old_job(place)
    with (
        reserved_address() as store,
        launch("replace", "--nnodes=2", "--max-restarts=1", store=store) as run,
    ):
        run.add_agent()
        run.add_agent()
        step = run.await_steps(workers=2)
        run.fail_rank(1)
        eventually(lambda: len(run.openings()) == 4, seconds=120)
        run.await_steps(workers=2)
        run.finish()
    first, again = run.openings()[:2], run.openings()[2:]
    assert sorted(opening["created"] for opening in first) == [False, True]
    assert sorted(opening["restarts"] for opening in again) == [0, 1]
    assert all(not opening["created"] and opening["step"] >= step for opening in again)
    job = client.open_job(place["job"], role="observer")
    assert job.pull()["param.0"] == -job.step
    assert new_unnamed_jobs() == 1


def test_a_launch_grows_from_one_worker_and_shrinks_to_one(place, launch, new_unnamed_jobs):
    client = old_job(place)
    with (
        reserved_address() as store,
        launch("replace", "--nnodes=1:2", "--max-restarts=1", store=store) as run,
    ):
        run.add_agent()
        steps = [run.await_steps(workers=1)]
        run.add_agent()
        steps.append(run.await_steps(workers=2))
        run.remove_agent()
        # A worker that trains with paramd does not fail for lack of a peer.
        run.fail_rank(run.rank_of_agent(0))
        eventually(lambda: len(run.openings()) == 4, seconds=120)
        run.await_steps(workers=1)
        run.finish()
    openings = run.openings()
    assert [(one["size"], one["created"]) for one in openings] == [
        (1, True),
        *[(2, False)] * 2,
        (1, False),
    ]
    assert openings[1]["step"] >= steps[0]
    assert openings[3]["step"] >= steps[1]
    job = client.open_job(place["job"], role="observer")
    assert job.pull()["param.0"] == -job.step
    assert new_unnamed_jobs() == 1
    assert job.describe().config["mode"]["workers"] == 1


def test_a_new_launch_replaces_though_torchrun_gives_it_the_same_run_id(launch, new_unnamed_jobs):
    with reserved_address() as store:
        for _ in range(2):
            with launch("replace", "--nnodes=1", "--rdzv-id=same", store=store) as run:
                run.add_agent()
                run.await_steps(workers=1)
                run.finish()
            assert [(one["created"], one["step"]) for one in run.openings()] == [(True, 0)]
    assert new_unnamed_jobs() == 2
