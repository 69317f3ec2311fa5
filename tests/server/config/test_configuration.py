"""Configuration as people write it."""

import json

import numpy as np
import pytest

import paramd


@pytest.fixture
def canonical(clients):
    def read(**options):
        options = {"optimizer": "sgd", **options} if "config" not in options else options
        return clients[1].open_job("c", if_exists="replace", **options).describe().config

    return read


SPELLINGS = [
    ("optimizer", "Adan", {"type": "adan", "lr": 1e-3, "beta1": 0.98, "weight_decay": 0}),
    (
        "optimizer",
        {"type": "AdamW", "betas": (0.8, 0.9)},
        {"type": "adamw", "beta1": 0.8, "beta2": 0.9},
    ),
    ("optimizer", {"type": "adan", "betas": np.array([0.5, 0.25, 0.75])}, {"beta3": 0.75}),
    (
        "optimizer",
        {"type": "Adam", "learning_rate": "1e-4", "beta_1": 0.5, "epsilon": 1e-7},
        {"lr": 1e-4, "beta1": 0.5, "eps": 1e-7},
    ),
    (
        "optimizer",
        {"type": "adam", "foreach": None, "maximize": False, "clipnorm": None},
        {"clipnorm": 0},
    ),
    (
        "optimizer",
        {"type": "RowWiseAdagrad", "lr": np.float32(0.5)},
        {"type": "rowwise_adagrad", "lr": 0.5},
    ),
    (
        "schedule",
        {"type": "CosineAnnealingLR", "T_max": 1e3},
        {"type": "cosine_annealing", "T_max": 1000},
    ),
    ("optimizer", {"type": "RMSprop", "rho": 0.5}, {"type": "rmsprop", "alpha": 0.5}),
    ("schedule", {"type": "MultiStepLR", "milestones": range(5, 20, 10)}, {"milestones": [5, 15]}),
    ("schedule", {"type": "PolynomialLR", "total_iters": 9}, {"steps": 9, "end_learning_rate": 0}),
    ("schedule", {"type": "StepLR", "step_size": np.int64(3), "last_epoch": -1}, {"step_size": 3}),
    ("mode", {"type": "Sync", "workers": 2.0}, {"type": "sync", "workers": 2}),
]


@pytest.mark.parametrize(("section", "written", "expected"), SPELLINGS)
def test_spellings(canonical, section, written, expected):
    assert expected.items() <= canonical(**{section: written})[section].items()


FAULTS = [
    ({"optimizer": "adann"}, "unknown type 'adann'; did you mean 'adan'"),
    ({"optimizer": {"type": "adan", "wieght_decay": 1}}, "did you mean 'weight_decay'"),
    ({"optimizer": {"type": "adam", "beta1": 1}}, "'beta1' must be in [0, 1), but is 1"),
    ({"optimizer": {"type": "adam", "eps": 0}}, "'eps' must be above 0, but is 0"),
    ({"optimizer": {"type": "adam", "lr": float("nan")}}, "'lr' must be at least 0, but is NaN"),
    ({"optimizer": {"type": "adam", "lr": "fast"}}, "'lr' must be a number, but is 'fast'"),
    ({"optimizer": {"type": "adam", "lr": 1, "learning_rate": 2}}, "both set 'lr'"),
    ({"optimizer": {"type": "adan", "betas": (0.9, 0.9)}}, "'betas' must be a list of 3 numbers"),
    ({"optimizer": {"type": "adam", "maximize": True}}, "negate the loss"),
    ({"optimizer": {"type": "adabound", "lr": 0}}, "'lr' must be above 0"),
    ({"optimizer": {"type": "adabound", "gamma": 1}}, "'gamma' must be in (0, 1)"),
    ({"optimizer": {"type": "rmsprop", "momentum": 1.5}}, "'momentum' must be in [0, 1]"),
    ({"optimizer": {"type": "ftrl", "learning_rate_power": 0.5}}, "'learning_rate_power' must be"),
    ({"optimizer": {"type": "qhm", "nu": 1.5}}, "'nu' must be in [0, 1]"),
    ({"optimizer": {"type": "qhm", "weight_decay_type": "l2"}}, "one of 'grad', 'direct'"),
    ({"optimizer": {"type": "sgd", "nesterov": True}}, "'nesterov' needs 'momentum'"),
    ({"optimizer": {"type": "sgd", "clipnorm": 1, "clipvalue": 1}}, "only one of"),
    ({"optimizer": {"type": "adan", "double_decay": True}}, "needs the variant 'keras'"),
    ({"optimizer": {"lr": 1}, "dense": {"w": [0]}}, "optimizer has no 'type'"),
    ({"schedule": {"type": "cosine_decay"}}, "'decay_steps' is required"),
    ({"schedule": {"type": "cosine_decay", "decay_step": 9}}, "did you mean 'decay_steps'"),
    ({"schedule": {"type": "step", "step_size": 2.5}}, "'step_size' must be a whole number"),
    ({"schedule": {"type": "multistep", "milestones": [5, 5]}}, "milestones must increase"),
    ({"schedule": {"type": "warmup", "scheduler": {"type": "plateau"}}}, "cannot be part of"),
    (
        {"schedule": {"type": "chained", "schedulers": [{"type": "step"}]}},
        "schedulers[0]: 'step_size'",
    ),
    ({"schedule": {"type": "lambda", "points": lambda step: 1}}, "schedule.points is a function"),
    ({"mode": "sync"}, "'workers' is required"),
    ({"tables": {"t": 64}}, 'a map such as {"dim": 64}'),
    ({"tables": {"t": {"dim": 0}}}, "'dim' must be a whole number in [1, 262144]"),
    ({"tables": {"../t": {"dim": 1}}}, "may not have '..'"),
    ({"tables": {"w": {"dim": 1}}, "dense": {"w": [0]}}, "'w' is used twice"),
    ({"config": {"optimiser": "sgd"}}, "did you mean 'optimizer'"),
    ({"push_dtype": "bf8"}, "push_dtype must be one of"),
    ({"start_step": -1}, "start step must be in"),
]


@pytest.mark.parametrize(("options", "complaint"), FAULTS)
def test_faults_are_named(clients, canonical, options, complaint):
    with pytest.raises(paramd.InvalidArgumentError) as caught:
        canonical(**options)
    assert complaint in str(caught.value)
    assert clients[1].list_jobs() == []


RECIPE = {
    "optimizer": {"type": "Adan", "betas": [0.9, 0.8, 0.7]},
    "schedule": {"type": "CosineAnnealingLR", "T_max": 1e3},
    "tables": {"café": {"dim": 4}},
    "seed": 2**64 - 1,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_means_the_same_as_python(canonical, tmp_path, encoding, newline):
    path = tmp_path / "job.json"
    text = "// A comment.\n" + json.dumps(RECIPE, indent=2, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline=newline)
    assert canonical(config=path) == canonical(**RECIPE)
    assert canonical(config=path, seed=3)["seed"] == 3


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"seed": 1,\n"seed": 2}', "'seed' appears twice"),
        ('{"seed": 1\n"mode": 2}', "line 2"),
        ("[]", "must be a map"),
        ("[" * 10**5, "nests too deeply"),
    ],
    ids=["twice", "comma", "list", "deep"],
)
def test_faults_in_a_file_name_it(tmp_path, text, complaint):
    path = tmp_path / "job.json"
    path.write_text(text)
    with pytest.raises(paramd.InvalidArgumentError, match=f"job.json: .*{complaint}"):
        paramd.load_config(path)
