"""`EmbeddingBagCollection`, beside a loop over `nn.EmbeddingBag`."""

import copy
import pickle

import pytest
import torch
from support.calls import Calls
from support.common import eventually
from support.torch_bags import (
    FEATURES,
    NAMES,
    ROWS,
    SAMPLES,
    Jagged,
    Ranker,
    batch,
    local_pair,
    loss,
    remote_pair,
)
from support.torch_models import assert_models_match, assert_same_bits, through_a_file, train
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import paramd
import paramd.torch
from paramd.torch import EmbeddingBag, EmbeddingBagCollection


@pytest.mark.parametrize("keys", [{}, {"mode": "sum"}, {"max_norm": 2.0}])
def test_it_trains_as_a_loop_over_torchs_bags_does(place, keys):
    pairs = local_pair(**keys), remote_pair(place, **keys)
    for pair in pairs:
        train(*pair, 8, loss)
    assert_models_match(pairs[1][0], pairs[0][0])


def test_weights_scale_the_rows_and_get_their_gradient(place):
    pairs, gradients = (local_pair(mode="sum"), remote_pair(place, mode="sum")), []
    ids, offsets = batch(0)
    for model, optimizer in pairs:
        weights = torch.linspace(-1, 2, len(ids), requires_grad=True)
        total = model(ids, offsets, weights)
        gradients += torch.autograd.grad(total, weights, retain_graph=True)
        total.backward()
        optimizer.step()
    torch.testing.assert_close(*gradients)
    assert_models_match(pairs[1][0], pairs[0][0])


def test_a_keyed_jagged_tensor_is_read_by_its_keys():
    tables = Ranker(mode="sum").bags.embedding_bags
    plain, weighted = (
        EmbeddingBagCollection(dict(tables), FEATURES, is_weighted=flag) for flag in (False, True)
    )
    ids, offsets = batch(0, features=4)
    weights = torch.rand(len(ids))
    jagged = Jagged(["bought", "unused", "user", "clicked"], ids.int(), offsets.int(), weights)
    for collection in (plain, weighted):
        pooled = collection(jagged)
        assert pooled.keys() == ["user", "clicked", "bought@goods", "bought@tags"]
        assert pooled.length_per_key() == [3, 43, 43, 8]
        assert pooled.offset_per_key() == [0, 3, 46, 89, 97]
        for key, table in zip(pooled.keys(), ["users", "goods", "goods", "tags"], strict=True):
            number = jagged.keys().index(key.split("@")[0])
            own = offsets[number * SAMPLES : (number + 1) * SAMPLES + 1]
            scales = weights[own[0] : own[-1]] if collection.is_weighted() else None
            expected = tables[table](ids[own[0] : own[-1]], own[:-1] - own[0], scales)
            assert torch.equal(pooled[key], expected)
            assert torch.equal(pooled.to_dict()[key], expected)


def test_bags_of_one_length_need_no_offsets():
    bags, ids = Ranker().bags, torch.randint(ROWS, (3, SAMPLES, 2))
    assert bags.feature_names == NAMES
    assert torch.equal(bags(ids).values(), bags(ids.flatten(), torch.arange(0, 31, 2)).values())
    assert bags(ids[:, :0]).values().shape == (0, 97)
    assert not bags(ids[:, :, :0]).values().any()


def test_its_gradients_are_accumulated_unscaled_clipped_and_frozen(place):
    pairs = local_pair(), remote_pair(place)
    for model, optimizer in pairs:
        scaler, tables = torch.amp.GradScaler("cpu"), model.bags.embedding_bags
        for step in range(6):
            tables["tags"].requires_grad_(step != 1)
            optimizer.zero_grad(set_to_none=step != 4)
            for part in (2 * step, 2 * step + 1):
                scaler.scale(loss(model, part)).backward()
            scaler.scale(loss(model, 99)).backward(inputs=[tables["users"].weight])
            if step == 3:
                tables["goods"].weight.grad[0] = torch.inf
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
    assert pairs[1][1].job.step == 5
    assert_models_match(pairs[1][0], pairs[0][0])


