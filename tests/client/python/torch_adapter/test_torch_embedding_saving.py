"""Tables in state dicts, copies and pickles, and after their optimizer."""

import copy
import gc
import io
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.common import together
from support.tables import held
from support.torch_models import assert_models_match, seeded, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import paramd
import paramd.torch

ROWS = 30
EVERY = torch.arange(ROWS)


class Model(nn.Module):
    def __init__(self, **keys):
        super().__init__()
        policies = {"admit_after": 2, "max_idle_steps": 4}
        self.free = paramd.torch.Embedding(None, 2, padding_idx=3, **policies, **keys)
        self.bound = paramd.torch.Embedding(ROWS, 2, padding_idx=3, **keys)
        self.plain = nn.Embedding(ROWS, 2, sparse=True)
        self.head = nn.Linear(6, 1)

    def rows(self, ids=EVERY):
        return torch.cat([self.free(ids), self.bound(ids), self.plain(ids)], -1)

    def forward(self, ids=EVERY):
        return self.head(self.rows(ids))


def loss(model, step):
    ids = torch.randint(ROWS - 5, (12,), generator=torch.Generator().manual_seed(step))
    return (model(ids) - 1).square().mean()


def adam(model, place, job="", **options):
    return paramd.torch.Adam(model, lr=0.1, **place | {"job": place["job"] + job}, **options)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def states(model, optimizer):
    weights = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    return through_a_file(weights), through_a_file(optimizer.state_dict())


@pytest.fixture(scope="module")
def storing(tmp_path_factory):
    with paramd.LocalCluster(2, tmp_path_factory.mktemp("data")) as cluster:
        yield cluster


@pytest.fixture
def kept(storing, place):
    """A fresh job on shards that keep checkpoints."""
    return place | {"address": storing.address}


def tagged(optimizer):
    return [one for one in optimizer.client.list_checkpoints(optimizer.job.name) if one.tag]


@pytest.mark.parametrize("limit", [2**30, 0])
def test_a_resume_gives_the_same_bits_in_any_order_and_job(kept, limit):
    make = partial(Model, max_carried_bytes=limit)
    model = seeded(make)
    with adam(model, kept) as optimizer:
        train(model, optimizer, 5, loss)
        weights, state = states(model, optimizer)
        train(model, optimizer, range(5, 10), loss)
        expected, rows = model(), held(optimizer.job, "free")
        assert len(tagged(optimizer)) == (limit == 0)
    for order in ("wbs", "bws", "bsw"):
        for job in ("", order):  # The first is at step 10.
            model = seeded(make, 1)
            for action in order:
                if action == "w":
                    model.load_state_dict(weights)
                elif action == "b":
                    optimizer = adam(model, kept, job)
                else:
                    optimizer.load_state_dict(state)
            with optimizer:
                train(model, optimizer, range(5, 10), loss)
                assert torch.equal(model(), expected), (order, job)
                assert held(optimizer.job, "free") == rows


@pytest.mark.parametrize("library", [paramd.torch, nn])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_optimizers_state_rolls_back_only_rows_that_were_loaded(place, library, is_loaded):
    def make():
        table = library.Embedding.from_pretrained(torch.zeros(ROWS, 2), freeze=False, sparse=True)
        return nn.Sequential(table, nn.PReLU().requires_grad_(False))

    model, again = make(), make()
    with adam(model, place) as optimizer:
        train(model, optimizer, 2, loss)
        weights, state = states(model, optimizer)
        train(model, optimizer, 2, loss)
    if is_loaded:
        again.load_state_dict(weights)
    adam(again, place).load_state_dict(state)
    assert torch.equal(again[0](EVERY), weights["0.weight"] if is_loaded else model[0](EVERY))


@pytest.mark.parametrize("key", ["free.rows", "bound.weight", "plain.weight"])
def test_changing_and_loading_a_state_dict_keeps_an_async_peers_update(place, key):
    mine, theirs = Model(), Model()
    optimizer, other = adam(mine, place), adam(theirs, place)
    train(mine, optimizer, 3, loss)
    state = copy.deepcopy(mine.state_dict())
    train(theirs, other, 1, loss)
    expected = theirs.state_dict()[key].clone()
    expected[0] += 1
    state[key][0] += 1
    mine.load_state_dict(state)
    optimizer.close()
    torch.testing.assert_close(theirs.state_dict()[key], expected)


