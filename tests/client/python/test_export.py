"""Weights to safetensors files and back."""

import json
import threading

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.common import SPANNING, assert_same_bits, run_paramd, together
from support.recipes import IDS, assert_same_weights, rich_job, train, weights

import paramd


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("checkpoint", [None, "latest"])
def test_an_export_holds_the_state_dict_and_each_tables_ids_and_rows(
    stored, tmp_path, checkpoint, average
):
    _, client = stored(3)
    job = client.open_job("j", **rich_job())
    train(job, range(3))
    job.checkpoint()
    exported = client.export("j", tmp_path / "out", checkpoint=checkpoint, average=average)
    assert (exported.step, exported.files) == (3, [tmp_path / "out/model.safetensors"])

    state = load_file(exported.files[0])
    for table in ("users", "items"):
        ids = state.pop(f"{table}.ids")
        assert len(set(ids)) == len(ids) == job.describe().tables[table].rows
        assert_same_bits(state.pop(f"{table}.rows"), job.lookup(table, ids, average=average))
    assert_same_weights(state, job.pull(average=average))


@pytest.mark.parametrize("max_file_bytes", [2**30, 1000])
def test_a_job_starts_from_an_export(clients, tmp_path, max_file_bytes):
    job = clients[3].open_job("j", **rich_job(1000))
    train(job, range(5))
    files = clients[3].export("j", tmp_path, max_file_bytes=max_file_bytes).files
    if max_file_bytes == 1000:
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert sorted(set(index["weight_map"].values())) == [file.name for file in files]
        assert "users.rows.2" in index["weight_map"]

    options = {"optimizer": "adam", "from_weights": tmp_path, "tables": {"items": {"dim": 4}}}
    copies = together(*[lambda: clients[1].open_job("copy", **options)] * 3)
    for copy in copies:
        assert_same_weights(weights(copy, averages=False), weights(job, averages=False))
    assert copies[0].describe().tensors["mask"].buffer

    copies[0].push(sparse={"users": (IDS, np.ones((IDS.size, 5)))})
    trained = copies[0].lookup("users", IDS)
    assert_same_bits(clients[1].open_job("copy", **options).lookup("users", IDS), trained)


def export_while_training(client, path, size):
    """Each step takes 1 from all weights, and from one more row than the last."""
    tables = {"t": {"dim": 1, "init": "zeros"}}
    recipe = {
        "optimizer": {"type": "sgd", "lr": 1},
        "dense": {"w": np.zeros(size)},
        "tables": tables,
    }
    job, done = client.open_job("j", **recipe), threading.Event()

    def train_on():
        ones, step = np.ones(size, np.float32), 0
        while not done.is_set():
            step = job.push({"w": ones}, {"t": (range(step + 1), np.ones((step + 1, 1)))}).step

    def export_often():
        try:
            job.wait_for_step(1)
            return [client.export("j", path / str(number)) for number in range(10)]
        finally:
            done.set()

    return together(train_on, export_often)[1]


def assert_is_one_step(exported):
    state = load_file(exported.files[0])
    assert (state["w"] == -exported.step).all()
    assert sorted(state["t.ids"]) == list(range(exported.step))
    assert (state["t.rows"].ravel() == state["t.ids"] - exported.step).all()


def test_an_export_of_a_job_that_trains_is_of_one_step(client, tmp_path):
    exports = export_while_training(client, tmp_path, 10 * SPANNING)
    assert exports[0].step < exports[-1].step
    for exported in exports:
        assert_is_one_step(exported)


def test_without_room_for_a_copy_only_a_job_that_is_still_is_exported(disk, stored, tmp_path):
    _, client = stored()
    with disk.full("(deleted)"):  # How a file without a name shows.
        with pytest.raises(paramd.ResourceExhaustedError, match=r"changed .* No space left"):
            export_while_training(client, tmp_path / "moving", 10 * SPANNING)
        assert_is_one_step(client.export("j", tmp_path / "still"))
    last = sorted((tmp_path / "moving").iterdir())[-1]
    assert list(last.iterdir()) == []


def test_a_seed_or_init_that_is_given_wins_over_the_exports_with_a_warning(clients, tmp_path):
    client, seed = clients[1], 2**64 - 1
    tables = {"t": {"dim": 2, "init": {"type": "normal", "std": 0.1}}}
    job = client.open_job("j", optimizer="sgd", tables=tables, seed=seed)
    client.export("j", tmp_path)

    def absent_rows(**options):
        options |= {"optimizer": "sgd", "from_weights": tmp_path, "if_exists": "replace"}
        return client.open_job("copy", **options).lookup("t", IDS)

    spelled = {"Seed": None, "Tables": {"t": {"Dim": 2, "INIT": None}}}
    for same in ({}, {"tables": tables, "seed": seed}, {"config": spelled}):
        assert_same_bits(absent_rows(**same), job.lookup("t", IDS))
    with pytest.warns(
        paramd.ConfigWarning, match=f"'t' was exported with .* seed {seed}, .*seed 1"
    ):
        assert (absent_rows(seed=1) != job.lookup("t", IDS)).all()
    with pytest.warns(paramd.ConfigWarning, match="will read differently"):
        assert not absent_rows(tables={"t": {"dim": 2, "init": "zeros"}}).any()


