from functools import partial

import pytest
import torch
from support.common import together
from support.torch_models import assert_models_match, seeded, small, train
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


def test_loaded_weights_are_assigned_and_a_parameter_frozen_midway_is_still_pushed(place):
    model = seeded(small)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    diloco = paramd.torch.DiLoCo(model, inner, 2, outer={"type": "sgd", "lr": 0.5}, **place)
    model.load_state_dict(seeded(small, 1).state_dict())
    diloco.assign_weights()
    start = model[1].bias.detach().clone()
    train(model, inner, 1)
    expected = (start + model[1].bias.detach()) / 2
    model[1].requires_grad_(False)
    train(model, inner, 1)
    torch.testing.assert_close(model[1].bias, expected)
    assert diloco.job.pull()["1.bias"].tolist() == model[1].bias.tolist()
