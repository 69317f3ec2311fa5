"""A saved optimizer goes on where it was, in any job."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from support.common import ROOT, together
from support.torch_models import (
    assert_models_match,
    assert_same_bits,
    normed,
    seeded,
    small,
    through_a_file,
    train,
)
from torch.optim import lr_scheduler

import paramd
import paramd.torch

RULES = {
    "Adan": {"lr": 0.01, "average": "ema", "ema_overwrite_frequency": 3},
    "AdaBound": {"lr": 0.01, "amsbound": True},
    "QHM": {"lr": 0.1, "momentum": 0.9},
    "Adam": {"lr": 0.01, "amsgrad": True},
    "AdamW": {"lr": 0.01, "schedule": {"type": "exponential", "gamma": 0.9}},
    "LAMB": {"lr": 0.01},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    "Adagrad": {"lr": 0.1, "initial_accumulator_value": 0.1},
    "RowwiseAdagrad": {"lr": 0.1},
    "RMSprop": {"lr": 0.001, "eps": 1e-4, "momentum": 0.5, "centered": True},
    "Lion": {"lr": 0.01},
    "Ftrl": {"lr": 0.1, "l1_regularization_strength": 0.01},
}
ORDERS = ["model, build, state", "build, model, state", "build, state, model"]


def halfway(make, build):
    """A model after 10 steps, and what was saved after 5."""
    model = seeded(make)
    with build(model) as optimizer:
        train(model, optimizer, 5)
        saved = through_a_file({"model": model.state_dict(), "state": optimizer.state_dict()})
        train(model, optimizer, range(5, 10))
    return model, saved


def resumed(make, build, saved, order=ORDERS[1]):
    model = seeded(make, 1)
    for action in order.split(", "):
        if action == "build":
            optimizer = build(model)
        else:
            (model if action == "model" else optimizer).load_state_dict(saved[action])
    return model, optimizer


@pytest.mark.parametrize("rule", RULES)
def test_five_steps_and_five_more_in_another_job_are_ten(place, rule):
    build = partial(getattr(paramd.torch, rule), **RULES[rule], **place)
    whole, saved = halfway(normed, build)
    model, optimizer = resumed(normed, partial(build, job=place["job"] + "-new"), saved)
    assert optimizer.job.step == 5
    train(model, optimizer, range(5, 10))
    assert_same_bits(model, whole)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("job", ["", "-new"])
@pytest.mark.parametrize("narrow", ["nothing", "parameters", "pulls"])
def test_any_order_rolls_the_job_back(place, order, job, narrow):
    def make():
        return normed().bfloat16() if narrow == "parameters" else normed()

    pull_dtype = "bfloat16" if narrow == "pulls" else "float32"
    build = partial(paramd.torch.AdamW, pull_dtype=pull_dtype, **place)
    whole, saved = halfway(make, build)
    model, optimizer = resumed(make, partial(build, job=place["job"] + job), saved, order)
    assert optimizer.job.step == 5
    train(model, optimizer, range(5, 10))
    assert_same_bits(model, whole)


def test_a_plateau_schedule_and_changed_settings_are_saved(place):
    schedule = {"type": "plateau", "patience": 2, "factor": 0.5}
    build = partial(paramd.torch.SGD, lr=0.1, schedule=schedule, **place)
    optimizers = [build(seeded(small), job=place["job"] + suffix) for suffix in "ab"]
    for _ in range(6):
        optimizers[0].job.report_metric(1.0)
    optimizers[0].param_groups[0]["weight_decay"] = 0.25
    optimizers[1].load_state_dict(through_a_file(optimizers[0].state_dict()))
    assert optimizers[1].job.learning_rate() == 0.05
    optimizers[1].job.report_metric(1.0)
    assert optimizers[1].job.learning_rate() == 0.025
    assert optimizers[1].job.describe().config["optimizer"]["weight_decay"] == 0.25

    state = optimizers[0].state_dict()
    optimizers[0].job.report_metric(1.0)
    optimizers[0].load_state_dict(state)
    assert optimizers[0].job.learning_rate() == 0.05


def test_a_new_process_and_an_empty_server(place, tmp_path):
    model = seeded(normed)
    with paramd.torch.Adan(model, lr=0.01) as optimizer:
        scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
        train(model, optimizer, 5, after=scheduler.step)
        torch.save((model, optimizer, scheduler), tmp_path / "whole.pt")
        train(model, optimizer, range(5, 10), after=scheduler.step)
    script = f"""if True:
        import torch
        from support.torch_models import train
        model, optimizer, scheduler = torch.load("{tmp_path}/whole.pt", weights_only=False)
        train(model, optimizer, range(5, 10), after=scheduler.step)
        torch.save(model.state_dict(), "{tmp_path}/end.pt")
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT / "tests")
    torch.testing.assert_close(torch.load(tmp_path / "end.pt"), model.state_dict(), rtol=0, atol=0)