def test_it_is_edited_saved_copied_and_resumed(place):
    (local, _), (model, optimizer) = pairs = local_pair(), remote_pair(place)
    for one, its_optimizer in pairs:
        train(one, its_optimizer, 3, loss)
        one.bags.embedding_bags["goods"].weight.data.mul_(0.5)
    with torch.no_grad():
        torch.testing.assert_close(loss(model.eval(), 9), loss(local, 9))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert loss(twin, 9) == loss(model, 9)
    states = through_a_file([model.state_dict(), optimizer.state_dict()])
    resumed = remote_pair(place | {"job": place["job"] + "-resumed"})
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    for pair in (*pairs, resumed):
        train(*pair, range(3, 6), loss)
    assert_same_bits(resumed[0], model)
    assert_models_match(model, local)


def test_a_narrow_type_rounds_as_in_torch():
    model, local = (Ranker(library, "sum").bfloat16() for library in (paramd.torch, nn))
    pooled = model.bags(*batch(0)).values()
    torch.testing.assert_close(pooled, local.bags(*batch(0)))
    pooled.sum().backward()
    assert model.bags.embedding_bags["users"].weight.grad.dtype == torch.bfloat16


def test_a_step_is_one_lookup_and_one_push():
    with paramd.LocalCluster(1, http=True) as cluster:
        model, optimizer = remote_pair({"address": cluster})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        train(model, optimizer, 1, loss, scheduler.step)
        calls = Calls(cluster)
        train(model, optimizer, 4, loss, scheduler.step)
        eventually(lambda: calls.counts()["Write"] == 4)
        assert calls.counts() == {"LookupStream": 4, "Write": 4}


def test_a_fetch_of_many_mebibytes_is_one_lookup():
    with paramd.LocalCluster(1, http=True) as cluster:
        tables = nn.ModuleList(EmbeddingBag(None, 32, init="zeros") for _ in range(26))
        optimizer, ids = paramd.torch.SGD(tables, address=cluster), torch.arange(8192).view(-1, 8)
        calls = Calls(cluster)
        paramd.torch.fetch(dict.fromkeys(tables, ids))
        sum(table(ids).sum() for table in tables).backward()
        optimizer.step()
        eventually(lambda: calls.counts()["Write"])
        assert calls.counts() == {"LookupStream": 1, "Write": 1}


def test_ids_that_were_fetched_are_not_deduplicated_again(place, monkeypatch):
    (model, _), calls = remote_pair(place), []
    expected, real = loss(model, 0), paramd._pooling.deduplicate
    monkeypatch.setattr(paramd._pooling, "deduplicate", lambda *a: calls.append(a) or real(*a))
    ids, offsets = batch(0)
    paramd.torch.fetch({model.bags: (ids, offsets)})
    assert model(ids, offsets) == expected
    assert len(calls) == 3
    ids.copy_((ids + 1) % ROWS)
    torch.testing.assert_close(model(ids, offsets), Ranker(nn)(ids, offsets))


class Uneven(Jagged):
    def variable_stride_per_key(self):
        return True


IDS, OFFSETS = torch.arange(6), torch.tensor([0, 1, 3, 6])


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ((IDS, torch.tensor([0, 3, 1, 6])), "1 follows 3"),
        ((IDS, torch.tensor([0, 1, 3, 7])), "offset 7 is outside"),
        ((IDS, torch.tensor([0, -1, 3, 6])), "offset -1 is outside"),
        ((IDS, torch.tensor([1, 1, 3, 6])), "start at 0"),
        ((IDS, OFFSETS[:3]), "3 offsets"),
        ((IDS, OFFSETS[:0]), "0 offsets"),
        ((IDS, OFFSETS.float()), "offsets must be a tensor of integers"),
        ((IDS.float(), OFFSETS), "ids must be a tensor of integers"),
        ((IDS + ROWS, OFFSETS), "outside the embedding's 30 rows"),
        ((IDS,), "without offsets"),
        ((IDS.view(2, 3), OFFSETS), "vectors"),
        ((IDS, OFFSETS, torch.ones(5)), "shape"),
        ((IDS, OFFSETS, IDS), "tensor of floats"),
        (([1, 2],), "KeyedJaggedTensor"),
        ((Jagged(["user", "clicked", "other"], IDS, OFFSETS),), "lacks the feature 'bought'"),
        ((Uneven(NAMES, IDS, OFFSETS),), "one batch size"),
    ],
)
def test_bad_input_is_explained(inputs, complaint):
    with pytest.raises(paramd.InvalidArgumentError, match=complaint):
        Ranker(mode="sum").bags(*inputs)


