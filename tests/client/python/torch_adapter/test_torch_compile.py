"""Models with tables under `torch.compile(fullgraph=True)`."""

import copy
import gc
import weakref

import pytest
import torch
from support.torch_bags import NAMES, Jagged, Ranker, batch, local_pair, loss, remote_pair
from support.torch_models import assert_models_match, assert_same_bits, train
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import paramd
import paramd.torch

ROWS = 12


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


class Loop(nn.Module):
    """The last three are pooled by PyTorch, from rows that an operator reads."""

    def __init__(self, library, fetches=False):
        super().__init__()
        torch.manual_seed(0)
        forms = [
            (library.Embedding, {"padding_idx": 1}),
            (library.EmbeddingBag, {"padding_idx": 2}),
            (library.EmbeddingBag, {"mode": "sum"}),
            (library.EmbeddingBag, {"mode": "max", "padding_idx": 3}),
            (library.EmbeddingBag, {"mode": "sum", "scale_grad_by_freq": True}),
            (library.Embedding, {"scale_grad_by_freq": True}),
        ]
        self.tables = nn.ModuleList(
            kind.from_pretrained(torch.randn(ROWS, 3), False, **keys) for kind, keys in forms
        )
        self.scales, self.fetches = nn.Parameter(torch.rand(3)), fetches

    def forward(self, ids):
        if self.fetches:
            paramd.torch.fetch(dict.fromkeys(self.tables, ids))
        total = self.tables[2](ids, None, self.scales.expand_as(ids)).square().mean()
        for table in self.tables:
            # Equal calls with equal gradients, which a compiler would like to merge.
            total = total + (table(ids) + table(ids)).square().mean()
        return total


def loop_loss(model, step):
    return model(torch.randint(ROWS, (4, 3), generator=torch.Generator().manual_seed(step)))


@pytest.mark.parametrize(("backend", "fetches"), [("eager", False), ("aot_eager", True)])
def test_a_loop_over_tables_is_one_graph_that_trains_as_torchs_does(
    place, monkeypatch, backend, fetches
):
    local, model = Loop(nn), Loop(paramd.torch, fetches)
    train(local, torch.optim.SGD(local.parameters(), lr=0.1), 4, loop_loss)
    optimizer, counter = (
        paramd.torch.SGD(model, lr=0.1, **place),
        CompileCounterWithBackend(backend),
    )
    lookups, real = [], paramd.Job.lookup
    monkeypatch.setattr(paramd.Job, "lookup", lambda *a, **k: lookups.append(a) or real(*a, **k))
    train(torch.compile(model, fullgraph=True, backend=counter), optimizer, 4, loop_loss)
    assert counter.frame_count == 1
    assert len(lookups) == 4 * (1 if fetches else 13)
    assert_models_match(model, local)


def test_a_collection_gives_its_eager_bits_for_any_number_of_ids(place):
    (eager, optimizer), (model, other) = (
        remote_pair(place | {"job": place["job"] + n}) for n in "ab"
    )
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    train(eager, optimizer, 6, loss)
    train(compiled, other, 6, lambda model, step: model(Jagged(NAMES, *batch(step))))
    assert_same_bits(model, eager)
    # The second has the number of ids as a variable, and serves a copy with tables of its own too.
    twin = torch.compile(copy.deepcopy(model), fullgraph=True, backend=counter)
    train(compiled, other, 1, lambda model, step: model(Jagged(NAMES, *batch(step))))
    assert twin(Jagged(NAMES, *batch(7))) == loss(eager, 7) != loss(model, 7)
    assert counter.frame_count == 2


def test_only_the_tables_that_are_asked_for_get_a_gradient(place):
    pairs = local_pair(), remote_pair(place)
    compiled = torch.compile(pairs[1][0], fullgraph=True, backend="aot_eager")
    for (model, optimizer), call in zip(pairs, (pairs[0][0], compiled), strict=True):
        tables = model.bags.embedding_bags
        torch.autograd.grad(loss(call, 0), model.head.weight)
        loss(call, 0).backward(inputs=[tables["users"].weight])
        tables["tags"].weight.requires_grad = False
        (loss(call, 0) + loss(call, 0)).backward()
        optimizer.step()
        tables["tags"].requires_grad_()
        train(call, optimizer, 1, loss)
    assert_models_match(pairs[1][0], pairs[0][0])
    with pytest.raises(paramd.FailedPreconditionError, match=r"use backward\(\)"):
        torch.autograd.grad(loss(compiled, 0), tables["users"].weight)


def test_a_compiled_table_follows_its_type_and_checks_its_input():
    bag = paramd.torch.EmbeddingBag(ROWS, 2)
    compiled = torch.compile(bag, fullgraph=True, backend="eager")
    ids, offsets = torch.arange(4), torch.tensor([0, 1, 3])
    with pytest.raises(paramd.InvalidArgumentError, match="1 follows 3"):
        compiled(ids, offsets[[0, 2, 1]])
    with pytest.raises(paramd.FailedPreconditionError, match="functional_call"):
        torch.func.functional_call(
            compiled, {"_orig_mod.weight": torch.ones(ROWS, 2)}, (ids, offsets)
        )
    bag.bfloat16()
    with torch.inference_mode():
        torch.testing.assert_close(compiled(ids, offsets), bag(ids, offsets), rtol=0, atol=0)


def test_a_table_is_freed_with_its_module():
    model = Ranker()
    loss(model, 0).backward()
    table = weakref.ref(model.bags.embedding_bags["users"]._table)
    del model
    gc.collect()
    assert table() is None
