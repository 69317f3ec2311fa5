"""Embeddings on server tables, and `nn.Embedding(sparse=True)`."""

import copy
import gc
import io
import pickle
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from support.common import together
from support.tables import held
from support.torch_models import assert_models_match, seeded, train
from torch import nn

import paramd
import paramd.torch

ROWS = 40


class Recommender(nn.Module):
    def __init__(self, library=paramd.torch, mode="mean", **keys):
        super().__init__()
        self.head = nn.Linear(4, 1)
        self.users = library.Embedding(ROWS, 4, padding_idx=3, **keys)
        self.tags = library.EmbeddingBag(ROWS, 4, mode=mode, padding_idx=-1, **keys)

    def forward(self, users, tags):
        weights = torch.linspace(0, 1, tags.numel()) if self.tags.mode == "sum" else None
        bags = self.tags(tags.flatten(), torch.tensor([0, 0, 3, 7, 8, 20]), weights)
        # Twice, so that two gradients of one table meet.
        return self.head(self.users(users) * bags + self.users(users.flip(0)))


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randint(ROWS, shape, generator=generator) for shape in [(6,), (6, 4)]]


def loss(model, step):
    return (model(*batch(step)) - 1).square().mean()


def local_twin(model, job, **keys):
    """The same model from torch.nn, with the rows that the server has now."""
    twin = Recommender(nn, model.tags.mode, **keys)
    twin.head.load_state_dict(model.head.state_dict())
    for name in ("users", "tags"):
        module = getattr(twin, name)
        module.weight.data = torch.from_numpy(job.lookup(name, np.arange(ROWS)))
        module.weight.data[module.padding_idx] = 0
    return twin


@pytest.fixture
def lookups(monkeypatch):
    """The tables and ids of each lookup."""
    calls = []
    real = paramd.Job.lookup

    def noted(job, table, ids=None, **options):
        wanted = table if ids is None else {table: ids}
        calls.append({name: list(keys) for name, keys in wanted.items()})
        return real(job, table, ids, **options)

    monkeypatch.setattr(paramd.Job, "lookup", noted)
    return calls


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_they_follow_torchs_own_in_the_same_step_as_the_dense_layers(place, mode):
    model = seeded(partial(Recommender, mode=mode))
    optimizer = paramd.torch.Adagrad(model, lr=0.1, eps=1e-3, **place)
    twin = local_twin(model, optimizer.job)
    train(model, optimizer, 20, loss)
    train(twin, torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=1e-3), 20, loss)
    assert optimizer.job.step == 20
    assert_models_match(local_twin(model, optimizer.job), twin)
    assert 3 not in held(optimizer.job, "users")


def test_rmsprop_follows_torchs_own_while_the_batches_have_the_same_rows(place):
    def same_batch(model, _):
        return loss(model, 0)

    keys = {"lr": 0.003, "eps": 1e-3, "momentum": 0.5, "centered": True}
    model = seeded(Recommender)
    optimizer = paramd.torch.RMSprop(model, **keys, **place)
    twin = local_twin(model, optimizer.job)
    train(model, optimizer, 10, same_batch)
    train(twin, torch.optim.RMSprop(twin.parameters(), **keys), 10, same_batch)
    assert_models_match(local_twin(model, optimizer.job), twin)


def test_their_gradients_are_accumulated_unscaled_clipped_and_zeroed(place):
    model = seeded(Recommender)
    remote = paramd.torch.SGD(model, lr=0.5, **place)
    twin = local_twin(model, remote.job)
    for one, optimizer in [(model, remote), (twin, torch.optim.SGD(twin.parameters(), lr=0.5))]:
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            loss(one, 99).backward()
            one.zero_grad(set_to_none=step % 2 == 0)
            for part in (2 * step, 2 * step + 1):
                scaler.scale(loss(one, part)).backward()
            if step == 3:
                next(one.users.parameters()).grad[0] = torch.inf
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(one.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
    assert remote.job.step == 5
    assert_models_match(local_twin(model, remote.job), twin)


def test_any_id_is_a_row_and_policies_reach_the_server(place):
    table = paramd.torch.Embedding(None, 2, init="zeros", admit_after=2, max_idle_steps=3)
    optimizer = paramd.torch.SGD(table, lr=1, **place)
    for ids in ([-(2**63), 2**63 - 1, 7], [-(2**63), 2**63 - 1], [2**63 - 1], [], [8]):
        optimizer.zero_grad(set_to_none=False)
        table(torch.tensor(ids, dtype=torch.int64)).sum().backward()
        optimizer.step()
    assert held(optimizer.job, table.table_name) == {2**63 - 1: [-2, -2]}


def test_a_frozen_table_keeps_its_rows_and_ages_again_when_it_is_trained(place):
    table = paramd.torch.Embedding(None, 2, init="zeros", max_idle_steps=2)
    model = nn.Sequential(table, nn.PReLU())
    optimizer = paramd.torch.SGD(model, lr=1, **place)

    def rows_after(steps, row):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.tensor([row])).sum().backward()
            optimizer.step()
        return set(held(optimizer.job, table.table_name))

    assert rows_after(1, 7) == {7}
    table.requires_grad_(False)
    assert rows_after(5, 7) == {7}
    table.requires_grad_(True)
    assert rows_after(1, 8) == {7, 8}
    assert rows_after(1, 8) == {8}