@pytest.mark.parametrize("keys", [{"mode": "sum"}, {"mode": "sum", "scale_grad_by_freq": True}])
def test_a_single_bag_explains_bad_input_too(keys):
    bag = EmbeddingBag(None, 2, **keys)
    for inputs, complaint in [
        ((IDS, torch.tensor([0, 4, 2])), "2 follows 4"),
        ((IDS, torch.tensor([0, 7])), "offset 7 is outside"),
        ((IDS, torch.tensor([0.0])), "integers"),
        ((IDS,), "vector with offsets"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=complaint):
            bag(*inputs)


@pytest.mark.parametrize("keys", [{}, {"scale_grad_by_freq": True}])
def test_weights_that_are_not_finite_do_what_they_do_in_torch(place, keys):
    """GradScaler skips the step of an overflow, and the padding's weight is never used."""
    ids, rows = torch.tensor([[0, 1, 2]]), torch.randn(3, 2)
    local, bag = (
        library.EmbeddingBag.from_pretrained(rows.clone(), False, mode="sum", padding_idx=0, **keys)
        for library in (nn, paramd.torch)
    )
    optimizers = torch.optim.SGD(local.parameters(), lr=1), paramd.torch.SGD(bag, lr=1, **place)
    for model, optimizer in zip((local, bag), optimizers, strict=True):
        scaler = torch.amp.GradScaler("cpu")
        for weights in ([1, torch.inf, 1], [torch.nan, 1, 2]):
            optimizer.zero_grad()
            scaler.scale(model(ids, None, torch.tensor([weights])).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert optimizers[1].job.step == 1
    assert_models_match(bag, local)


def test_what_a_collection_cannot_pool_is_refused():
    bag = EmbeddingBag(4, 2)
    for arguments, complaint in [
        (({},), "one or more"),
        (({"a": nn.EmbeddingBag(4, 2)},), "must be a paramd"),
        (({"a": EmbeddingBag(4, 2, mode="max")},), "max"),
        (({"a": bag, "b": bag},), "comes twice"),
        (({"children": bag},), "be called .children."),
        (({"a.b": bag},), "be called .a.b."),
        (({"a": bag}, {"b": ["x"]}), "the tables are"),
        (({"a": bag}, {"a": "xy"}), "list of distinct names"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=complaint):
            EmbeddingBagCollection(*arguments)
    with pytest.raises(paramd.InvalidArgumentError, match='need the mode "sum"'):
        Ranker().bags(IDS, OFFSETS, torch.ones(6))


def test_a_table_may_have_the_name_of_a_method(place):
    names, ids = ["update", "items", "type", "keys"], torch.ones(4, 1, 1, dtype=torch.long)
    bags = EmbeddingBagCollection({name: EmbeddingBag(2, 1, init="zeros") for name in names})
    optimizer = paramd.torch.SGD(bags.float().train(), lr=1, **place)
    torch.compile(bags, fullgraph=True, backend="eager")(ids)["items"].sum().backward()
    optimizer.step()
    for one in (bags, copy.deepcopy(bags), pickle.loads(pickle.dumps(bags))):
        assert one(ids).values().tolist() == [[0, -1, 0, 0]]
        assert list(one.state_dict()) == [f"embedding_bags.{name}.weight" for name in names]
        assert one.get_submodule("embedding_bags.items") is one.embedding_bags["items"]
        assert len(one.embedding_bags.values()) == 4


def test_a_loss_that_is_kept_does_not_keep_its_batch():
    ids = torch.arange(6)
    total, kept = EmbeddingBag(None, 2)(ids, OFFSETS).sum(), StorageWeakRef(ids.untyped_storage())
    del ids
    total.backward(retain_graph=True)
    total.backward()
    assert kept.expired()
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


def test_an_embeddings_result_is_its_own_and_has_the_type_of_a_shared_parameter():
    table = paramd.torch.Embedding(6, 2)
    assert not table(IDS.view(2, 3)).detach_().requires_grad
    twin = copy.copy(table)
    table.half()
    assert twin(IDS).dtype == torch.float16
