"""Groups, freezing, exclusion from decay, and averages."""

import numpy as np
import pytest
from support.common import SPANNING, assert_matches, assert_same_bits, normal

import paramd

ONE = [1.0]


def values(job):
    return {name: weights.item() for name, weights in job.pull().items()}


def test_the_first_matching_group_takes_a_name_and_inherits_the_rest(new_job):
    dense = dict.fromkeys(["head.w", "head.bias", "body.w"], ONE)
    job = new_job(
        optimizer={"type": "sgd", "lr": 0.5, "weight_decay": 1},
        schedule={"type": "constant", "factor": 0.5},
        groups=[
            {
                "name": "biases",
                "match": "bias$",
                "optimizer": {"type": "sgd", "lr": 4},
                "schedule": {},
            },
            {"name": "head", "match": "^head", "optimizer": {"lr": 1}},
        ],
        dense=dense,
    )
    assert job.push(dense).rates == {"default": 0.25, "biases": 4, "head": 0.5}
    assert values(job) == {"head.w": 0, "head.bias": -3, "body.w": 0.5}
    assert job.learning_rate(9, group="head") == 1
    with pytest.raises(paramd.InvalidArgumentError, match="give lr by group"):
        job.push(dense, lr=1)
    assert job.push(dense, lr={"head": 0}).rates["head"] == 0


def test_freezing_drops_gradients_until_it_is_lifted(new_job):
    dense = {"backbone": ONE, "head": ONE}
    job = new_job(
        optimizer={"type": "sgd", "lr": 1, "global_clipnorm": 1},
        groups=[{"name": "fixed", "match": "backbone|rows", "frozen": True}],
        dense=dense,
        tables={"rows": {"dim": 1}},
    )
    job.push({"backbone": [100], "head": ONE}, {"rows": ([1], [ONE])})
    assert values(job) == {"backbone": 1, "head": 0}
    assert job.describe().tables["rows"].rows == 0
    assert job.configure(group="fixed", frozen=False) == 1
    job.push({"backbone": ONE})
    assert values(job) == {"backbone": 0, "head": 0}


def test_patterns_that_match_nothing_are_reported(new_job):
    with pytest.warns(paramd.ConfigWarning) as caught:
        new_job(
            optimizer={"type": "adamw", "exclude_from_weight_decay": ["w", "LayerNorm"]},
            groups=[{"name": "tables", "match": "^emb"}],
            dense={"w": ONE},
        )
    first, second = (str(warning.message) for warning in caught)
    assert "'^emb' of group 'tables' matches nothing" in first
    assert "'LayerNorm' in exclude_from_weight_decay matches nothing" in second
    assert caught[0].filename.endswith("conftest.py")


def test_a_bad_pattern_is_named(new_job):
    with pytest.raises(paramd.InvalidArgumentError, match=r"'\*\.bias' is not a valid RE2"):
        new_job(groups=[{"match": "*.bias"}])


@pytest.mark.parametrize("average", ["ema", "thinc"])
def test_reading_averages_does_not_disturb_training(new_job, average):
    def train(peek):
        rng = np.random.default_rng(0)
        initial = normal(rng, SPANNING)
        optimizer = {"type": "adan", "lr": 0.1, "average": average}
        job = new_job(optimizer=optimizer, dense={"w": initial}, tables={"t": {"dim": 4}})
        assert_same_bits(job.pull(average=True)["w"], initial)
        assert_same_bits(job.lookup("t", [1], average=True), job.lookup("t", [1]))
        for _ in range(3):
            job.push_pull(
                {"w": normal(rng, SPANNING)}, {"t": ([1], normal(rng, 1, 4))}, average=peek
            )
            job.lookup("t", [1, 2], average=peek)
        return job.pull()["w"], job.lookup("t", [1, 2])

    for peeked, plain in zip(train(True), train(False), strict=True):
        assert_same_bits(peeked, plain)


def test_a_group_without_an_average_gives_its_weights(new_job):
    dense = {"averaged": ONE, "plain": ONE}
    groups = [{"match": "averaged", "optimizer": {"use_ema": True, "ema_momentum": 0.75}}]
    weights = new_job(groups=groups, dense=dense).push_pull(dense, average=True).weights
    assert_matches([weights["averaged"], weights["plain"]], [[0.75], [0]])