def test_a_copy_trains_apart_and_a_pickle_rolls_its_closed_job_back(place):
    model = seeded(normed)
    with paramd.torch.Adam(model, lr=0.01, **place) as optimizer:
        train(model, optimizer, 5)
        copies = [copy.deepcopy((model, optimizer)) for _ in range(2)]
        train(*copies[0], range(5, 10))
        assert optimizer.job.step == 5
        train(model, optimizer, range(5, 10))
    assert (copies[1][1].job.step, copies[1][1].job.describe().step) == (5, 10)
    train(*copies[1], range(5, 10))
    assert [other.job.name == place["job"] for _, other in copies] == [False, True]
    for other, _ in copies:
        assert_same_bits(other, model)


@pytest.mark.parametrize("has_own_server", [False, True])
def test_the_state_can_be_saved_after_closing(place, has_own_server):
    model = seeded(small)
    with paramd.torch.Adam(model, **({} if has_own_server else place)) as optimizer:
        train(model, optimizer, 2)
        before = optimizer.state_dict()
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["Adam", "AdamW", "SGD", "Adagrad", "RMSprop"])
@pytest.mark.parametrize("steps", [0, 5])
def test_a_run_moves_from_pytorch_and_back(place, rule, steps):
    keys = {key: value for key, value in RULES[rule].items() if key != "schedule"}
    build = partial(getattr(paramd.torch, rule), **keys | {"lr": 1.0}, **place)
    halfway(small, partial(build, start_step=100))
    local = seeded(small)
    theirs = getattr(torch.optim, rule)(local.parameters(), **keys)
    train(local, theirs, steps)
    saved = through_a_file({"model": local.state_dict(), "state": theirs.state_dict()})
    model, ours = resumed(small, build, saved, ORDERS[0])
    if rule == "Adagrad":
        torch.testing.assert_close(ours.state_dict()["state"], saved["state"]["state"])
    for pair in ((local, theirs), (model, ours)):
        train(*pair, range(5, 10))
    assert_models_match(model, local)

    back = getattr(torch.optim, rule)(model.parameters(), **keys)
    back.load_state_dict(ours.state_dict())
    for pair in ((local, theirs), (model, back)):
        train(*pair, range(10, 15))
    assert_models_match(model, local)
    ours.load_state_dict(back.state_dict())
    assert rule == "SGD" or ours.job.step == steps + 10


def broken_states(model, optimizer):
    def of(rule, model=model, **keys):
        other = copy.deepcopy(model)
        local = rule(other.parameters(), **keys)
        train(other, local, 1)
        return local.state_dict()

    yield of(torch.optim.SGD, momentum=0.9), "not one of 'adam'"
    yield of(torch.optim.Adam, normed()), "groups of"
    yield of(torch.optim.Adam, amsgrad=True), "amsgrad"
    yield of(torch.optim.Adam, maximize=True), "maximize"
    for spoil, complaint in [
        (lambda entry: entry["exp_avg"].fill_(torch.nan), r"3\.bias"),
        (lambda entry: entry.update(exp_avg=torch.zeros(3)), r"3\.bias"),
        (lambda entry: entry.update(exp_avg=[0] * 10), "not a tensor"),
        (lambda entry: entry.pop("exp_avg_sq"), "exp_avg_sq"),
        (dict.clear, "lost the state"),
    ]:
        state = optimizer.state_dict()
        state["param_groups"][0]["eps"] = 1.0
        spoil(state["state"][3])
        yield state, complaint


def test_a_state_that_does_not_fit_changes_nothing(place):
    build = partial(paramd.torch.Adam, lr=0.01, **place)
    whole, saved = halfway(small, build)
    model, optimizer = resumed(small, build, saved)
    for state, complaint in broken_states(model, optimizer):
        with pytest.raises(paramd.Error, match=complaint):
            optimizer.load_state_dict(state)
    train(model, optimizer, range(5, 10))
    assert_same_bits(model, whole)


