"""Reading a job's optimizer state and tables, and loading them in place."""

import copy
import dataclasses

import grpc
import numpy as np
import pytest
from support.common import BLOCK, assert_same_bits, normal, together
from support.recipes import IDS, rich_job, train, wide_rows_job
from support.states import (
    assert_same_arrays,
    assert_same_saved,
    assert_same_state,
    load,
    rows_of,
    save,
)
from support.stock_client import StockWorker
from support.tables import EVICTING_JOB, evolve

import paramd
from paramd import OptimizerState
from paramd.state import initial_rows

MOMENTS = ["exp_avg", "exp_avg_sq"]
RULES = [
    ({"type": "sgd"}, []),
    ({"type": "sgd", "momentum": 0.9, "dampening": 0.1}, ["momentum_buffer"]),
    ({"type": "keras_sgd", "momentum": 0.9}, ["velocity"]),
    ({"type": "qhm"}, ["momentum_buffer"]),
    ({"type": "adagrad", "initial_accumulator_value": 0.1}, ["sum"]),
    ({"type": "rowwise_adagrad", "average": "ema"}, ["average", "sum"]),
    ({"type": "adam", "amsgrad": True}, [*MOMENTS, "max_exp_avg_sq"]),
    ({"type": "adamw", "average": "ema"}, [*MOMENTS, "average"]),
    ({"type": "adabound"}, MOMENTS),
    ({"type": "lamb"}, MOMENTS),
    ({"type": "adan"}, ["exp_avg", "exp_avg_diff", "exp_avg_sq", "previous_grad"]),
    ({"type": "rmsprop", "centered": True}, ["square_avg", "grad_avg"]),
    (
        {"type": "rmsprop", "variant": "keras", "momentum": 0.5, "centered": True},
        ["square_avg", "momentum", "grad_avg"],
    ),
    ({"type": "delayed_nesterov", "delay": 3}, ["momentum_buffer", "grad_sum"]),
    ({"type": "lion"}, ["exp_avg"]),
    ({"type": "ftrl"}, ["sum", "linear"]),
]
ADAM = {"optimizer": "adam", "dense": {"w": np.ones(3)}, "tables": {"t": {"dim": 2, "rows": 50}}}


def step(job, ids=(1, 2)):
    return job.push({"w": np.ones(3)}, {"t": (ids, np.ones((len(ids), 2)))})


@pytest.mark.parametrize(("optimizer", "slots"), RULES, ids=lambda value: str(value)[:30])
@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1)])
def test_a_run_goes_on_in_another_job_with_the_same_bits(clients, first, second, optimizer, slots):
    # A norm that spans shards is summed in another order on another number of them.
    size = 500 if optimizer["type"] in ("lamb", "rowwise_adagrad") else 2 * BLOCK + 100
    options = rich_job(size, optimizer=optimizer | {"lr": 0.01})
    whole = clients[first].open_job("whole", **options)
    train(whole, range(5))
    saved = save(whole)
    assert list(saved[2].tensors["w"]) == ["updates", *slots]
    assert list(saved[2].tables["users"]) == ["ids", "updates", "idle", *slots]
    assert [saved[2].tensors[name]["updates"] for name in ("w", "scalar")] == [5, 2]

    options |= {"seed": 8, "schedule": None}
    resumed = clients[second].open_job("resumed", **options)
    train(resumed, range(20, 22))
    load(resumed, saved, state_first=first == 1)
    assert_same_saved(save(resumed), saved)
    results = [train(job, range(5, 10)) for job in (whole, resumed)]
    assert results[0].rates == results[1].rates
    assert results[1].rates["default"] < 0.01
    assert_same_saved(save(resumed), save(whole))
    assert_same_bits(resumed.lookup("items", IDS), whole.lookup("items", IDS))
    assert not clients[second].open_job("resumed", **options).created


