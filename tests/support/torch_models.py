"""Small models and batches that depend only on their seeds."""

import io

import torch
from torch import nn

import paramd.torch

# Tests run ranks on threads, beside their servers.
torch.set_num_threads(1)


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def convnet():
    """Its largest tensor spans two blocks, and so two shards."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(512, 160),
        nn.LayerNorm(160),
        nn.GELU(),
        nn.Linear(160, 10),
    )


def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.BatchNorm1d(12), nn.Linear(12, 10))


def small():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.Tanh(), nn.Linear(12, 10))


def images(step, size=16):
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(size, 1, 8, 8, generator=generator)
    return inputs, inputs.flatten(1)[:, :10].argmax(1)


def loss_of(model, batch):
    inputs, labels = batch
    like = next(model.parameters())
    return nn.functional.cross_entropy(model(inputs.to(like)).float(), labels.to(like.device))


def train(
    model, optimizer, steps, loss=lambda model, step: loss_of(model, images(step)), after=None
):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        if after is not None:
            after()


def assert_models_match(actual, expected):
    """The tolerance that the golden files are defined with."""
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=5e-5, atol=1e-5)


def twins(make, place, params=lambda model: model.parameters(), rule="AdamW", **keys):
    """A model with a local optimizer, and the same with paramd's."""
    local, remote = seeded(make), seeded(make)
    return [
        (local, getattr(torch.optim, rule)(params(local), **keys)),
        (remote, getattr(paramd.torch, rule)(params(remote), **keys, **place)),
    ]


def assert_twins_match(pair):
    assert_models_match(pair[1][0], pair[0][0])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)