def test_groups_freezing_and_types_apply_to_tables(place):
    model = seeded(Recommender).to(torch.bfloat16)
    model.tags.requires_grad_(False)
    groups = [{"params": [*model.head.parameters(), *model.tags.parameters()]}]
    groups.append({"params": model.users.parameters(), "name": "ids", "lr": 0.5})
    optimizer = paramd.torch.SGD(groups, model=model, **place)
    train(model, optimizer, 2, loss)
    tables = optimizer.job.describe().tables
    assert (tables["users"].group, tables["tags"].rows) == ("ids", 0)
    assert tables["users"].rows > 0
    assert model.users(torch.tensor([1])).dtype == torch.bfloat16


def test_a_fetch_is_one_lookup_of_distinct_ids_and_lasts_one_step(place, lookups):
    model = seeded(Recommender)
    optimizer = paramd.torch.SGD(model, lr=0.1, **place)
    users, tags = torch.tensor([5, 5, 1, 1, 3, 2]), torch.full((6, 4), 9)
    lookups.clear()
    paramd.torch.fetch({model.users: users, model.tags: tags})
    before = model(users, tags)
    assert lookups == [{"users": [1, 2, 5], "tags": [9]}]
    before.sum().backward()
    optimizer.step()
    after = model(users, tags)
    torch.testing.assert_close(after, local_twin(model, optimizer.job)(users, tags))


def test_prefetched_rows_are_at_most_a_step_old(place, lookups):
    table = paramd.torch.Embedding(None, 1, init="zeros")
    optimizer = paramd.torch.SGD(table, lr=1, **place)
    ids = torch.tensor([4])
    paramd.torch.prefetch({table: ids})
    for step in range(10):
        paramd.torch.prefetch({table: ids})
        optimizer.zero_grad()
        row = table(ids)
        assert -row.item() in (step, step - 1)
        row.sum().backward()
        optimizer.step()
    assert len(lookups) <= 11
    assert held(optimizer.job, "table") == {4: [-10]}


def test_averages_and_checkpoints_reach_the_rows(stored):
    cluster, client = stored(2)
    table = paramd.torch.Embedding(None, 1, init="zeros")
    optimizer = paramd.torch.SGD(table, lr=1, average="ema", ema_momentum=0.5, address=cluster)
    ids = torch.tensor([4])
    train(table, optimizer, 1, lambda table, step: table(ids).sum())
    optimizer.job.checkpoint()
    train(table, optimizer, 1, lambda table, step: table(ids).sum())
    paramd.torch.fetch({table: ids})
    with optimizer.averaged():
        assert table(ids).item() == -1.25
    assert table(ids).item() == -2
    evaluator = pickle.loads(pickle.dumps(table))
    assert evaluator(ids).item() == -2
    paramd.torch.load_weights(evaluator, client.open_checkpoint(optimizer.job.name))
    assert evaluator(ids).item() == -1


def test_a_model_is_copied_compiled_and_outlives_its_optimizer():
    model = seeded(Recommender)
    train(torch.compile(model, backend="eager"), paramd.torch.SGD(model, lr=0.1), 2, loss)
    gc.collect()
    twin = copy.deepcopy(model)
    twin.load_state_dict(model.state_dict())
    assert list(model.state_dict()) == list(Recommender(nn).state_dict())
    assert loss(twin, 0) == loss(model, 0)


def test_wrong_uses_are_explained(place):
    table = paramd.torch.Embedding(10, 2)
    paramd.torch.SGD(table, **place)
    with pytest.raises(paramd.InvalidArgumentError, match="10"):
        table(torch.tensor([10]))
    with pytest.raises(paramd.InvalidArgumentError, match="integers"):
        table(torch.tensor([1.0]))
    with pytest.raises(paramd.InvalidArgumentError, match="local optimizer cannot"):
        paramd.torch.DiLoCo(table, torch.optim.SGD(table.parameters()), 5, **place)