@pytest.mark.parametrize("state_first", [False, True])
@pytest.mark.parametrize(
    ("options", "run"), [(EVICTING_JOB, evolve), (wide_rows_job(), train)], ids=["evicting", "wide"]
)
def test_loading_an_older_state_rolls_the_job_back(new_job, caplog, options, run, state_first):
    job = new_job(**options)
    run(job, range(5))
    saved = save(job)
    run(job, range(5, 10))
    expected = save(job)
    observer = job._client.open_job(job.name, role="observer")
    watched = observer.watch_learning_rate(timeout=20)
    assert next(watched).step == 10

    load(job, saved, state_first)
    assert next(watched).step == 5
    assert_same_saved(save(observer), saved)
    run(job, range(5, 10))
    assert_same_saved(save(job), expected)
    assert "recovered" not in caplog.text


def test_admission_and_idleness_move_to_another_number_of_shards(clients):
    whole = clients[1].open_job("j", **EVICTING_JOB)
    evolve(whole, range(5))
    resumed = clients[3].open_job("j", **EVICTING_JOB, seed=1)
    load(resumed, save(whole))
    for job in (whole, resumed):
        evolve(job, range(5, 10))
    states = [job.optimizer_state("idle") for job in (resumed, whole)]
    assert states[0].tables["idle"]["candidate_ids"].size > 0
    assert_same_state(*states)
    assert_same_bits(rows_of(resumed, "idle")[1], rows_of(whole, "idle")[1])


def test_a_table_is_loaded_from_a_checkpoint_in_batches(stored):
    _, client = stored(2)
    table = {"dim": 64, "admit_after": 2, "max_idle_steps": 5, "init": "normal"}
    source = client.open_job("a", optimizer="adam", tables={"t": table}, durability="checkpoint")
    for count in (20_000, 15_000):
        source.push(sparse={"t": (np.arange(count), np.ones((count, 64)))})
    checkpoint = client.open_checkpoint("a", source.checkpoint())
    expected = save(source)
    assert_same_saved(save(checkpoint), expected)

    job = client.open_job("b", optimizer="adamw", tables={"u": table | {"init": "zeros"}})
    job.assign_rows("u", [-1, 3], np.ones((2, 64)))
    job.load_table("u", rows=checkpoint, state=checkpoint, source_name="t")
    assert_same_arrays(job.optimizer_state().tables["u"], expected[2].tables["t"])
    ids = np.arange(-5, 20_005)
    assert_same_bits(job.lookup("u", ids), checkpoint.lookup("t", ids))

    other = client.open_job("c", optimizer="adagrad", tables={"t": table})
    with pytest.raises(paramd.InvalidArgumentError, match=r"'t': .* keeps \[sum\], but"):
        other.load_table("t", rows=checkpoint, state=checkpoint)
    assert other.describe().tables["t"].rows == 0