def test_a_state_dict_sends_no_edits_and_a_late_write_to_it_is_refused(kept):
    model = Model()
    model.free = paramd.torch.Embedding(None, 2, max_carried_bytes=0)
    optimizer = adam(model, kept)
    train(model, optimizer, 1, loss)
    model.head.bias.data.fill_(7)
    state = model.state_dict()
    assert optimizer.job.pull("head.bias")["head.bias"] != 7
    train(model, optimizer, 1, loss)
    state["bound.weight"].zero_()
    with pytest.raises(paramd.FailedPreconditionError, match="changed in place"):
        model()


@pytest.mark.parametrize("limit", [2**30, 0])
def test_two_ranks_resume_together(kept, limit):
    def rank(number, job, steps, saved=None):
        model = Model(max_carried_bytes=limit)
        with adam(model, kept, job, rank=number, world_size=2) as optimizer:
            if saved is None:
                train(model, optimizer, range(number, 6, 2), loss)
                saved = states(model, optimizer)
            else:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            train(model, optimizer, steps[number::2], loss)
            return saved, model()

    first, _ = together(*(partial(rank, r, "", range(6, 12)) for r in range(2)))
    for _, output in together(*(partial(rank, r, "b", range(6, 12), first[0]) for r in range(2))):
        assert torch.equal(output, first[1])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("limit", [2**30, 0])
