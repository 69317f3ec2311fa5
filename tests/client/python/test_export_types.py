"""Exports in bfloat16 and int8."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from support.common import assert_same_bits, normal, run_paramd
from support.recipes import IDS, rich_job, train

import paramd

TYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "I8": np.int8, "I64": np.int64}


def arrays_in(exported):
    return {
        key: np.frombuffer(array["data"], TYPES[array["dtype"]]).reshape(array["shape"])
        for file in exported.files
        for key, array in deserialize(file.read_bytes())
    }


def rounded(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.fixture
def job(clients):
    job = clients[3].open_job("j", **rich_job(buffers={"exact": np.float32([1 + 2**-20])}))
    train(job, range(3))
    return job


@pytest.mark.parametrize("average", [False, True])
def test_bfloat16_rounds_rows_and_trained_tensors_but_no_buffer(clients, job, tmp_path, average):
    state = arrays_in(clients[3].export("j", tmp_path, dtype="bfloat16", average=average))
    assert state.pop("exact").tolist() == [1 + 2**-20]
    expected = job.pull(["w", "matrix", "scalar", "empty"], average=average)
    for table in ("users", "items"):
        expected[f"{table}.rows"] = job.lookup(table, state.pop(f"{table}.ids"), average=average)
    assert state.keys() == expected.keys()
    for name, values in state.items():
        assert (values.dtype, values.shape) == (ml_dtypes.bfloat16, expected[name].shape)
        assert_same_bits(values.astype(np.float32), rounded(expected[name]))


def test_int8_keeps_each_element_within_half_a_code_of_its_row(client, new_job, tmp_path):
    rng = np.random.default_rng(0)
    rows = normal(rng, 300, 7) * np.logspace(-30, 11, 300, dtype=np.float32)[:, None]
    rows[:3] = [[0], [1e-44], [-1e11]]
    job = new_job(dense={"w": [0.1]}, tables={"t": {"dim": 7}})
    job.assign_rows("t", np.arange(300), rows)
    exported = client.export(job.name, tmp_path, dtype="int8")
    assert exported.bytes == 4 + 300 * (8 + 7 + 4)

    state = arrays_in(exported)
    assert_same_bits(state["w"], np.float32([0.1]))
    assert sorted(state["t.ids"]) == list(range(300))
    rows = rows[state["t.ids"]].astype(np.float64)
    decoded = state["t.codes"] * state["t.scales"][:, None]
    half_a_code = np.abs(rows).max(1, keepdims=True) / 254
    assert (np.abs(decoded - rows) <= half_a_code * 1.0001 + 1e-43).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_job_starts_from_a_narrow_export_in_several_files(clients, job, tmp_path, dtype):
    whole = arrays_in(clients[3].export("j", tmp_path / "whole", dtype=dtype))
    assert len(clients[3].export("j", tmp_path / "cut", dtype=dtype, max_file_bytes=500).files) > 5
    copy = clients[1].open_job("copy", optimizer="sgd", from_weights=tmp_path / "cut")

    ids = whole["users.ids"]
    if dtype == "int8":
        expected = whole["users.codes"] * whole["users.scales"][:, None]
    else:
        expected = whole["users.rows"].astype(np.float32)
    assert_same_bits(copy.lookup("users", ids), expected)
    absent = np.setdiff1d(IDS, ids)
    assert_same_bits(copy.lookup("users", absent), job.lookup("users", absent))
    assert_same_bits(copy.pull("w")["w"], whole["w"].astype(np.float32))


def test_the_command_takes_a_type_and_refuses_one_that_does_not_fit(clients, tmp_path):
    client = clients[1]
    client.open_job("j", optimizer="sgd", dense={"w": np.ones(9)})

    def export(dtype):
        return run_paramd(
            "export", "j", tmp_path, "--address", client.address, "--dtype", dtype, "--json"
        )

    assert "must be 'float32', 'bfloat16' or 'int8', but is 'int4'" in export("int4").stderr
    assert "the job has none; use bfloat16" in export("int8").stderr
    with pytest.raises(paramd.InvalidArgumentError, match="dtype"):
        client.export("j", tmp_path, dtype=np.int8)
    assert list(tmp_path.iterdir()) == []
    assert json.loads(export("bfloat16").stdout)["bytes"] == 18