def test_an_old_state_without_its_weights_is_not_trained_on_unasked(place):
    build = partial(paramd.torch.Adam, **place)
    whole, saved = halfway(small, build)
    model, optimizer = resumed(small, build, saved, "build, state")
    with pytest.raises(paramd.FailedPreconditionError, match="goes with other weights"):
        train(model, optimizer, 1)
    optimizer.pull_weights()
    assert_same_bits(model, whole)
    train(model, optimizer, 1)
    assert optimizer.job.step == 11


def test_weights_of_two_steps_are_not_mixed(place):
    build = partial(paramd.torch.Adam, **place)
    _, saved = halfway(small, build)
    model, optimizer = resumed(small, build, saved, "model, build")
    with torch.no_grad():
        model[3].bias.clamp_(-9, 9)
    with pytest.raises(paramd.FailedPreconditionError, match=r"'3\.bias' was changed"):
        optimizer.load_state_dict(saved["state"])
    assert optimizer.job.step == 10


@pytest.mark.parametrize("embedding", [paramd.torch.Embedding, torch.nn.Embedding])
def test_a_state_alone_leaves_the_jobs_weights_and_rows_if_they_are_its_own(place, embedding):
    def make():
        return torch.nn.Sequential(embedding(4, 2, sparse=True), torch.nn.Linear(2, 1))

    trained, model = seeded(make), seeded(make, 1)
    with paramd.torch.Adagrad(trained, **place) as optimizer:
        train(trained, optimizer, 3, lambda model, step: model(torch.arange(4)).sum())
        state = through_a_file(optimizer.state_dict())
    with paramd.torch.Adagrad(model, **place) as optimizer:
        optimizer.load_state_dict(state)
    assert_same_bits(model, trained)


def test_a_rate_that_is_changed_in_the_state_dict_counts(place):
    model = seeded(small)
    optimizer = paramd.torch.SGD(model, lr=0.1, **place)
    state = optimizer.state_dict()
    state["param_groups"][0]["lr"] = 0.25
    optimizer.load_state_dict(state)
    train(model, optimizer, 1)
    assert optimizer.last_result.lr == 0.25


def test_a_state_dict_of_the_first_release_restores_only_the_settings(place):
    model = seeded(small)
    optimizer = paramd.torch.SGD(model, momentum=0.9, **place)
    train(model, optimizer, 2)
    group = {"lr": 0.5, "momentum": 0.9, "dampening": 0, "weight_decay": 0, "nesterov": False}
    optimizer.load_state_dict({"state": {}, "param_groups": [group | {"params": [0, 1, 2, 3]}]})
    train(model, optimizer, 1)
    assert (optimizer.last_result.step, optimizer.last_result.lr) == (3, 0.5)


def test_two_ranks_load_one_state(place):
    def run(models, saved=None):
        def work(rank):
            if saved:
                models[rank].load_state_dict(saved[0])
            with paramd.torch.Adam(models[rank], rank=rank, world_size=2, **place) as optimizer:
                if saved:
                    optimizer.load_state_dict(saved[1])
                else:
                    train(models[rank], optimizer, range(rank, 10, 2))
                    middle.append(
                        through_a_file((models[rank].state_dict(), optimizer.state_dict()))
                    )
                train(models[rank], optimizer, range(10 + rank, 20, 2))

        together(partial(work, 0), partial(work, 1))
        return models

    middle = []
    whole = run([seeded(small), seeded(small)])
    for model in run([seeded(small, 1), seeded(small, 2)], middle[0]):
        assert_same_bits(model, whole[0])


def test_async_workers_that_load_late_do_not_undo_their_peers_steps(place):
    build = partial(paramd.torch.Adam, mode="async", **place)
    whole, saved = halfway(small, build)
    first, optimizer = resumed(small, build, saved, ORDERS[0])
    train(first, optimizer, range(5, 7))
    _, late = resumed(small, build, saved, ORDERS[0])
    own = late.state_dict()
    train(first, optimizer, range(7, 9))
    late.load_state_dict(own)
    train(first, optimizer, [9])
    assert_same_bits(first, whole)
