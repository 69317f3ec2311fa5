"""Every golden case through real servers."""

import json
import math

import numpy as np
import pytest
from support import reference
from support.common import BLOCK, ROOT, assert_matches, assert_same_bits


def cases(name):
    loaded = json.loads((ROOT / f"tests/golden/{name}.json").read_text())["cases"]
    return pytest.mark.parametrize("case", loaded, ids=[case["name"] for case in loaded])


def optimizer_of(case):
    return {"type": case["optimizer"], "lr": case["base_lr"], **case["hyper"]}


def recipe_of(case):
    points = [[step, rate / case["base_lr"]] for step, rate in enumerate(case["lr"])]
    return {"optimizer": optimizer_of(case), "schedule": {"type": "lambda", "points": points}}


def split(case, flat, dtype=np.float32):
    ends = np.cumsum([math.prod(tensor["shape"]) for tensor in case["tensors"]])
    parts = np.split(np.array(flat, dtype), ends[:-1])
    return {
        t["name"]: part.reshape(t["shape"]) for t, part in zip(case["tensors"], parts, strict=True)
    }


def join(arrays):
    return np.concatenate([array.ravel() for array in arrays])


def spread(array):
    """Puts zeros between the rows, which changes no norm, until they span three blocks."""
    rows = array.reshape(-1, 1) if array.ndim == 1 else array
    wide = np.zeros((len(rows), 3 * BLOCK // array.size, *rows.shape[1:]), np.float32)
    wide[:, 0] = rows
    return wide.reshape(-1, *array.shape[1:])


@cases("optimizers")
@pytest.mark.parametrize("spanning", [False, True], ids=["as-given", "across-blocks"])
def test_dense(new_job, case, spanning):
    initial = split(case, case["w0"])
    # Row-wise Adagrad takes a mean over a whole vector, which zeros would change.
    keeps_vectors = case["optimizer"] == "rowwise_adagrad"
    wide = {name for name, w in initial.items() if spanning and (w.ndim > 1 or not keeps_vectors)}

    def send(flat):
        return {name: spread(a) if name in wide else a for name, a in split(case, flat).items()}

    def receive(weights):
        return join(w[:: len(w) // len(initial[name])] for name, w in weights.items())

    job = new_job(**recipe_of(case), dense=send(case["w0"]))
    expected = dict(zip(case["expected_steps"], case["expected_w"], strict=True))
    for step, gradient in enumerate(case["grads"]):
        result = job.push_pull(send(gradient))
        assert result.step == step + 1
        assert result.lr == pytest.approx(case["lr"][step], rel=1e-14)
        if step in expected:
            assert_matches(receive(result.weights), expected.pop(step))
    assert not expected
    if "expected_avg" in case:
        assert_matches(receive(job.pull(average=True)), case["expected_avg"])


@cases("sparse")
def test_sparse(new_job, case):
    [(name, initial)] = split(case, case["w0"]).items()
    ids = np.arange(len(initial))
    job = new_job(**recipe_of(case), tables={name: {"dim": initial.shape[1]}})
    job.assign_rows(name, ids, initial)
    expected = dict(zip(case["expected_steps"], case["expected_w"], strict=True))
    for step, push in enumerate(case["steps"]):
        assert job.push(sparse={name: (push["ids"], push["grads"])}).step == step + 1
        if step in expected:
            assert_matches(job.lookup(name, ids).ravel(), expected.pop(step))
    assert not expected
    untouched = np.array(case["expected_t"]) == 0
    assert_same_bits(job.lookup(name, ids)[untouched], initial[untouched])
    if "expected_avg" in case:
        assert_matches(job.lookup(name, ids, average=True).ravel(), case["expected_avg"])


@cases("schedules")
def test_schedule_is_served_previewed_and_applied(client, new_job, case):
    base, expected, metrics = case["base_lr"], case["expected_lr"], case.get("metrics", [])

    def check(rates):
        np.testing.assert_allclose(rates, expected, rtol=1e-12, atol=1e-12 * base)

    check(client.preview_schedule(case["schedule"], 0, len(expected), lr=base, metrics=metrics))
    # A row that starts at 0 and gets the gradient -1 ends at the rate, on whatever shard it is.
    job = new_job(
        optimizer={"type": "sgd", "lr": base},
        schedule=case["schedule"],
        tables={"probe": {"dim": 1, "init": "zeros"}},
    )
    ids = np.arange(6 * len(expected)).reshape(-1, 6)
    served = []
    for step in range(len(expected)):
        served.append(job.learning_rate())
        assert job.push(sparse={"probe": (ids[step], -np.ones((6, 1)))}).lr == served[-1]
        if step < len(metrics):
            job.report_metric(metrics[step])
    check(served)
    check(job.learning_rates(0, len(expected)))
    assert (job.lookup("probe", ids)[..., 0] == np.float32(served)[:, None]).all()


@cases("optimizers")
def test_the_double_precision_model_of_the_property_tests(case):
    def by_unit(flat):
        return {(name, None): array for name, array in split(case, flat, np.float64).items()}

    names = [tensor["name"] for tensor in case["tensors"]]
    model = reference.Model(by_unit(case["w0"]), dict.fromkeys(names, optimizer_of(case)))
    for step in range(case["expected_steps"][-1] + 1):
        model.apply(by_unit(case["grads"][step]), dict.fromkeys(names, case["lr"][step]), step)
    final = join(unit.w for unit in model.units.values())
    np.testing.assert_allclose(final, case["expected_w"][-1], rtol=1e-10, atol=1e-10)
