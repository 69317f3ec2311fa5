"""`from_weights` fills the whole model exactly, or is refused."""

import pytest
import safetensors.torch
import torch
from support.torch_models import seeded, small
from torch import nn

import paramd
import paramd.torch

LARGE = 1146858071


@pytest.fixture
def saved(tmp_path):
    def save(state):
        safetensors.torch.save_file({k: v.clone() for k, v in state.items()}, tmp_path / "w.st")
        return tmp_path / "w.st"

    return save


def assorted():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[2].weight = model[1].weight
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1) + torch.rand(2, 2))
    model.register_buffer("hashes", torch.randint(2**62, (3,)))
    model.register_buffer("seed", torch.randint(2**31, (), dtype=torch.int32))
    model.register_buffer("scales", torch.rand(2).to(torch.float8_e4m3fn))
    model.register_buffer("positions", torch.arange(3), persistent=False)
    return model


def trained(model):
    return [(name, p) for name, p in model.named_parameters() if p.requires_grad]


def assert_equal(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dropped", [None, "1.weight", "2.weight"])
def test_frozen_tied_and_integer_tensors_and_masks_all_load(place, saved, dropped):
    source = seeded(assorted, 1)
    state = source.state_dict() | {"positions": source.positions}
    state.pop(dropped, None)
    for seed in (2, 3):  # The second joins.
        model = seeded(assorted, seed)
        paramd.torch.SGD(trained(model), from_weights=saved(state), **place)
        assert_equal(model, source)


def test_large_integers_reach_other_workers_evaluators_and_exports(place, tmp_path):
    first, second, evaluated = (seeded(assorted, seed) for seed in range(3))
    optimizer = paramd.torch.SGD(first, **place)
    joined = paramd.torch.SGD(second, **place)
    assert_equal(second, first)
    first.seed.fill_(LARGE)
    optimizer.step()
    joined.pull_weights()
    paramd.torch.load_weights(evaluated, optimizer.job)
    [file] = optimizer.client.export(place["job"], tmp_path).files
    assert [second.seed, evaluated.seed, safetensors.torch.load_file(file)["seed"]] == [LARGE] * 3


def diloco(model, **options):
    return paramd.torch.DiLoCo(model, torch.optim.SGD(model.parameters()), 1, **options)


@pytest.mark.parametrize("make", [paramd.torch.SGD, diloco])
def test_names_and_shapes_that_do_not_fit_make_no_job(place, saved, make):
    state = assorted().state_dict()
    for wrong, complaint in [
        (
            {f"module.{k}": v for k, v in state.items()},
            "match nothing .*'module.0.bias'.* has '0.bias'",
        ),
        (state | {"head.weight": torch.ones(1)}, "1 of the 11 names .* 'head.weight'"),
        (state | {"2.weight": torch.ones(3, 3)}, "'1.weight' has several names"),
        (state | {"0.bias": torch.ones(4)}, r"'0.bias' has shape \[3\] in the model"),
        ({}, "has none of the model's weights"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=complaint):
            make(assorted(), from_weights=saved(wrong), **place)
    assert place["job"] not in paramd.connect(place["address"]).list_jobs()


def test_what_the_files_lack_is_pointed_out(place, saved):
    source, model = seeded(small, 1), seeded(small, 2)
    head = model[3].weight.clone()
    body = {name: value for name, value in source.state_dict().items() if name.startswith("1.")}
    with pytest.warns(paramd.ConfigWarning, match="lacks 2 .* '3.bias', '3.weight'"):
        paramd.torch.SGD(model, from_weights=saved(body), **place)
    assert torch.equal(model[1].weight, source[1].weight)
    assert torch.equal(model[3].weight, head)


@pytest.mark.parametrize("kind", [paramd.torch.Embedding, nn.Embedding])
def test_a_matrix_fills_a_table_of_its_size(place, saved, kind):
    model = nn.Sequential(kind(4, 2, **({"sparse": True} if kind is nn.Embedding else {})))
    matrix = torch.rand(4, 2)
    with pytest.raises(paramd.InvalidArgumentError, match=r"\[4, 2\] in the model"):
        paramd.torch.SGD(model, from_weights=saved({"0.weight": matrix[:3]}), **place)
    paramd.torch.SGD(model, from_weights=saved({"0.weight": matrix}), **place)
    assert torch.equal(model(torch.arange(4)), matrix)


def test_an_embeddings_absent_rows_read_as_in_the_exported_job(place, tmp_path):
    old, new = paramd.torch.Embedding(None, 2, init="uniform"), paramd.torch.Embedding(None, 2)
    optimizer = paramd.torch.SGD(old, seed=5, **place)
    optimizer.client.export(place["job"], tmp_path)
    paramd.torch.SGD(new, from_weights=tmp_path, **place | {"job": place["job"] + "b"})
    assert torch.equal(new(torch.arange(9)), old(torch.arange(9)))
