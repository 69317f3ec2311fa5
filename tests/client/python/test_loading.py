"""`from_weights` is exact, or is refused."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.common import assert_same_bits

import paramd

LARGE = 1146858071
INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
EIGHT_BIT_TYPES = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


@pytest.fixture
def saved(tmp_path):
    def save(state, name="model.safetensors"):
        save_file({key: np.asarray(value) for key, value in state.items()}, tmp_path / name)
        return tmp_path / name

    return save


def as_lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def test_integers_of_every_type_keep_their_value_in_a_job_a_checkpoint_and_an_export(
    stored, saved, tmp_path
):
    rng = np.random.default_rng(0)
    state = {"scalar": np.array(LARGE), "flags": np.array([True, False])}
    for name in INTEGER_TYPES:
        low, high = np.iinfo(name).min, np.iinfo(name).max
        drawn = rng.integers(low, high, 20_000, name, endpoint=True)
        state[name] = np.concatenate([np.array([low, high, 0], name), drawn])
    _, client = stored(3)
    job = client.open_job("j", optimizer="sgd", from_weights=saved(state), dense={"w": [1.0]})
    expected = as_lists(state) | {"w": [1]}
    assert as_lists(job.pull()) == expected
    assert as_lists(client.open_checkpoint("j", job.checkpoint()).pull()) == expected
    for which in ("latest", None):
        [file] = client.export("j", tmp_path / f"{which}", checkpoint=which).files
        assert as_lists(load_file(file)) == expected


def test_a_buffer_takes_the_declared_type_if_that_holds_its_values(clients, saved):
    path = saved({"narrowed": [0.1], "widened": np.int8([3]), "large": [LARGE], "half": [0.5]})
    declared = {"narrowed": "float16", "widened": "int64", "large": "float32", "half": "int8"}
    buffers = {name: np.zeros(1, dtype) for name, dtype in declared.items()}
    loaded = clients[1].open_job("j", optimizer="sgd", buffers=buffers, from_weights=path).pull()
    assert {name: (array.dtype.name, array[0]) for name, array in loaded.items()} == {
        "narrowed": ("float16", np.float16(0.1)),
        "widened": ("int64", 3),
        "large": ("int64", LARGE),
        "half": ("float64", 0.5),
    }


@pytest.mark.parametrize("dtype", EIGHT_BIT_TYPES)
def test_every_value_of_an_eight_bit_float_loads(clients, tmp_path, dtype):
    every = np.arange(256, dtype=np.uint8)
    header = json.dumps({"v": {"dtype": dtype, "shape": [256], "data_offsets": [0, 256]}}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + every.tobytes())
    buffers = {"v": np.zeros(256, np.float32)}
    job = clients[1].open_job("j", optimizer="sgd", buffers=buffers, from_weights=path)
    loaded, expected = job.pull()["v"], every.view(EIGHT_BIT_TYPES[dtype]).astype(np.float32)
    assert np.array_equal(np.isnan(loaded), np.isnan(expected))
    assert_same_bits(loaded[~np.isnan(loaded)], expected[~np.isnan(expected)])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_mask_loads_as_a_buffer(clients, saved, dtype):
    lowest = np.finfo(np.float32).min
    state = {"given": np.array([0, -np.inf], dtype), "lowest": np.array([0, lowest], np.float32)}
    path = saved(state | {"found": state["given"]})
    job = clients[1].open_job("j", optimizer="sgd", buffers={"given": [0, 0]}, from_weights=path)
    mask = [0, -np.inf]
    assert as_lists(job.pull()) == {"given": mask, "found": mask, "lowest": [0, lowest]}
    assert all(tensor.buffer for tensor in job.describe().tensors.values())


@pytest.mark.parametrize("name", ["pytorch_model.safetensors", "WEIGHTS.SAFETENSORS", "w.st"])
def test_a_folder_stands_for_its_only_file(clients, saved, tmp_path, name):
    saved({"w": [2.0]}, name)
    (tmp_path / f"._{name}").write_bytes(b"what macOS leaves beside a file")
    if name != "w.st":
        (tmp_path / "config.json").write_text("{}")
    job = clients[1].open_job("j", optimizer="sgd", from_weights=tmp_path)
    assert as_lists(job.pull()) == {"w": [2]}


def test_what_would_load_in_part_or_changed_is_refused_and_replaces_nothing(
    clients, saved, tmp_path
):
    client = clients[1]
    job = client.open_job("j", optimizer="sgd", dense={"a": np.ones(9), "b": np.ones(9)})

    def split(folder):
        return client.export("j", tmp_path / folder / "w.safetensors", max_file_bytes=40).files

    first, second = split("whole")
    assert client.open_job("copy", optimizer="sgd", from_weights=first.parent).pull()["b"].all()
    (tmp_path / "renamed.safetensors").write_bytes(first.read_bytes())
    split("gap")[1].unlink()
    split("loose")
    (tmp_path / "loose/w.safetensors.index.json").unlink()
    job.push({"a": np.ones(9)})
    split("mixed")[1].write_bytes(second.read_bytes())
    (tmp_path / "short.json").write_text(json.dumps({"weight_map": {"b": "a.safetensors"}}))
    saved({"a": [1.0]}, "a.safetensors")
    large = saved({"t": [[LARGE]]}, "large.safetensors")
    for path, options, complaint in [
        (first, {}, "only one part of weights that are split into 2 files"),
        (tmp_path / "renamed.safetensors", {}, "only one part"),
        (saved({"a": [1.0]}, "model-00002-of-00003.safetensors"), {}, "split into 3 files"),
        (tmp_path / "gap", {}, "00002-of-00002.safetensors': No such file"),
        (tmp_path / "loose", {}, "has 2 files .* name one, or their index"),
        (tmp_path / "mixed", {}, "exports of different steps"),
        (tmp_path / "short.json", {}, "lacks 'b', which its index lists"),
        (large, {"dense": {"t": [[0]]}}, f"'t': the integer {LARGE} would be rounded"),
        (large, {"tables": {"t": {"dim": 1}}}, f"table 't': the integer {LARGE} would be rounded"),
        (saved({"b": [-1e300]}, "huge.safetensors"), {}, "beyond the range of float32"),
        (saved({"w": [np.inf]}, "inf.safetensors"), {}, "must be finite"),
        (saved({"t": [[np.nan]]}, "nan.safetensors"), {"tables": {"t": {"dim": 1}}}, "finite"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=complaint):
            client.open_job("j", optimizer="sgd", from_weights=path, if_exists="replace", **options)
    assert job.step == 1