def test_an_export_that_records_no_init_leaves_absent_rows_to_the_configuration(clients, tmp_path):
    state = {"t.ids": np.array([3]), "t.rows": np.ones((1, 2), np.float32)}
    metadata = {"format": "pt", "paramd.step": "5", "paramd.buffers": "[]"}
    save_file(state, tmp_path / "model.safetensors", metadata)
    recipe = {"optimizer": "sgd", "tables": {"t": {"dim": 2, "init": "normal"}}, "seed": 3}
    job = clients[1].open_job("j", from_weights=tmp_path, **recipe)
    assert job.lookup("t", [3]).tolist() == [[1, 1]]
    assert_same_bits(job.lookup("t", [4]), clients[1].open_job("plain", **recipe).lookup("t", [4]))


def test_a_job_starts_from_any_state_dict(client, tmp_path):
    path = tmp_path / "model.safetensors"
    state = {
        "half": np.array([0.5], np.float16),
        "brain": np.array([-2], ml_dtypes.bfloat16),
        "double": np.array([[3.0]]),
        "batches": np.array(7),
        "embedding.weight": np.arange(6, dtype=np.float32).reshape(3, 2),
    }
    save_file(state, path)
    tables = {"embedding.weight": {"dim": 2}}
    given = {"dense": {"half": [9], "head": [4]}, "tables": tables}
    job = client.open_job("j", optimizer="sgd", from_weights=path, **given)
    pulled = {name: values.tolist() for name, values in job.pull().items()}
    assert pulled == {"half": [0.5], "head": [4], "brain": [-2], "double": [[3]], "batches": 7}
    assert job.lookup("embedding.weight", [2]).tolist() == [[4, 5]]
    assert job.describe().tensors["batches"].buffer


def test_files_that_do_not_fit_are_named_and_make_no_job(clients, tmp_path):
    good = tmp_path / "good.safetensors"
    save_file({"w": np.zeros((2, 3), np.float32)}, good)
    save_file({"t": np.full((1, 1), np.nan, np.float32)}, tmp_path / "nan.safetensors")
    (tmp_path / "torn.safetensors").write_bytes(good.read_bytes()[:-1])
    (tmp_path / "pickle.pt").write_bytes(b"PK\3\4" * 9)
    for name, options, complaint in [
        ("missing", {}, "No such file"),
        ("", {}, r"has 3 files that end in '\.safetensors'"),
        ("torn.safetensors", {}, "'w' does not fit"),
        ("pickle.pt", {}, "is not a whole safetensors file"),
        ("good.safetensors", {"dense": {"w": [1]}}, r"shape \[1\], but \[2, 3\]"),
        ("good.safetensors", {"tables": {"w": {"dim": 2}}}, "width 2, but of width 3"),
        ("nan.safetensors", {"tables": {"t": {"dim": 1}}}, "table 't' at id 0"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=complaint):
            clients[1].open_job("j", optimizer="sgd", from_weights=tmp_path / name, **options)
        assert clients[1].list_jobs() == []


def test_the_command_never_overwrites_unasked_or_leaves_half_a_file(clients, tmp_path):
    client = clients[3]
    job = client.open_job("j", optimizer="sgd", dense={"a": np.ones(9), "b": np.ones(9)})
    path = tmp_path / "wéights.safetensors"

    def export(*arguments):
        return run_paramd("export", "j", path, "--address", client.address, *arguments)

    assert "keeps no average" in export("--average").stderr
    assert list(tmp_path.iterdir()) == []
    assert str(path) in export().stdout
    job.push({"a": np.ones(9)})
    assert "exists; choose another path" in export().stderr
    assert (load_file(path)["a"] == 1).all()
    report = json.loads(export("--overwrite", "--max-file-size=40", "--json").stdout)
    assert (report["step"], report["bytes"], len(report["files"])) == (1, 72, 2)
    assert not path.exists()


def test_names_that_would_collide_are_refused(clients, tmp_path):
    clients[1].open_job("j", optimizer="sgd", dense={"t.ids": [1]}, tables={"t": {"dim": 1}})
    with pytest.raises(paramd.FailedPreconditionError, match=r"'t\.ids' would mean two things"):
        clients[1].export("j", tmp_path)
