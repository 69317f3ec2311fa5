"""The extension that deduplicates, pools and scatters, against plain NumPy."""

import numpy as np
import pytest

import paramd
from paramd import _pooling

LEAST, MOST = -(2**63), 2**63 - 1


@pytest.mark.parametrize("size", [0, 1, 128, 129, 5000])
def test_ids_of_any_spread_are_deduplicated_as_by_numpy(size):
    rng = np.random.default_rng(size)
    spreads = [
        np.full(size, 7),
        rng.integers(-50, 50, size),
        rng.integers(0, 2**22 + 1, size),
        rng.choice(rng.integers(LEAST, MOST, size + 1), size),
        rng.choice([LEAST, -1, 0, MOST], size),
        # Clusters within clusters, which take the sort to its full depth.
        sum(rng.integers(0, 3, size) << shift for shift in (0, 20, 40, 61)),
    ]
    for ids in spreads:
        for padding in (None, 7, *ids[:1].tolist()):
            distinct, places = _pooling.deduplicate(ids, padding)
            is_real = ids != padding
            assert np.array_equal(distinct, np.unique(ids[is_real]))
            assert np.array_equal(distinct[places[is_real]], ids[is_real])
            assert (places[~is_real] == -1).all()


@pytest.mark.parametrize("width", [1, 7, 8, 32, 75])
@pytest.mark.parametrize("form", ["sum", "mean", "weighted"])
def test_sums_have_the_bits_of_a_plain_loop(width, form):
    rng = np.random.default_rng(width)
    offsets = np.concatenate([[0], rng.integers(0, 5, 12).cumsum()])
    places = rng.integers(-1, 6, offsets[-1])
    rows, gradient = (rng.standard_normal((n, width), np.float32) for n in (6, 12))
    weights = rng.standard_normal(places.size, np.float32) if form == "weighted" else None
    expected, expected_gradients = np.zeros_like(gradient), np.zeros_like(rows)
    for bag in range(12):
        members = [i for i in range(*offsets[bag : bag + 2]) if places[i] >= 0]
        divisor = np.float32(max(len(members), 1) if form == "mean" else 1)
        for i in members:
            weight = np.float32(1) if weights is None else weights[i]
            expected[bag] += weight * rows[places[i]]
            expected_gradients[places[i]] += weight * (gradient[bag] / divisor)
        expected[bag] /= divisor

    wider, gradients = np.full((12, width + 2), 9, np.float32), np.zeros_like(rows)
    _pooling.pool(places, offsets, weights, form == "mean", rows, wider[:, 1:-1])
    _pooling.scatter(places, offsets, weights, form == "mean", gradient, gradients)
    assert np.array_equal(wider[:, 1:-1], expected)
    assert (wider[:, [0, -1]] == 9).all()
    assert np.array_equal(gradients, expected_gradients)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"places": np.array([0, 2])}, "place 2 is outside"),
        ({"places": np.array([0, -2])}, "place -2 is outside"),
        ({"offsets": np.array([0, 1, 3])}, "must ascend"),
        ({"offsets": np.array([0, 2, 1])}, "must ascend"),
        ({"offsets": np.array([-1, 0, 2])}, "must ascend"),
        ({"offsets": np.arange(0)}, "do not make 2 bags"),
        ({"weights": np.ones(1, np.float32)}, "1 weights for 2 ids"),
        ({"rows": np.ones((2, 4), np.float32)}, "width"),
        ({"rows": np.ones((3, 2), np.float32).T}, "row by row"),
        ({"rows": np.ones((2, 3), np.float32)[::-1]}, "row by row"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(change, complaint):
    given = {"places": np.arange(2), "offsets": np.arange(3), "weights": None, "is_mean": False}
    given |= {"rows": np.ones((2, 3), np.float32)} | change
    rows, bags = given.pop("rows"), np.full((2, 3), 5, np.float32)
    with pytest.raises(paramd.InvalidArgumentError, match=complaint):
        _pooling.pool(**given, rows=rows, pooled=bags)
    with pytest.raises(paramd.InvalidArgumentError, match=complaint):
        _pooling.scatter(**given, gradient=bags, row_gradients=rows)
    assert (bags == 5).all()
    assert (rows == 1).all()
