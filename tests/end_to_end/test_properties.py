"""Random configurations and push sequences, against a plain double-precision model."""

import math
import random
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from support import reference
from support.common import BLOCK, assert_matches, normal, together

SHAPES = [(), (1,), (37,), (5, 3), (2, 3, 7), (BLOCK + 77,), (700, 193), (2, BLOCK + 9)]
IDS = [-(2**63), -1, 0, 1, 2, 3, 5, 8, 2**40, 2**63 - 1]


def random_rule_keys(draw, kind):
    def flag():
        return draw.random() < 0.5

    # A wide epsilon: where a gradient nearly cancels, a narrow one amplifies float32 rounding.
    eps = {"eps": 10 ** draw.uniform(-2, -1)}
    moments = {"beta1": draw.uniform(0, 0.95), "beta2": draw.uniform(0.5, 0.999), **eps}
    momentum = draw.uniform(0.1, 0.95)
    adam = {**moments, "amsgrad": flag(), "eps_hat": flag(), "count_steps": flag()}
    return {
        "sgd": draw.choice(
            [{}, {"momentum": momentum, "nesterov": True}, {"momentum": momentum, "dampening": 0.3}]
        ),
        "keras_sgd": {"momentum": momentum, "nesterov": flag()},
        "delayed_nesterov": {"momentum": momentum, "delay": 3, "activation": momentum / 3},
        "qhm": {
            "momentum": momentum,
            "nu": draw.random(),
            "weight_decay_type": draw.choice(["grad", "direct"]),
        },
        "adagrad": {**eps, "initial_accumulator_value": draw.choice([0, 0.1]), "decoupled": flag()},
        "rowwise_adagrad": {**eps, "decoupled": flag()},
        "adam": adam,
        "adamw": adam,
        "lamb": {
            **moments,
            "bias_correction": flag(),
            "decoupled": flag(),
            "count_steps": flag(),
            "max_weight_norm": draw.choice([0, 2, 1e30]),
        },
        "adan": {
            **moments,
            "beta3": draw.uniform(0.5, 0.999),
            **draw.choice([{"no_prox": flag()}, {"variant": "keras", "double_decay": flag()}]),
        },
        "adabound": {
            **moments,
            "gamma": draw.uniform(0.01, 0.9),
            "final_lr": draw.uniform(0.01, 0.2),
            "decay": draw.choice([0, 0.1]),
            "amsbound": flag(),
            "decoupled": flag(),
        },
        "rmsprop": {
            **eps,
            "variant": draw.choice(["torch", "keras"]),
            "alpha": draw.uniform(0.5, 0.999),
            "momentum": draw.choice([0, momentum]),
            "centered": flag(),
        },
        "lion": {"beta1": moments["beta1"], "beta2": moments["beta2"]},
        "ftrl": {
            "learning_rate_power": draw.choice([-0.5, 0, draw.uniform(-1, 0)]),
            "initial_accumulator_value": draw.choice([0, 0.1]),
            "l1_regularization_strength": draw.choice([0, draw.uniform(0, 2)]),
            "l2_regularization_strength": draw.choice([0, draw.uniform(0, 2)]),
            "l2_shrinkage_regularization_strength": draw.choice([0, 0.1]),
            "beta": draw.uniform(0.1, 1),
            "multiply_linear_by_lr": flag(),
        },
    }[kind]


def random_optimizer(draw):
    kind = draw.choice(sorted(reference.DEFAULTS))
    keys = {"type": kind, "lr": draw.uniform(0.005, 0.1), **random_rule_keys(draw, kind)}
    keys["weight_decay"] = draw.choice([0, draw.uniform(0, 0.2)])
    keys["exclude_from_weight_decay"] = draw.choice([[], ["0$"]])
    clips = [None, None, "clipvalue", "clipnorm", "global_clipnorm"]
    if kind == "adan" and "variant" not in keys:
        clips.append("max_grad_norm")
    if clip := draw.choice(clips):
        keys[clip] = draw.uniform(0.3, 5)
    ema = {"average": "ema", "ema_momentum": 0.7, "ema_overwrite_frequency": draw.choice([0, 3])}
    return keys | draw.choice([{}, ema, {"average": "thinc", "max_decay": 0.5}])