@pytest.mark.parametrize("with_state", [False, True])
def test_a_load_drops_more_other_rows_than_one_batch_holds(clients, with_state):
    job = clients[1].open_job("j", optimizer="adagrad", tables={"t": {"dim": 1, "init": "zeros"}})
    job.assign_rows("t", [5], [[1]])
    state = job.optimizer_state("t").tables["t"] if with_state else None
    ids = np.arange(300_000)
    job.assign_rows("t", ids[::2], np.ones((ids.size // 2, 1)))
    job.push(sparse={"t": (ids[1::2], np.ones((ids.size // 2, 1)))})
    job.load_table("t", rows=([5], [[7]]), state=state)
    assert job.lookup("t", ids).nonzero()[0].tolist() == [5]
    # A row that has optimizer state stays, unless that is loaded too.
    assert job.describe().tables["t"].rows == (1 if with_state else ids.size // 2)


def test_rows_and_state_load_apart(new_job):
    job = new_job(**ADAM)
    initial = job.lookup("t", [1])[0].tolist()
    step(job)
    state = job.optimizer_state().tables["t"]
    job.load_table("t", rows=([2, 3, 2], [[0, 0], [3, 3], [2, 2]]))
    assert job.lookup("t", [1, 2, 3]).tolist() == [initial, [2, 2], [3, 3]]
    kept = job.optimizer_state().tables["t"]
    assert_same_arrays({key: values[:2] for key, values in kept.items()}, state)

    job.load_table("t", state={})
    assert job.lookup("t", [1, 2, 3]).tolist() == [initial, [2, 2], [3, 3]]
    reset = job.optimizer_state().tables["t"]
    assert reset["ids"].tolist() == [2, 3]
    assert not any(reset[key].any() for key in ["updates", *MOMENTS])


def test_what_a_state_leaves_out_has_a_default(new_job):
    job = new_job(**ADAM | {"optimizer": {"type": "adam", "average": "ema"}})
    step(job)
    tensor = {"updates": 7.0} | dict.fromkeys(MOMENTS, np.ones(3))
    table = {"ids": [4], "updates": 7} | dict.fromkeys(MOMENTS, np.ones((1, 2)))
    job.load_optimizer_state(OptimizerState(None, "", {"w": tensor}, {"t": table}))
    state = job.optimizer_state()
    assert (state.step, state.tensors["w"]["updates"]) == (1, 7)
    assert_same_bits(state.tensors["w"]["average"], job.pull()["w"])
    assert state.tables["t"]["updates"].tolist() == [0, 0, 7]
    assert_same_bits(state.tables["t"]["average"][2:], job.lookup("t", [4]))

    job.load_optimizer_state(OptimizerState(0, tensors={"w": {}}))
    assert not any(values.any() for values in job.optimizer_state("w").tensors["w"].values())
    assert job.optimizer_state([]) == OptimizerState(0, state.schedules)


@pytest.mark.parametrize(
    ("optimizer", "change", "slot"),
    [
        ({"type": "rmsprop", "momentum": 0.5}, {"momentum": 0, "centered": True}, "grad_avg"),
        ({"type": "rmsprop", "momentum": 0.5}, {"variant": "keras"}, "momentum"),
        ({"type": "ftrl"}, {"multiply_linear_by_lr": True}, "scaled_linear"),
    ],
)
def test_a_key_cannot_give_a_slot_another_meaning(new_job, optimizer, change, slot):
    job = new_job(**ADAM | {"optimizer": optimizer})
    before = job.describe().config
    with pytest.raises(paramd.FailedPreconditionError, match=f"needs the state '{slot}'"):
        job.configure(optimizer=change)
    assert job.describe().config == before


def test_a_negative_mean_square_is_not_loaded(new_job):
    job = new_job(**ADAM | {"optimizer": "rmsprop"})
    state = OptimizerState(None, "", {"w": {"updates": 1, "square_avg": -np.ones(3)}})
    with pytest.raises(paramd.InvalidArgumentError, match=r"square_avg.*at least 0"):
        job.load_optimizer_state(state)


def test_the_largest_counts_can_be_saved_and_loaded_again(new_job):
    job = new_job(**ADAM)
    tensor = {"updates": 2**52} | dict.fromkeys(MOMENTS, np.ones(3))
    table = {"ids": [1, 4], "updates": 2**32 - 1, "idle": [0, 2**52]}
    table |= dict.fromkeys(MOMENTS, np.ones((2, 2)))
    job.load_optimizer_state(OptimizerState(None, "", {"w": tensor}, {"t": table}))
    step(job, [1])
    state = job.optimizer_state()
    assert job.load_optimizer_state(state)
    assert_same_state(job.optimizer_state(), state)


def test_schedules_are_loaded_or_cut_back(new_job):
    job = new_job(**ADAM, schedule={"type": "plateau", "patience": 0, "factor": 0.5})
    job.configure(optimizer={"lr": 8})
    for _ in range(4):
        step(job)
        job.report_metric(1)
    state = job.optimizer_state([])
    job.load_optimizer_state(OptimizerState(2))
    assert job.learning_rates(0, 5).tolist() == [8, 8, 4, 4, 4]
    step(job)
    job.configure(optimizer={"lr": 3})
    job.load_optimizer_state(OptimizerState(1))
    assert job.learning_rates(0, 3).tolist() == [8, 3, 3]

    job.load_optimizer_state(state)
    assert job.learning_rates(0, 5).tolist() == [8, 8, 4, 2, 1]
    assert job.describe().config["optimizer"]["lr"] == 8
    job.configure(optimizer={"lr": 3})
    assert job.learning_rate() == 3


def test_an_init_has_a_key_that_counts_as_an_initial_value(client, tmp_path):
    def tables(key):
        return {"t": {"dim": 3, "init": {"type": "normal", "key": str(key)}}}

    job = client.open_job("j", optimizer="sgd")
    job.extend(tables=tables(2**64 - 1))
    job.extend(tables=tables(5))
    init = client.open_job("j", optimizer="sgd", tables=tables(6)).initializer("t")
    assert init == {"type": "normal", "mean": 0, "std": 1, "key": str(2**64 - 1)}
    assert_same_bits(initial_rows(init, 3, [[-1], [7]]), job.lookup("t", [[-1], [7]]))

    job.assign_rows("t", [1], [[1, 1, 1]])
    job.load_table("t", init={"type": "uniform", "low": 2, "high": 3})
    job.extend(tables=tables(5))
    assert job.initializer("t") == {"type": "uniform", "low": 2, "high": 3, "key": init["key"]}
    assert job.lookup("t", [1]).tolist() == [[1, 1, 1]]
    assert_same_bits(job.lookup("t", [2]), initial_rows(job.initializer("t"), 3, [2]))

    client.export("j", tmp_path)
    imported = client.open_job("k", optimizer="sgd", seed=9, from_weights=tmp_path)
    assert_same_bits(imported.lookup("t", IDS), job.lookup("t", IDS))


def test_state_is_of_one_step_while_the_job_trains(new_job):
    optimizer = {"type": "adagrad", "initial_accumulator_value": 0}
    job = new_job(optimizer=optimizer, dense={"w": np.ones(3 * BLOCK)}, tables={"t": {"dim": 1}})

    def push():
        for _ in range(40):
            job.push({"w": np.ones(3 * BLOCK)}, {"t": (IDS, np.ones((IDS.size, 1)))})

    _, states = together(push, lambda: [job.optimizer_state(["t", "w"]) for _ in range(8)])
    for state in states:
        assert np.all(state.tensors["w"]["sum"] == state.step)
        assert np.all(state.tables["t"]["sum"] == state.step)


def test_a_job_too_large_for_a_copy_is_read_in_parts():
    with paramd.LocalCluster(flags=["--memory-limit", "64MiB"]) as cluster:
        tables = {name: {"dim": 500} for name in "abc"}
        job = paramd.connect(cluster.address).open_job("j", **ADAM | {"tables": tables})
        ids, rows = np.arange(1000), np.ones((1000, 500))
        for name in tables:
            job.push(sparse={name: (ids, rows)})
        state = job.optimizer_state()
        assert (state.step, list(state.tensors), list(state.tables)) == (3, ["w"], list(tables))
        assert all(table["updates"].tolist() == [1] * 1000 for table in state.tables.values())

        for first in (1000, 2000):
            job.assign_rows("a", ids + first, rows)
        with pytest.raises(paramd.ResourceExhaustedError, match="a copy of one step"):
            job.optimizer_state()


@pytest.mark.parametrize(
    ("where", "key", "value", "message"),
    [
        ("w", "exp_avg", np.ones(4), r"tensor 'w': 'exp_avg' must have the shape \[3\]"),
        ("w", "exp_avg", [0, np.nan, 0], "tensor 'w': 'exp_avg' holds NaN"),
        ("w", "exp_avg_sq", [0, -1, 0], "tensor 'w': 'exp_avg_sq' holds -1"),
        ("w", "exp_avg", None, r"tensor 'w': .* but the state has \[exp_avg_sq\]"),
        ("w", "sum", np.ones(3), r"tensor 'w': .* keeps \[exp_avg, exp_avg_sq\]"),
        ("w", "updates", -1, "tensor 'w': 'updates' must be in"),
        ("w", "updates", 1.5, "'updates' of 'w' must be whole"),
        ("w", "updates", None, "'w' lacks 'updates'"),
        ("t", "ids", [1, 1], "table 't': id 1 is there twice"),
        ("t", "ids", [1, 50], "50"),
        ("t", "ids", None, "'t' needs 'ids'"),
        ("t", "idle", [0], "table 't': .* a count for each of the 2 ids"),
        ("t", "updates", [0, 2**32], r"table 't': .* must be in \[0, 2\^32\)"),
        ("t", "idle", [0, -1], "table 't': a count is -1"),
        ("t", "exp_avg", [[0, 0], [0, np.inf]], "table 't': 'exp_avg' holds inf"),
        ("state", "step", -1, "the step must be"),
        ("state", "schedules", "{", "the schedules cannot be loaded"),
        ("state", "schedules", '{"groups": [{"name": "head"}]}', "unknown group 'head'"),
        ("state", "schedules", '{"groups": [{"name": "default"}]}', "without a schedule"),
        ("state", "tensors", {"v": {}}, "'v'"),
        ("state", "tensors", {"b": {}}, "tensor 'b': it is a buffer"),
    ],
)
def test_a_bad_state_changes_nothing(clients, where, key, value, message):
    job = clients[3].open_job("j", **ADAM, buffers={"b": [1]})
    step(job)
    state = job.optimizer_state()
    step(job, [3])
    before = save(job)
    job.load_optimizer_state(state, dry_run=True)
    if where == "state":
        state = dataclasses.replace(state, **{key: value})
    else:
        arrays = (state.tensors | state.tables)[where]
        arrays[key] = value
        if value is None:
            del arrays[key]
    for dry_run in (True, False):
        with pytest.raises(paramd.Error, match=message):
            job.load_optimizer_state(copy.deepcopy(state), dry_run=dry_run)
    assert_same_saved(save(job), before)


def test_bad_tables_and_observers_change_nothing(clients):
    job = clients[3].open_job("j", **ADAM)
    step(job)
    before = save(job)
    rows = ([3], [[1, 1]])
    for options, message in [
        ({"rows": ([3, 4], [[1, 1], [1, np.inf]])}, "table 't': the row of id 4 holds inf"),
        ({"rows": rows, "init": {"type": "normal", "std": -1}}, "table 't': the init's 'std'"),
        ({"rows": rows, "state": {"ids": [3], "updates": 1}}, "table 't': its optimizer"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=message):
            job.load_table("t", **options)
    job.load_table("t", rows=rows, dry_run=True)
    observer = clients[3].open_job("j", role="observer")
    for change in [
        lambda: observer.load_table("t", rows=rows),
        lambda: observer.load_optimizer_state(OptimizerState(0)),
        lambda: observer.edit({"w": (np.ones(3), np.zeros(3))}),
    ]:
        with pytest.raises(paramd.PermissionDeniedError):
            change()
    assert_same_saved(save(job), before)


def test_the_server_refuses_loads_that_break_the_protocol(clusters, clients):
    job = clients[1].open_job("j", **ADAM)
    worker = StockWorker(clusters[1].address, "j")
    values = normal(np.random.default_rng(0), 3)
    for assign, message in [
        ({"edit": {}}, "a digest for each"),
        ({"edit": {"digests": [1], "merge": True}}, "incomplete"),
        ({"edit": {"digests": [1]}, "initial": True}, "cannot bring initial values"),
        ({"load_state": {}}, "describes each of its tensors"),
        ({"load_state": {"tensors": [{"reset": True}]}}, "no more of it"),
        ({"load_state": {"tensors": [{"wide_rows": [1]}]}}, "wide_rows"),
        ({"load_table": {"table": "t", "stage": 2}}, "carries only its rows"),
        ({"load_table": {"table": "t", "stage": 9}}, "unknown stage"),
    ]:
        with pytest.raises(grpc.RpcError, match=message):
            worker.write("w", values, assign=assign)
    assert job.pull()["w"].tolist() == [1, 1, 1]


def test_the_server_refuses_negative_squares(clusters, clients):
    job = clients[1].open_job("j", **ADAM | {"optimizer": "adagrad"})
    worker = StockWorker(clusters[1].address, "j")
    with pytest.raises(grpc.RpcError, match="tensor 'w': 'sum' holds -9"):
        worker.write("w", np.float32([1, -9, 1]), assign={"load_state": {"tensors": [{}]}})

    one = np.int64(1).tobytes()
    rows = {"table": "t", "ids": one, "updates": one, "idle": one}
    rows["data"] = np.float32([1, -9]).tobytes()
    header = {"job": "j", "row_counts": {"t": 1}}
    header["assign"] = {"load_table": {"table": "t", "stage": 2, "state": True}}
    with pytest.raises(grpc.RpcError, match="table 't': 'sum' holds -9"):
        list(worker.stubs[0].Write([{"header": header}, {"chunk": {"sparse": [rows]}}]))
    step(job)
    assert np.isfinite(job.pull()["w"]).all()