@pytest.mark.parametrize("has_writer", [False, True])
def test_distributed_checkpoints_take_tables_of_any_length(kept, tmp_path, limit, has_writer):
    model, fresh = (seeded(partial(Model, max_carried_bytes=limit), seed) for seed in (0, 1))
    optimizer, resumed = adam(model, kept), adam(fresh, kept, "b")
    train(model, optimizer, 4, loss)
    # Like DistributedDataParallel, it gives all keys a prefix.
    wrapped = torch.compile(fresh)
    saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    writer = dcp.FileSystemWriter(tmp_path) if has_writer else None
    dcp.async_save(saved, checkpoint_id=tmp_path, storage_writer=writer, no_dist=True).result()
    state = dict(zip("mo", get_state_dict(wrapped, resumed), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    with pytest.raises(paramd.FailedPreconditionError, match="call load_state_dict"):
        fresh()
    set_state_dict(wrapped, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(model, optimizer, range(4, 7), loss)
    train(fresh, resumed, range(4, 7), loss)
    assert torch.equal(fresh(), model())


@pytest.mark.parametrize("limit", [2**30, 0])
def test_copies_keep_their_rows_and_leave_the_job_alone(kept, limit):
    model = seeded(partial(Model, max_carried_bytes=limit))
    model.state_dict()
    optimizer = adam(model, kept)
    model.state_dict()
    assert not tagged(optimizer)
    train(model, optimizer, 3, loss)
    early, evaluator, best = model(), Model(), copy.deepcopy(model)
    evaluator.load_state_dict(model.state_dict())
    pickled = through_a_file(model, weights_only=False)
    train(model, optimizer, range(3, 6), loss)
    late = model.rows()
    for one in (evaluator, best, pickled):
        assert torch.equal(one(), early)
    assert torch.equal(model.rows(), late)
    assert len(tagged(optimizer)) == (2 + 1) * (limit == 0)
    del best, one
    gc.collect()
    assert len(tagged(optimizer)) == (limit == 0)


def test_a_state_dict_has_the_digits_that_lookups_round(place):
    model = seeded(Model)
    optimizer = adam(model, place, pull_dtype="bfloat16")
    train(model, optimizer, 3, loss)
    state = model.state_dict()
    with optimizer.client.open_job(place["job"], role="observer") as job:
        assert state["free.rows"].tolist() == list(held(job, "free").values())
        assert state["bound.weight"][4:].tolist() == job.lookup("bound", EVERY[4:]).tolist()
    assert not state["bound.weight"][3].any()


def test_a_reference_needs_its_checkpoint(kept, place):
    model = seeded(partial(Model, max_carried_bytes=0))
    optimizer = adam(model, kept)
    train(model, optimizer, 3, loss)
    weights, state = states(model, optimizer)
    elsewhere = Model(max_carried_bytes=0)
    moved = adam(elsewhere, place)
    elsewhere.load_state_dict(weights)
    moved.load_state_dict(state)
    for pair in [(model, optimizer), (elsewhere, moved)]:
        train(*pair, [3], loss)
    assert torch.equal(elsewhere(), model())
    with pytest.raises(paramd.FailedPreconditionError, match=r"max_carried_bytes.*--data-dir"):
        elsewhere.state_dict()

    optimizer.job.checkpoint()
    optimizer.client.delete_checkpoint(kept["job"], *tagged(optimizer))
    for one in (model, Model()):
        with pytest.raises(paramd.NotFoundError, match="cannot be found"):
            one.load_state_dict(weights)
    with pytest.raises(paramd.NotFoundError, match="cannot be found"):
        optimizer.load_state_dict(state)
    assert optimizer.job.step == 4


@pytest.mark.filterwarnings("ignore:Sparse invariant", "ignore:Optimizer.load_state_dict")
@pytest.mark.parametrize(
    ("library", "rule", "keys"),
    [
        (paramd.torch, "Adagrad", {}),
        (nn, "Adagrad", {"initial_accumulator_value": 0.5}),
        (nn, "SGD", {"momentum": 0.9}),
    ],
)
def test_a_run_of_torchs_moves_here_midway(place, library, rule, keys):
    local, model = (one.Embedding(ROWS, 2, sparse=True) for one in (nn, library))
    theirs = getattr(torch.optim, rule)(local.parameters(), lr=0.1, **keys)
    ours = getattr(paramd.torch, rule)(model.parameters(), lr=0.1, **keys, **place)
    train(local, theirs, 3, loss)
    model.load_state_dict(local.state_dict())
    ours.load_state_dict(theirs.state_dict())
    for pair in [(local, theirs), (model, ours)]:
        train(*pair, range(3, 6), loss)
    assert_models_match(model, local)
    # And back, and here again.
    for source, optimizer in [(ours, theirs), (theirs, ours)]:
        optimizer.load_state_dict(through_a_file(source.state_dict()))
        for pair in [(local, theirs), (model, ours)]:
            train(*pair, range(6, 8), loss)
        assert_models_match(model, local)


def test_exports_and_state_dicts_serve_as_each_other(place, tmp_path):
    def make(seed):
        return seeded(lambda: nn.Sequential(paramd.torch.Embedding(None, 2)), seed)

    model, loaded, started = make(0), make(0), make(1)
    optimizer = adam(model, place)
    train(model, optimizer, 3, loss)
    [file] = optimizer.client.export(place["job"], tmp_path / "export.safetensors").files
    loaded.load_state_dict(safetensors.torch.load_file(file))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "state.safetensors")
    adam(started, place, "b", from_weights=tmp_path / "state.safetensors")
    for one in (loaded, started):
        assert torch.equal(one(EVERY), model(EVERY))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    table = paramd.torch.Embedding(4, 2)
    before, ids, rows = table(EVERY[:4]), torch.tensor([1, 2]), torch.ones(2, 2)
    lacking = table.state_dict()
    lacking.clear()
    for wrong, complaint in [
        ({"weight": rows}, "size mismatch"),
        ({"ids": ids}, "needs both"),
        ({"ids": ids * 2, "rows": rows}, "id 4 is outside"),
        ({"ids": ids * 0, "rows": rows}, "twice"),
        ({"ids": ids.float(), "rows": rows}, "integers"),
        ({"ids": ids, "rows": rows, "table": ids}, "'table' is not"),
        (lacking, 'Missing key.*"weight"'),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            table.load_state_dict(wrong)
    lacking._metadata[""]["version"] = 1
    with pytest.warns(paramd.ConfigWarning, match="has no rows"):
        table.load_state_dict(lacking)
    assert torch.equal(table(EVERY[:4]), before)


@pytest.mark.parametrize(("has_server", "limit"), [(False, 0), (True, 2**30), (True, 0)])
def test_a_model_outlives_its_optimizer_and_the_next_one_goes_on(kept, has_server, limit):
    model = seeded(partial(Model, max_carried_bytes=limit))
    with paramd.torch.Adam(model, lr=0.1, **kept if has_server else {}) as optimizer:
        train(model, optimizer, 3, loss)
        trained = model()
    assert torch.equal(model(), trained)
    for job, options in [("b", {}), ("b", {"if_exists": "replace"})]:
        optimizer = adam(model, kept, job, **options)
        assert torch.equal(model(), trained)
        train(model, optimizer, 1, loss)
        trained = model()


@pytest.mark.parametrize("fetch", [paramd.torch.fetch, paramd.torch.prefetch])
def test_an_evaluators_fetch_expires(place, fetch):
    model, evaluator = seeded(Model), Model()
    optimizer = adam(model, place)
    paramd.torch.load_weights(evaluator, optimizer.client.open_job(place["job"], role="observer"))
    for is_used in (True, False):
        fetch({evaluator.bound: EVERY})
        if is_used:
            evaluator.bound(EVERY)
        train(model, optimizer, 2, loss)
        assert torch.equal(evaluator.bound(EVERY), model.bound(EVERY))
