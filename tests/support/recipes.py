"""A job that has every kind of state, and steps for it that depend only on their number."""

import numpy as np

from support.common import BLOCK, SPANNING, assert_same_bits, normal

IDS = np.arange(-50, 150)


def rich_job(size=SPANNING, **options):
    """No rule takes a norm across shards, so any number of them gives the same bits."""
    rng = np.random.default_rng(0)
    return {
        "optimizer": {"type": "adan", "lr": 0.01, "weight_decay": 0.02, "average": "ema"},
        "schedule": {"type": "plateau", "patience": 2, "factor": 0.5, "cooldown": 1},
        "groups": [
            {
                "name": "rowwise",
                "match": "^(items|matrix)$",
                "optimizer": {"type": "rowwise_adagrad", "average": "thinc"},
                "schedule": {"type": "cosine_decay", "decay_steps": 50},
            }
        ],
        "dense": {
            "w": normal(rng, size),
            "matrix": normal(rng, size // 100, 100),
            "scalar": 1.0,
            "empty": np.zeros((0, 3)),
        },
        "buffers": {"mask": [-np.inf, 0.0]},
        "tables": {"users": {"dim": 5}, "items": {"dim": 4, "init": "normal"}},
        "seed": 7,
        **options,
    }


def wide_rows_job(**options):
    """Every norm spans shards."""
    return {
        "optimizer": {"type": "lamb", "lr": 0.01, "global_clipnorm": 10},
        "groups": [{"match": "matrix", "optimizer": {"type": "rowwise_adagrad"}}],
        "dense": {"w": np.ones(SPANNING), "matrix": np.ones((2, BLOCK + 9)), "scalar": 1.0},
        "tables": {"users": {"dim": 5}, "items": {"dim": 4}},
        **options,
    }


def gradient(job, step):
    rng = np.random.default_rng(step)
    shapes = {name: tensor.shape for name, tensor in job.describe().tensors.items()}
    # The scalar misses some steps, so its count of updates is its own.
    names = ["w", "matrix"] + ["scalar"] * (step % 2)
    return {
        "dense": {name: normal(rng, *shapes[name]) for name in names},
        "sparse": {
            "users": (rng.choice(IDS, 30), normal(rng, 30, 5)),
            "items": (rng.choice(IDS, 30), normal(rng, 30, 4)),
        },
    }


def train(job, steps):
    for step in steps:
        result = job.push(**gradient(job, step))
        job.report_metric(1 + 0.01 * step)
    return result


def weights(source, averages=True):
    """Of a job or a checkpoint."""
    found = {}
    for average in [False, True][: 1 + averages]:
        rows = source.lookup({"users": IDS, "items": IDS}, average=average)
        for name, values in (source.pull(average=average) | rows).items():
            found[name, average] = values
    return found


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert_same_bits(actual[key], values)
