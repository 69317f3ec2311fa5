"""Models that hold an export, and need no server."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import torch_bags
from support.torch_models import assert_same_bits, normed, seeded, through_a_file, train
from torch import nn

import paramd
import paramd.torch
from paramd._exports import _Export
from paramd.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, load_weights


class Doubled(Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Zoo(nn.Module):
    """Each kind of embedding. The result has each one's part by itself."""

    def __init__(self):
        super().__init__()
        self.hashed = Embedding(None, 5, admit_after=2, storage_dtype="bfloat16")
        self.words = Embedding(64, 4, padding_idx=0, max_norm=1.5)
        self.doubled = Doubled(None, 2, init={"type": "uniform", "low": -1, "high": 3})
        self.largest = EmbeddingBag(None, 3, mode="max", padding_idx=1)
        self.sparse = nn.EmbeddingBag(64, 3, sparse=True)
        tables = {"a": EmbeddingBag(None, 2, init="zeros"), "b": EmbeddingBag(64, 3, mode="sum")}
        self.bags = EmbeddingBagCollection(tables, {"b": ["a", "b"]})
        self.norm = nn.BatchNorm1d(3)

    def forward(self, ids):
        small = ids.remainder(64)
        return (
            self.hashed(ids),
            self.words(small),
            self.doubled(ids),
            self.largest(ids),
            self.norm(self.sparse(small)),
            self.bags(torch.stack([small, small.flip(0)])).values(),
        )


def some_ids(seed, samples=8, spread=20):
    return torch.randint(-spread, spread, (samples, 3), generator=torch.manual_seed(seed))


def zoo_loss(model, step):
    return sum((part - 1).square().mean() for part in model(some_ids(step)))


# Rows that are held, waiting for admission and never seen, and a bag of padding alone.
PROBE = torch.cat([some_ids(99, 30, 60), torch.tensor([[1, 1, 1], [0, -(2**63), 2**63 - 1]])])


def assert_same_results(actual, expected):
    """Bags may add their rows in another order."""
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    torch.testing.assert_close(actual[2], expected[2], rtol=0, atol=0)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with an export in each type, and the model's results. The server is gone."""
    folder, model = tmp_path_factory.mktemp("exports"), seeded(Zoo)
    with paramd.LocalCluster(2) as cluster:
        optimizer = paramd.torch.Adagrad(model, lr=0.1, address=cluster.address, job="zoo")
        train(model, optimizer, 4, zoo_loss)
        for dtype in ("float32", "bfloat16", "int8"):
            optimizer.client.export("zoo", folder / dtype, dtype=dtype)
        optimizer.client.export("zoo", folder / "cut", max_file_bytes=200)
        with torch.no_grad():
            results = model.eval()(PROBE)
        optimizer.close()
    return folder, results


def loaded(path):
    model = seeded(Zoo, 1).eval()
    load_weights(model, path)
    return model


@pytest.mark.parametrize("name", ["float32", "cut"])
def test_a_model_gives_what_it_gave_in_training(trained, name):
    folder, results = trained
    assert_same_results(loaded(folder / name)(PROBE), results)


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", torch.bfloat16), ("int8", torch.int8)])
def test_narrow_rows_stay_narrow_and_absent_ids_stay_exact(trained, dtype, stored):
    folder, results = trained
    model, state = loaded(folder / dtype), load_file(folder / dtype / "model.safetensors")
    assert model.hashed.stored.rows.dtype == model.sparse.stored.rows.dtype == stored
    if dtype == "int8":
        rows = state["hashed.codes"] * state["hashed.scales"][:, None]
    else:
        rows = state["hashed.rows"].float()
    assert torch.equal(model.hashed(state["hashed.ids"]), rows)
    is_absent = ~torch.isin(PROBE, state["hashed.ids"])
    assert 0 < is_absent.sum() < PROBE.numel()
    assert torch.equal(model.hashed(PROBE)[is_absent], results[0][is_absent])
    assert not model.words(torch.tensor(0)).any()
    # No element is beyond 4, so each is off by at most 4 / 254, and a bag has three.
    torch.testing.assert_close(model(PROBE), results, rtol=0.01, atol=12 / 254)


def test_it_passes_torch_export_for_any_batch_size(trained, tmp_path):
    model = loaded(trained[0] / "int8")
    shapes = [{0: torch.export.Dim("samples")}]
    program = torch.export.export(model, (some_ids(0),), dynamic_shapes=shapes)
    assert "paramd" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_same_results(torch.export.load(tmp_path / "model.pt2").module()(PROBE), model(PROBE))


