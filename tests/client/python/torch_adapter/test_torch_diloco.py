import copy
from functools import partial

import pytest
import torch
from support.common import together
from support.torch_models import (
    assert_models_match,
    assert_same_bits,
    images,
    loss_of,
    seeded,
    small,
    through_a_file,
    train,
)
from torch import nn

import paramd
import paramd.torch

ROUNDS, INNER_STEPS = 4, 5


def steps_of(rank, round_number):
    return range(first := 100 * rank + INNER_STEPS * round_number, first + INNER_STEPS)


def by_the_paper():
    shared, workers = seeded(small), [seeded(small), seeded(small)]
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inners = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in workers]
    for round_number in range(ROUNDS):
        for rank, model in enumerate(workers):
            model.load_state_dict(shared.state_dict())
            train(model, inners[rank], steps_of(rank, round_number))
        for start, *ends in zip(*(m.parameters() for m in [shared, *workers]), strict=True):
            start.grad = (start - torch.stack(ends).mean(0)).detach()
        outer.step()
    return shared


def test_two_workers_follow_the_papers_algorithm(place):
    models = [seeded(small, seed) for seed in range(2)]
    inners = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in models]
    helpers = [
        paramd.torch.DiLoCo(models[r], inners[r], INNER_STEPS, rank=r, world_size=2, **place)
        for r in range(2)
    ]

    def work(rank):
        for round_number in range(ROUNDS):
            train(models[rank], inners[rank], steps_of(rank, round_number))

    together(partial(work, 0), partial(work, 1))
    assert helpers[0].job.step == ROUNDS
    for model in models:
        assert_models_match(model, by_the_paper())


def test_rounding_to_bfloat16_is_not_movement_and_a_round_can_end_early(place):
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    inner = torch.optim.SGD(model.parameters(), lr=0.5)
    with paramd.torch.DiLoCo(
        model, inner, 10, outer={"type": "sgd", "lr": 1e-3}, **place
    ) as diloco:
        for factor in (1, 0, 0):
            train(model, inner, 1, lambda model, step, f=factor: model.weight.sum() * f)
            assert diloco.sync().applied
        assert diloco.job.pull()["weight"].item() == pytest.approx(1 - 5e-4)
        assert not diloco.sync().applied
    train(model, inner, 10, lambda model, step: model.weight.sum())


def test_loaded_weights_count_and_a_parameter_frozen_midway_is_still_pushed(place):
    model = seeded(small)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    diloco = paramd.torch.DiLoCo(model, inner, 2, outer={"type": "sgd", "lr": 0.5}, **place)
    model.load_state_dict(seeded(small, 1).state_dict())
    start = model[1].bias.detach().clone()
    train(model, inner, 1)
    expected = (start + model[1].bias.detach()) / 2
    model[1].requires_grad_(False)
    train(model, inner, 1)
    torch.testing.assert_close(model[1].bias, expected)
    assert diloco.job.pull()["1.bias"].tolist() == model[1].bias.tolist()


def started(place, seed=0, state=None, **options):
    model = seeded(small, seed)
    if state is not None:
        model.load_state_dict(state)
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, inner, paramd.torch.DiLoCo(model, inner, 3, **place | options)


@pytest.mark.parametrize("saved_at", [6, 7])
@pytest.mark.parametrize("job", ["same", "new"])
@pytest.mark.parametrize("order", ["model, build, state", "model, state", "state, model"])
def test_a_run_is_resumed_between_rounds_or_within_one(place, saved_at, job, order):
    whole, inner, diloco = started(place)
    train(whole, inner, saved_at)
    weights, state = through_a_file([whole.state_dict(), diloco.state_dict()])
    train(whole, inner, range(saved_at, 14))
    diloco.close()

    name = place["job"] + ("" if job == "same" else "-new")
    model, inner, diloco = started(place, 1, weights if "build" in order else None, job=name)
    if order == "model, state":
        model.load_state_dict(weights)
    # Frameworks know only of the inner optimizer.
    (inner if "build" in order else diloco).load_state_dict(state)
    if order == "state, model":
        model.load_state_dict(weights)
    train(model, inner, range(saved_at, 14))
    assert_same_bits(model, whole)
    assert (diloco.job.step, diloco.local_steps) == (4, 2)


@pytest.mark.parametrize("how", ["loaded", "pickled"])
def test_the_inner_optimizer_may_have_its_state_before_it_is_wrapped(place, how):
    whole, inner, diloco = started(place)
    train(whole, inner, 7)
    if how == "pickled":
        model, other = through_a_file((whole, inner), weights_only=False)
    else:
        model = copy.deepcopy(whole)
        other = torch.optim.AdamW(model.parameters())
        other.load_state_dict(through_a_file(inner.state_dict()))
    train(whole, inner, range(7, 14))
    diloco.close()
    paramd.torch.DiLoCo(model, other, 3, **place)
    train(model, other, range(7, 14))
    assert_same_bits(model, whole)


def test_an_inner_optimizer_has_one_job_and_fixed_groups(place):
    model, inner, first = started(place)
    second = paramd.torch.DiLoCo(model, inner, 3, **place | {"job": place["job"] + "-2"})
    train(model, inner, 3)
    assert (first.client.describe_job(place["job"]).step, second.job.step) == (0, 1)
    inner.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    with pytest.raises(paramd.FailedPreconditionError, match="groups are fixed"):
        train(model, inner, 1)


def test_a_second_worker_that_was_started_by_hand_asks_for_the_world_size(place):
    _, _, first = started(place, lease=0.5)
    with first, pytest.raises(paramd.FailedPreconditionError, match="world_size="):
        started(place, lease=0.5)


def test_a_load_within_a_round_counts_unless_it_is_undone(place):
    plain, inner, _ = started(place, job=place["job"] + "-plain")
    train(plain, inner, 3)
    model, inner, diloco = started(place)
    train(model, inner, 1)
    own = copy.deepcopy(model)
    model.load_state_dict(seeded(small, 1).state_dict())
    inner.state_dict()
    model.load_state_dict(own.state_dict())
    train(model, inner, [1, 2])
    assert_same_bits(model, plain)

    train(model, inner, 1)
    model.load_state_dict(own.state_dict())
    diloco.close()
    assert_same_bits(model, own)
    stored = diloco.client.open_job(place["job"]).pull()
    torch.testing.assert_close({k: torch.tensor(v) for k, v in stored.items()}, own.state_dict())


def test_an_overflow_leaves_no_rank_a_step_short(place):
    ranks = [started(place, rank=rank, world_size=2, step_timeout=10) for rank in range(2)]

    def work(rank):
        model, inner, _ = ranks[rank]
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            inner.zero_grad()
            factor = torch.inf if rank and step in (1, 5) else 1
            scaler.scale(loss_of(model, images(step + rank)) * factor).backward()
            scaler.step(inner)
            scaler.update()

    together(partial(work, 0), partial(work, 1))
    assert [(d.last_result.step, d.last_result.workers) for *_, d in ranks] == [(2, 2)] * 2
    assert_same_bits(ranks[0][0], ranks[1][0])
