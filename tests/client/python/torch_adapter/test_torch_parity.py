"""Training through two shards follows training with the public, local optimizers."""

from functools import partial

import adabound
import pytest
import pytorch_optimizer
import qhoptim.pyt
import torch
from support.common import together
from support.torch_models import assert_models_match, convnet, images, loss_of, seeded, train

import paramd.torch

STEPS = 50
# The two older packages call overloads that PyTorch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:This overload of")

RULES = {
    "AdamW": (torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0.05}),
    "Adam": (torch.optim.Adam, {"lr": 1e-3, "betas": (0.8, 0.99), "amsgrad": True}),
    "SGD": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    "Adagrad": (torch.optim.Adagrad, {"lr": 0.01, "initial_accumulator_value": 0.1}),
    "RMSprop": (torch.optim.RMSprop, {"lr": 1e-4, "eps": 1e-5, "momentum": 0.5, "centered": True}),
    "Adan": (pytorch_optimizer.Adan, {"lr": 1e-3, "weight_decay": 0.02}),
    "AdaBound": (adabound.AdaBound, {"lr": 1e-3, "final_lr": 0.05, "weight_decay": 1e-4}),
    "QHM": (qhoptim.pyt.QHM, {"lr": 0.05, "momentum": 0.9, "nu": 0.7, "weight_decay": 1e-3}),
}


@pytest.mark.parametrize("rule", RULES)
def test_one_worker_follows_the_local_optimizer(place, rule):
    local_class, keys = RULES[rule]
    local, remote = seeded(convnet), seeded(convnet)
    optimizers = [
        (local, local_class(local.parameters(), **keys)),
        (remote, getattr(paramd.torch, rule)(remote.named_parameters(), **keys, **place)),
    ]
    for step in range(STEPS):
        for model, optimizer in optimizers:
            train(model, optimizer, [step])
        assert_models_match(remote, local)
    assert loss_of(remote, images(STEPS - 1)) < loss_of(seeded(convnet), images(STEPS - 1))


@pytest.mark.parametrize("rule", ["AdamW", "Adan", "AdaBound", "QHM"])
def test_two_sync_workers_match_one_with_the_doubled_batch(place, rule):
    local_class, keys = RULES[rule]
    local = seeded(convnet)
    train(local, local_class(local.parameters(), **keys), STEPS)
    # The second starts from other weights, and must take the job's.
    models = [seeded(convnet, seed) for seed in range(2)]
    optimizers = [
        getattr(paramd.torch, rule)(model, rank=rank, world_size=2, **keys, **place)
        for rank, model in enumerate(models)
    ]

    def work(rank):
        def half(model, step):
            return loss_of(model, [part[rank::2] for part in images(step)])

        train(models[rank], optimizers[rank], STEPS, half)

    together(partial(work, 0), partial(work, 1))
    for model in models:
        assert_models_match(model, local)


@pytest.mark.parametrize("rule", ["LAMB", "RowwiseAdagrad", "Lion", "Ftrl"])
def test_the_rules_without_a_local_twin_have_the_servers_defaults(place, rule):
    optimizer = getattr(paramd.torch, rule)(seeded(convnet), **place)
    plain = optimizer.client.open_job(place["job"] + "-plain", optimizer=rule, dense={"w": [0]})
    assert optimizer.job.describe().config["optimizer"] == plain.describe().config["optimizer"]


def test_rmsprop_has_the_defaults_of_pytorch(place):
    theirs = torch.optim.RMSprop(seeded(convnet).parameters()).defaults
    assert paramd.torch.RMSprop(seeded(convnet), **place).defaults.items() <= theirs.items()