def test_a_collection_with_offsets_passes_torch_export(place, tmp_path):
    def inputs(step):
        ids, offsets = torch_bags.batch(step)
        return ids, offsets, torch.rand(len(ids), generator=torch.manual_seed(step))

    model, optimizer = torch_bags.remote_pair(place, mode="sum")
    train(model, optimizer, 2, torch_bags.loss)
    optimizer.client.export(place["job"], tmp_path)
    served = torch_bags.Ranker(mode="sum")
    load_weights(served, tmp_path)
    count = {0: torch.export.Dim("ids")}
    shapes = [count, {0: torch.export.Dim.AUTO}, count]
    program = torch.export.export(served.bags, inputs(0), dynamic_shapes=shapes).module()
    for step in (1, 2):
        torch.testing.assert_close(
            program(*inputs(step)).values(), model.bags(*inputs(step)).values()
        )
    with pytest.raises(RuntimeError, match="offsets must ascend"):
        program(inputs(0)[0], inputs(0)[1].flip(0), inputs(0)[2])
    optimizer.close()


def test_it_can_be_copied_saved_cast_and_loaded_again(trained):
    folder, results = trained
    model = loaded(folder / "int8")
    load_weights(model, str(folder / "float32/model.safetensors"))
    assert isinstance(model.doubled, Doubled)
    for same in (model, copy.deepcopy(model), through_a_file(model, weights_only=False)):
        assert_same_results(same(PROBE), results)
    narrow = model.bfloat16().hashed(PROBE)
    assert torch.equal(narrow, results[0].bfloat16())
    assert torch.equal(model.float().hashed(PROBE), results[0])
    with pytest.raises(RuntimeError, match="outside the embedding's 64 rows"):
        model.words(torch.tensor([64]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last", [False, True])
def test_bags_take_all_that_they_took_in_training(place, tmp_path, mode, last):
    def make():
        return EmbeddingBag(None, 3, mode=mode, padding_idx=2, include_last_offset=last)

    ids, offsets = torch_bags.batch(0)
    jagged = torch.nested.nested_tensor_from_jagged(ids, offsets)
    calls = [(ids, offsets if last else offsets[:-1]), (ids[:12].view(4, 3).int(),)]
    calls += [(jagged,)] * last + [(*calls[0], torch.rand(len(ids)))] * (mode == "sum")
    model, served = make(), make()
    optimizer = paramd.torch.SGD(model, lr=0.1, **place)
    train(model, optimizer, 1, lambda model, _: model(*calls[1]).sum())
    optimizer.client.export(place["job"], tmp_path)
    load_weights(served, tmp_path)
    for call in calls:
        torch.testing.assert_close(served(*call), model(*call))
    optimizer.close()


@pytest.mark.parametrize("init", ["normal", "uniform", {"type": "normal", "mean": 2, "key": "5"}])
def test_absent_ids_have_the_servers_bits(two_shards, place, tmp_path, init):
    client = paramd.connect(two_shards.address)
    tables = {"0": {"dim": 7, "init": init}}
    job = client.open_job(place["job"], optimizer="sgd", tables=tables, seed=2**64 - 1)
    client.export(place["job"], tmp_path)
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 5000)
    model = nn.Sequential(Embedding(None, 7))
    load_weights(model, tmp_path)
    assert torch.equal(model(torch.from_numpy(ids)), torch.from_numpy(job.lookup("0", ids)))


def test_a_model_of_torch_alone_takes_the_rows_as_its_matrix(place, tmp_path):
    model = nn.Sequential(Embedding(9, 2, padding_idx=1, admit_after=2), nn.Linear(2, 1))
    optimizer = paramd.torch.SGD(model, lr=0.1, average="ema", **place)
    train(model, optimizer, 3, lambda model, _: model(torch.arange(4)).sum())
    optimizer.client.export(place["job"], tmp_path, average=True)
    plain = nn.Sequential(nn.Embedding(9, 2, padding_idx=1), nn.Linear(2, 1))
    load_weights(plain, tmp_path, average=True)
    assert type(plain[0]) is nn.Embedding
    with optimizer.averaged():
        assert torch.equal(plain(torch.arange(9)), model(torch.arange(9)))
    optimizer.close()


def test_an_embedding_that_was_not_trained_keeps_its_own_rows(place, tmp_path):
    def make():
        return nn.Sequential(Embedding(None, 2).requires_grad_(False), nn.Linear(2, 1))

    model, served = seeded(make), seeded(make)
    optimizer = paramd.torch.SGD(model[1].named_parameters("1"), lr=0.1, **place)
    train(model, optimizer, 1, lambda model, _: model(PROBE).sum())
    optimizer.client.export(place["job"], tmp_path)
    load_weights(served, tmp_path)
    assert torch.equal(served(PROBE), model(PROBE))
    optimizer.close()


def test_a_model_without_tables_takes_its_parameters_and_buffers(place, tmp_path):
    model, served = seeded(normed), seeded(normed, 1)
    optimizer = paramd.torch.SGD(model, lr=0.1, **place)
    train(model, optimizer, 2)
    optimizer.client.export(place["job"], tmp_path)
    load_weights(served, tmp_path)
    assert_same_bits(served, model)
    served.append(nn.Linear(1, 1))
    with pytest.warns(paramd.ConfigWarning, match=r"lacks 2 .* such as '4\.bias'"):
        load_weights(served, tmp_path)
    optimizer.close()


def test_what_does_not_fit_is_refused_before_anything_changes(trained, place, tmp_path):
    export, plain = trained[0] / "float32", tmp_path / "plain.safetensors"
    save_file({"norm.weight": torch.ones(3)}, plain)

    def assert_refused(complaint, source=export, error=paramd.InvalidArgumentError, **modules):
        model = seeded(Zoo)
        for name, module in modules.items():
            setattr(model, name, module)
        optimizer = complaint == "still trains" and paramd.torch.SGD(model, lr=1, **place)
        before = model.hashed(PROBE), model.sparse.weight.clone(), model.norm.running_var.clone()
        with pytest.raises(error, match=complaint):
            load_weights(model, source, average=complaint == "no averages")
        after = model.hashed(PROBE), model.sparse.weight, model.norm.running_var
        assert all(map(torch.equal, before, after))
        if optimizer:
            optimizer.close()

    assert_refused("No such file", tmp_path / "missing")
    assert_refused("must be a path, but is None", None)
    assert_refused("is not an export", plain)
    assert_refused("only one part", next((trained[0] / "cut").glob("*00002-of*")))
    assert_refused("no averages")
    assert_refused("the model lacks 1 .* 'words'", words=nn.Identity())
    assert_refused("width 4 in the export, but of width 5", words=Embedding(64, 5))
    assert_refused("to 63 in the export, but 9 rows", words=Embedding(9, 4))
    assert_refused(r"shape \[4\] in the model", norm=nn.BatchNorm1d(4))
    assert_refused("no memory yet", words=nn.Embedding(64, 4, device="meta"))
    assert_refused("still trains", error=paramd.FailedPreconditionError)


def test_an_export_that_is_overwritten_while_it_is_read_is_refused(two_shards, place, tmp_path):
    client = paramd.connect(two_shards.address)
    client.open_job(place["job"], optimizer="sgd", dense={"w": [1]})
    client.export(place["job"], tmp_path)
    opened = _Export(tmp_path)
    client.export(place["job"], tmp_path, overwrite=True)
    with pytest.raises(paramd.InvalidArgumentError, match="changed while it was read"):
        opened.tensors["w"].read()


def test_deltas_bring_a_model_to_the_jobs_step(place, tmp_path):
    def make():
        return nn.Sequential(Embedding(None, 3, max_idle_steps=2), nn.Linear(3, 1))

    model, served, paths = make(), make(), []
    optimizer = paramd.torch.Adam(model, lr=0.1, **place)
    client, name = optimizer.client, place["job"]
    for step in range(5):
        if step == 1:  # Absent ids get other values.
            model[0].reset_parameters()
        train(model, optimizer, [step], lambda model, step: model(some_ids(step)).sum())
        since = paths[-1] if paths else None
        paths.append(tmp_path / str(step))
        assert client.export(name, paths[-1], since=since, max_file_bytes=100).reset is None
        load_weights(served, paths)
        assert torch.equal(served(PROBE), model(PROBE))
        assert len(served[0].stored.ids) == optimizer.job.describe().tables["0"].rows
    assert optimizer.job.describe().tables["0"].evicted_rows > 0

    client.export(name, tmp_path / "narrow", dtype="int8")
    train(model, optimizer, 2, lambda model, step: model(some_ids(step)).sum())
    client.export(name, tmp_path / "delta", since=tmp_path / "narrow")
    client.export(name, tmp_path / "whole", dtype="int8")
    by_delta = make()
    load_weights(by_delta, [tmp_path / "narrow", tmp_path / "delta"])
    load_weights(served, [*paths, tmp_path / "whole"])
    assert_same_bits(by_delta, served)

    for wrong, complaint in [
        ([], "is empty"),
        (paths[1], "is a delta; give a list"),
        ([paths[0], paths[2]], "a delta between them is missing"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=complaint):
            load_weights(served, wrong)
    optimizer.close()