def sparse_model(seed=0):
    return seeded(partial(Recommender, nn, sparse=True), seed)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_two_workers_with_sparse_embeddings_match_one(place):
    local = sparse_model()

    def both(model, step):
        return (loss(model, 2 * step) + loss(model, 2 * step + 1)) / 2

    train(local, torch.optim.Adagrad(local.parameters(), lr=0.1, eps=1e-3), 15, both)
    models = [sparse_model(0), sparse_model(1)]
    optimizers = [
        paramd.torch.Adagrad(model.parameters(), lr=0.1, eps=1e-3, rank=rank, world_size=2, **place)
        for rank, model in enumerate(models)
    ]
    together(*(partial(train, models[r], optimizers[r], range(r, 30, 2), loss) for r in range(2)))
    evaluator = seeded(partial(Recommender, nn), 2)
    paramd.torch.load_weights(evaluator, optimizers[0].job)
    copied, saved = copy.deepcopy(models[0]), io.BytesIO()
    torch.save(models[0], saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    optimizers[1].close()
    for model in (*models, evaluator, copied, loaded):
        assert_models_match(model, local)


def test_a_sparse_embedding_changes_only_the_rows_of_the_batch(place):
    model = seeded(lambda: nn.Embedding(5, 2, sparse=True))
    before = model.weight.detach().clone()
    optimizer = paramd.torch.AdamW(model.parameters(), lr=0.1, weight_decay=0.5, **place)
    train(model, optimizer, 3, lambda model, step: model(input=torch.tensor([1, 1, 3])).sum())
    assert (model.weight != before).all(1).tolist() == [False, True, False, True, False]
    model.load_state_dict({"weight": before})
    assert model(torch.tensor([1])).tolist() == model.state_dict()["weight"][1:2].tolist()
    optimizer.assign_weights()
    assert list(held(optimizer.job, "weight").values()) == before.tolist()
    with pytest.raises(paramd.InvalidArgumentError, match="such as 'weight'"):
        paramd.torch.load_weights(nn.Sequential(model), optimizer.job)


def test_without_its_model_a_sparse_gradient_is_made_dense(place):
    local, remote = sparse_model(), sparse_model()
    train(local, torch.optim.SGD(local.parameters(), lr=0.1), 3, loss)
    with pytest.warns(paramd.ConfigWarning, match="model="):
        train(remote, paramd.torch.SGD(remote.named_parameters("other"), lr=0.1, **place), 3, loss)
    assert_models_match(remote, local)


def plain_table(rows=4):
    return nn.Embedding.from_pretrained(torch.zeros(rows, 2), freeze=False, sparse=True)


def lower(model, optimizer, row):
    train(model, optimizer, 1, lambda model, step: model(torch.tensor([row])).sum())


def test_a_model_with_a_sparse_embedding_compiles(place):
    model = nn.Sequential(plain_table())
    lower(torch.compile(model, backend="eager"), paramd.torch.SGD(model, lr=1, **place), 2)
    assert model[0].weight[:, 0].tolist() == [0, 0, -1, 0]


def test_assigning_keeps_the_rows_that_other_workers_trained(place):
    mine, theirs = plain_table(), plain_table()
    optimizer, other = (paramd.torch.SGD(model, lr=1, **place) for model in (mine, theirs))
    lower(theirs, other, 0)
    with torch.no_grad():
        mine.weight.clamp_(-5, 5)
    mine.weight.data[1] = 7
    mine.weight.data[2].neg_().sub_(2)
    optimizer.assign_weights()
    assert optimizer.job.lookup("weight", range(4))[:, 0].tolist() == [-1, 7, -2, 0]

    # A state dict means every row, also one that this worker's copy has not seen move.
    lower(theirs, other, 3)
    mine.load_state_dict({"weight": torch.zeros(4, 2)})
    optimizer.assign_weights()
    assert not optimizer.job.lookup("weight", range(4)).any()


def test_an_export_fills_a_sparse_embedding_as_the_docs_say(place, tmp_path):
    model, fresh = (nn.Sequential(plain_table()) for _ in range(2))
    optimizer = paramd.torch.SGD(model, lr=1, **place)
    lower(model, optimizer, 2)
    optimizer.client.export(place["job"], tmp_path / "w.safetensors")
    state = safetensors.torch.load_file(tmp_path / "w.safetensors")
    state["0.weight"] = state.pop("0.weight.rows")[state.pop("0.weight.ids").argsort()]
    fresh.load_state_dict(state)
    assert_models_match(fresh, model)


def test_other_uses_of_a_tables_parameter_leave_its_gradient_right(place):
    model = nn.Sequential(paramd.torch.Embedding(None, 1, init="zeros"), nn.Linear(1, 1))
    optimizer = paramd.torch.SGD(model, lr=1, **place)
    slope = model[1].weight.item()
    total = model(torch.tensor([1, 2, 3])).sum()
    with pytest.raises(paramd.FailedPreconditionError, match=r"use backward\(\)"):
        torch.autograd.grad(total, [*model.parameters()], allow_unused=True, retain_graph=True)
    torch.autograd.grad(total, model[1].weight, retain_graph=True)
    total.backward(inputs=[*model.parameters()], retain_graph=True)
    total.backward()
    optimizer.step()
    assert optimizer.job.lookup("0", [1, 2, 3]).tolist() == [[-2 * slope]] * 3