class Scenario:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.shapes = {name: draw.choice(SHAPES) for name in ("a0", "a1", "b0")}
        self.dims = {name: draw.choice([1, 3, 16, 67]) for name in ("a_rows", "b_rows0")}
        self.optimizers = {"a": random_optimizer(draw), "b": random_optimizer(draw)}
        self.workers = draw.choice([0, 0, 1, 2, 3])
        self.accumulate = draw.choice([1, 1, 2, 3])
        self.weighted = draw.random() < 0.3
        self.start = draw.choice([0, 5])

    def options(self):
        mode = {"type": "sync", "workers": self.workers} if self.workers else {"type": "async"}
        return {
            "optimizer": self.optimizers["a"],
            "schedule": {"type": "cosine_decay", "decay_steps": 20},
            "groups": [
                {
                    "name": "b",
                    "match": "^b",
                    "optimizer": self.optimizers["b"],
                    "schedule": {"type": "exponential", "gamma": 0.9},
                }
            ],
            "dense": {name: normal(self.rng, *shape) for name, shape in self.shapes.items()},
            "tables": {name: {"dim": dim, "init": "normal"} for name, dim in self.dims.items()},
            "mode": {**mode, "accumulate": self.accumulate},
            "start_step": self.start,
        }

    def rates(self, step):
        factors = {"a": (1 + math.cos(math.pi * step / 20)) / 2, "b": 0.9**step}
        return {
            name: self.optimizers[name[0]]["lr"] * factors[name[0]]
            for name in self.shapes | self.dims
        }

    def random_push(self):
        """None is a skip."""
        draw = self.draw
        if self.workers and draw.random() < 0.15:
            return None
        scale = draw.choice([None, 1024, 0.3])
        dense = {n: normal(self.rng, *s) * (scale or 1) for n, s in self.shapes.items()}
        sparse = {}
        for name, dim in self.dims.items():
            ids = draw.choices(IDS, k=draw.randrange(8))
            sparse[name] = (ids, normal(self.rng, len(ids), dim) * (scale or 1))
        return {
            "dense": {name: g for name, g in dense.items() if draw.random() < 0.8},
            "sparse": {name: g for name, g in sparse.items() if draw.random() < 0.8},
            "weight": draw.choice([None, 1, 7, 32]) if self.weighted else None,
            "loss_scale": scale,
        }


def combine(pushes_by_rank):
    pushes = [push for own in pushes_by_rank for push in own if push]
    if any(push["weight"] for push in pushes):
        divisor = sum(push["weight"] or 1 for push in pushes)
    else:
        divisor = sum(any(own) for own in pushes_by_rank)
    total = defaultdict(float)
    for push in pushes:
        factor = np.float64((push["weight"] or 1) / (push["loss_scale"] or 1) / divisor)
        for name, gradient in push["dense"].items():
            total[name, None] += np.float64(gradient) * factor
        for name, (ids, rows) in push["sparse"].items():
            for row_id, row in zip(ids, rows, strict=True):
                total[name, row_id] += np.float64(row) * factor
    return total


def read(job, tables, average=False):
    units = {(name, None): weights for name, weights in job.pull(average=average).items()}
    for name, rows in job.lookup(dict.fromkeys(tables, IDS), average=average).items():
        units |= {(name, row_id): row for row_id, row in zip(IDS, rows, strict=True)}
    return units


def send(job, pushes):
    return [job.push(**push) if push else job.skip() for push in pushes]


@pytest.mark.filterwarnings("ignore::paramd.ConfigWarning")
@pytest.mark.parametrize("seed", range(80))
def test_random_job_follows_the_model(client, new_job, seed):
    scenario = Scenario(seed)
    jobs = [new_job(**scenario.options())]
    jobs += [client.open_job(jobs[0].name) for _ in range(scenario.workers - 1)]
    optimizers = {name: scenario.optimizers[name[0]] for name in scenario.shapes | scenario.dims}
    model = reference.Model(read(jobs[0], scenario.dims), optimizers)

    for step in range(scenario.start, scenario.start + 6):
        pushes = [[scenario.random_push() for _ in range(scenario.accumulate)] for _ in jobs]
        for results in together(*(partial(send, *pair) for pair in zip(jobs, pushes, strict=True))):
            seen = [(result.step, result.applied) for result in results]
            assert seen == [(step, False)] * (scenario.accumulate - 1) + [(step + 1, True)]
        model.apply(combine(pushes), scenario.rates(step), step)

    for key, weights in read(jobs[-1], scenario.dims).items():
        assert_matches(weights, model.units[key].w)
    if any("average" in optimizer for optimizer in scenario.optimizers.values()):
        for key, weights in read(jobs[-1], scenario.dims, average=True).items():
            assert_matches(weights, model.units[key].average)
