"""Narrow wire formats, and gradients at the edges of float32."""

import ml_dtypes
import numpy as np
import pytest
from support import reference
from support.common import SPANNING, assert_matches, assert_same_bits, normal

import paramd

NARROW = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def rounded(values, wire):
    with np.errstate(over="ignore"):
        return values.astype(NARROW[wire]).astype(np.float32)


def around_every_value(wire):
    """Each value of the format, each tie between two, and the floats next to those."""
    exact = np.arange(2**15, dtype=np.uint16).view(NARROW[wire]).astype(np.float32)
    exact = exact[np.isfinite(exact)]
    points = np.concatenate([exact, exact[:-1] + np.diff(exact) / 2, np.float32([65520, 3.4e38])])
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([points, -points, np.float32([np.inf, -np.inf])])


@pytest.mark.parametrize("wire", NARROW)
def test_reads_round_to_nearest_even_and_the_master_stays_float32(client, new_job, wire):
    values = around_every_value(wire)
    values = values[np.abs(values) < 1e12]
    job = new_job(dense={"w": values}, tables={"t": {"dim": 8}}, pull_dtype=wire)
    assert_same_bits(job.pull()["w"], rounded(values, wire))
    rows = values[::3][:40_000].reshape(-1, 8)
    job.assign_rows("t", range(len(rows)), rows)
    assert_same_bits(job.lookup("t", range(len(rows))), rounded(rows, wire))
    assert_same_bits(client.open_job(job.name).pull()["w"], values)


@pytest.mark.parametrize("wire", NARROW)
@pytest.mark.parametrize(("accumulate", "loss_scale"), [(1, None), (1, 4), (2, None)])
def test_gradients_are_rounded_once(new_job, wire, accumulate, loss_scale):
    rng = np.random.default_rng(0)
    initial, gradient, rows = normal(rng, SPANNING), normal(rng, SPANNING), normal(rng, 9, 5)
    job = new_job(
        dense={"w": initial},
        tables={"t": {"dim": 5, "init": "zeros"}},
        mode={"accumulate": accumulate},
        push_dtype=wire,
    )
    for _ in range(accumulate):
        job.push({"w": gradient}, {"t": (range(9), rows)}, loss_scale=loss_scale)
    factor = accumulate / (loss_scale or 1)
    assert_same_bits(job.pull()["w"], initial - factor * rounded(gradient, wire))
    assert_same_bits(job.lookup("t", range(9)), -factor * rounded(rows, wire))


@pytest.mark.parametrize("wire", NARROW)
def test_nan_survives_narrowing_and_is_refused(new_job, wire):
    job = new_job(dense={"w": [0.0, 0.0]}, push_dtype=wire)
    with pytest.raises(paramd.InvalidArgumentError, match="element 1 is NaN"):
        job.push({"w": np.uint32([0, 0x7F800001]).view(np.float32)})


def test_float16_overflow_is_explained(new_job):
    with pytest.raises(paramd.InvalidArgumentError, match="above 65504"):
        new_job(dense={"w": [0.0]}, push_dtype="float16").push({"w": [1e5]})


OPTIMIZERS = [{"type": kind} for kind in reference.DEFAULTS] + [
    {"type": "adan", "variant": "keras"},
    {"type": "sgd", "momentum": 0.9, "clipnorm": 1},
    {"type": "adam", "global_clipnorm": 1, "average": "ema"},
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
@pytest.mark.parametrize("size", [1e-45, 1e-39, 1e-30, 1e-20, 1e12])
def test_extreme_gradients_are_applied_correctly_with_denormals_as_zero(clients, optimizer, size):
    optimizer = {"lr": 0.01, **optimizer}
    initial = np.float32([0, 1, -1, 0.5, 0])
    job = clients[1].open_job(
        "x", optimizer=optimizer, dense={"w": initial}, tables={"t": {"dim": 5}}
    )
    job.assign_rows("t", [3], [initial])
    units = [("w", None), ("t", 3)]
    model = reference.Model(dict.fromkeys(units, initial), dict.fromkeys("wt", optimizer))
    extreme = np.float32(size) * np.float32([1, 1, -1, 0, 0])
    # Ordinary steps come last, and would show NaN or infinity that had hidden in the state.
    for step, gradient in enumerate([extreme, extreme, np.ones(5), np.ones(5)]):
        job.push({"w": gradient}, {"t": ([3], [gradient])})
        counted = np.where(np.abs(gradient) < np.finfo(np.float32).smallest_normal, 0, gradient)
        model.apply(dict.fromkeys(units, counted), dict.fromkeys("wt", 0.01), step)
        assert_matches(job.pull()["w"], model.units["w", None].w)
        assert_matches(job.lookup("t", 3), model.units["t", 3].w)


@pytest.mark.parametrize("kind", reference.DEFAULTS)
def test_the_largest_sums_and_the_smallest_epsilon_leave_the_state_finite(clients, kind):
    eps = {"eps": 1e-300} if "eps" in reference.DEFAULTS[kind] else {}
    job = clients[1].open_job("x", optimizer={"type": kind, **eps}, tables={"t": {"dim": 4}})
    for row in ([0, 1e-30, 1e-20, 0], [1e12, -1e12, 0, 1e-30], [-1e12, -1e12, 0, 0], [1, 1, 1, 1]):
        job.push(sparse={"t": (np.zeros(5000, int), np.tile(row, (5000, 1)))}, weight=1e12)
        assert np.isfinite(job.lookup("t", 0)).all()


def test_ftrl_passes_over_a_step_whose_rate_is_zero(new_job):
    jobs = [
        new_job(optimizer={"type": "ftrl", "lr": 0.5}, dense={"w": [1.0, -2.0]}) for _ in range(2)
    ]
    for gradient in ([1.0, 0.5], [-0.25, 2.0]):
        before = jobs[0].pull()["w"].tolist()
        assert jobs[0].push_pull({"w": [3.0, 0.0]}, lr=0).weights["w"].tolist() == before
        idled, plain = (job.push_pull({"w": gradient}, lr=0.5).weights["w"] for job in jobs)
        assert idled.tolist() == plain.tolist() != before


def test_ftrl_keeps_a_weight_until_its_sum_is_above_zero(new_job):
    optimizer = {"type": "ftrl", "lr": 0.5, "initial_accumulator_value": 0}
    job = new_job(optimizer=optimizer, dense={"w": [1.0, 2.0, 3.0]})
    assert job.push_pull({"w": [0, 1e-25, 4]}).weights["w"].tolist() == [1, 2, 2.5]
    assert job.push_pull({"w": [4, -4, 0]}).weights["w"].tolist() == [0.5, 2.5, 2.5]


def test_a_gradient_of_1e30_is_refused_unless_its_loss_scale_explains_it(new_job):
    job = new_job(dense={"w": [0.0]})
    with pytest.raises(paramd.InvalidArgumentError, match=r"1e\+30.*at most 1e\+12"):
        job.push({"w": [1e30]})
    assert job.push_pull({"w": [2.0**60]}, loss_scale=2.0**30).weights["w"] == [-(2**30)]
