"""Rates that are queried, watched, changed and driven by metrics."""

import math

import numpy as np
import pytest
from support.common import SPANNING, together

import paramd

HALVING = {"type": "exponential", "gamma": 0.5}


def test_a_job_can_serve_only_a_schedule(new_job):
    job = new_job(optimizer={"lr": 8}, schedule=HALVING)
    assert [job.advance_to(step).lr for step in (2, 2, 1, 3)] == [2, 2, 2, 1]
    assert (job.step, job.learning_rate(0)) == (3, 8)
    assert job.learning_rates(1, 4).tolist() == [4, 2, 1]
    assert job.learning_rates(4, 4).size == 0
    with pytest.raises(paramd.FailedPreconditionError, match="only pushes move its step"):
        new_job(dense={"w": [0.0]}).advance_to(1)


def test_a_run_starts_at_any_step_and_a_push_can_bring_its_rate(new_job):
    job = new_job(dense={"w": [0.0]}, schedule=HALVING, start_step=2)
    results = [job.push_pull({"w": [1]}, lr=rate) for rate in (None, 4, None)]
    assert [(r.step, r.lr) for r in results] == [(3, 0.25), (4, 4), (5, 0.0625)]
    assert results[-1].weights["w"] == [-4.3125]


def test_watchers_hear_of_steps_metrics_and_new_schedules(client, new_job):
    job = new_job(optimizer={"lr": 8}, schedule={"type": "plateau", "patience": 0, "factor": 0.5})
    watch = client.open_job(job.name, role="observer").watch_learning_rate(timeout=20)
    assert next(watch) == paramd.Rates(0, 8, {"default": 8})
    job.advance_to(1)
    assert next(watch).step == 1
    for _ in range(2):
        job.report_metric(1)
    assert next(watch).lr == 4
    job.configure(optimizer={"lr": 2}, schedule=HALVING)
    assert next(watch).lr == 1
    client.delete_job(job.name)
    with pytest.raises(paramd.NotFoundError, match="was deleted"):
        next(watch)


def test_a_plateau_follows_only_its_own_metric(new_job):
    schedule = {"type": "ReduceLROnPlateau", "monitor": "auc", "mode": "max", "patience": 0}
    job = new_job(schedule=schedule)
    rates = [job.report_metric(0.5, name).lr for name in ("auc", "loss", "loss", "auc")]
    assert rates == [1, 1, 1, 0.1]
    with pytest.raises(paramd.InvalidArgumentError, match="'auc' is NaN"):
        job.report_metric(math.nan, "auc")


def test_all_shards_switch_at_one_step_while_pushes_go_on(client, new_job):
    job = new_job(dense={"w": np.zeros(SPANNING)})
    gradient = {"w": np.ones(SPANNING, np.float32)}
    other = client.open_job(job.name)

    def change():
        switches = []
        for rate in (2, 4, 8):
            other.wait_for_step(5 * rate)
            switches.append(other.configure(optimizer={"lr": rate}))
        return switches

    used, switches = together(lambda: [job.push(gradient).lr for _ in range(80)], change)
    assert used == [2 ** sum(step >= switch for switch in switches) for step in range(80)]
    assert job.learning_rates(0, 80).tolist() == used
    assert (job.pull()["w"] == -sum(used)).all()


def test_new_hyperparameters_keep_the_state(new_job):
    job = new_job(optimizer={"type": "sgd", "lr": 1, "momentum": 0.5}, dense={"w": [0.0]})
    job.push({"w": [4]})
    job.configure(optimizer={"momentum": 0.25})
    assert job.push_pull({"w": [0]}).weights["w"] == [-5]
    for change, complaint in [
        ({"type": "adam"}, "from 'sgd' to 'adam'"),
        ({"momentum": 0}, "needs 0 values of state"),
        ({"average": "ema"}, "cannot change 'average'"),
    ]:
        with pytest.raises(paramd.FailedPreconditionError, match=complaint):
            job.configure(optimizer=change)


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        ({"type": "cosine_warm_restarts", "T_0": 1}, 1),
        ({"type": "cosine_warm_restarts", "T_0": 10**12 // 8, "T_mult": 7}, 1),
        ({"type": "cosine_annealing", "T_max": 10}, 1),
        ({"type": "step", "step_size": 5e11}, 0.01),
        ({"type": "exponential", "gamma": 1 - 1e-12}, math.exp(1e12 * math.log(1 - 1e-12))),
        ({"type": "polynomial", "steps": 10, "cycle": True}, 1e-4),
    ],
)
def test_the_rate_at_step_ten_to_the_twelfth(clients, schedule, rate):
    job = clients[1].open_job("far", optimizer={"lr": 1}, schedule=schedule)
    assert job.learning_rate(1e12) == pytest.approx(rate, rel=1e-12)


def test_a_schedule_that_overflows_refuses_the_push(new_job):
    job = new_job(dense={"w": [1.0]}, schedule={"type": "exponential", "gamma": 10}, start_step=400)
    with pytest.raises(paramd.FailedPreconditionError, match="at step 400 is infinity"):
        job.push({"w": [0]})
    assert job.pull()["w"] == [1]


def test_limits_of_nesting_and_ranges(clients):
    def nested(depth):
        return HALVING if depth == 1 else {"type": "chained", "schedulers": [nested(depth - 1)]}

    job = clients[3].open_job("deep", optimizer={"lr": 1}, schedule=nested(12))
    assert job.learning_rates(0, 250_000)[1] == 0.5
    assert job.describe().config["schedule"] == nested(12)
    for depth in (13, 25, 200):
        with pytest.raises(paramd.InvalidArgumentError, match="nest"):
            clients[1].preview_schedule(nested(depth), 0, 1)
    with pytest.raises(paramd.InvalidArgumentError, match="1 to 250000 steps"):
        job.learning_rates(0, 250_001)
    with pytest.raises(paramd.InvalidArgumentError, match=r"\[0, 2\^53\]"):
        job.learning_rate(-1)
