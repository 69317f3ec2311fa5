"""Arguments, inputs and uses of the weight, beside `nn.Embedding` and `nn.EmbeddingBag`."""

import copy
import inspect
import threading
import time
from functools import partial

import pytest
import torch
from support.common import together
from support.tables import held
from support.torch_models import assert_models_match, seeded, train
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import paramd
import paramd.torch

ROWS, DIM = 12, 3
MATRIX = torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[1, 4, 4], [2, 7, 1]])
OFFSETS = torch.tensor([0, 2, 2, 6])
FAR = torch.tensor([-(2**63), 5, 2**63 - 1])


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, OFFSETS)


def pretrained(library, kind="Embedding", **arguments):
    return getattr(library, kind).from_pretrained(MATRIX.clone(), freeze=False, **arguments)


def squares(output):
    if output.is_nested:
        output = torch.cat(output.unbind())
    return (output - 1).square().sum()


def step_loss(model, step):
    return squares(model((IDS + step) % ROWS))


def matrix_in(job, name):
    return torch.from_numpy(job.lookup(name, range(ROWS)))


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_the_arguments_are_torchs_in_torchs_order(kind):
    def listed(function):
        parameters = inspect.signature(function).parameters.values()
        return [(one.name, one.default) for one in parameters if one.name != "keys"]

    ours, theirs = getattr(paramd.torch, kind), getattr(nn, kind)
    assert issubclass(ours, theirs)
    assert listed(ours) == listed(theirs)
    assert listed(ours.from_pretrained) == listed(theirs.from_pretrained)
    assert not ours.from_pretrained(MATRIX).weight.requires_grad


@pytest.mark.parametrize(
    ("kind", "arguments", "inputs"),
    [
        ("Embedding", {"padding_idx": 4}, lambda ids: [ids.int()]),
        ("Embedding", {"max_norm": 1.0, "padding_idx": -8}, lambda ids: [ids]),
        ("Embedding", {"max_norm": 1.0, "norm_type": 1.0, "sparse": True}, lambda ids: [ids.T]),
        ("Embedding", {"scale_grad_by_freq": True}, lambda ids: [ids]),
        ("Embedding", {"sparse": True}, lambda ids: [ids[0, 0]]),
        ("Embedding", {"sparse": True}, lambda ids: [ids[:0]]),
        ("Embedding", {"padding_idx": 4}, lambda ids: [jagged(ids.flatten())]),
        ("EmbeddingBag", {"max_norm": 1.0, "sparse": True}, lambda ids: [ids]),
        ("EmbeddingBag", {"mode": "max", "padding_idx": 4}, lambda ids: [ids.flatten(), OFFSETS]),
        ("EmbeddingBag", {"scale_grad_by_freq": True, "mode": "sum"}, lambda ids: [ids]),
        ("EmbeddingBag", {"include_last_offset": True}, lambda ids: [ids.flatten(), OFFSETS.int()]),
        ("EmbeddingBag", {"sparse": True}, lambda ids: [jagged(ids.flatten())]),
        (
            "EmbeddingBag",
            {"mode": "sum", "padding_idx": 4},
            lambda ids: [jagged(ids.flatten()), None, jagged(torch.arange(6.0))],
        ),
    ],
)
def test_each_form_trains_as_torchs_does(place, kind, arguments, inputs):
    def loss(model, step):
        return squares(model(*inputs((IDS + step) % ROWS)))

    local = pretrained(nn, kind, **arguments)
    train(local, torch.optim.SGD(local.parameters(), lr=0.01), 4, loss)
    libraries = {"table": paramd.torch} | ({"weight": nn} if arguments.get("sparse") else {})
    for name, library in libraries.items():
        model = pretrained(library, kind, **arguments)
        optimizer = paramd.torch.SGD(model, lr=0.01, **place | {"job": place["job"] + name})
        train(model, optimizer, 4, loss)
        torch.testing.assert_close(matrix_in(optimizer.job, name), local.weight.detach())
        assert_models_match(model, local)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_any_id_may_be_padding_jagged_or_too_long(place):
    init = {"type": "uniform", "low": 1, "high": 2}
    bag = paramd.torch.EmbeddingBag(None, DIM, 0.5, mode="sum", padding_idx=2**63, init=init)
    optimizer = paramd.torch.SGD(bag, lr=0, **place)
    ids = torch.nested.nested_tensor_from_jagged(FAR, torch.arange(4))
    assert bag(ids).norm(dim=1).tolist() == pytest.approx([0, 0.5, 0.5])
    optimizer.step()
    stored = held(optimizer.job, "table")
    assert list(stored) == FAR[1:].tolist()
    assert torch.tensor(list(stored.values())).norm(dim=1).tolist() == pytest.approx([0.5, 0.5])
    table = paramd.torch.Embedding(None, DIM)
    rows = table(torch.nested.nested_tensor([FAR[:2], FAR[2:]]))
    assert torch.equal(torch.cat(rows.unbind()), table(FAR))


@pytest.mark.parametrize("library", [paramd.torch, nn])
def test_a_rank_with_only_empty_bags_counts_in_the_mean(place, library):
    def rank(number, ids):
        bag = library.EmbeddingBag.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
        optimizer = paramd.torch.SGD(bag, lr=1, rank=number, world_size=2, **place)
        train(bag, optimizer, 1, lambda bag, step: bag(ids, torch.tensor([0])).sum())
        return bag.state_dict()["weight"].tolist()

    ids = torch.tensor([1])
    assert together(partial(rank, 0, ids), partial(rank, 1, ids[:0])) == [[[0], [-0.5]]] * 2


@pytest.mark.parametrize("library", [paramd.torch, nn])
def test_workers_that_shorten_the_same_row_do_so_once(place, library):
    models = [pretrained(library, max_norm=0.1, sparse=True) for _ in range(2)]
    optimizers = [paramd.torch.SGD(model, lr=0.01, **place) for model in models]
    for model in models:
        model(torch.tensor([3])).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    expected = nn.functional.normalize(MATRIX[3], dim=0) * 0.1 - 0.02
    assert (models[1].state_dict()["weight"][3] - expected).norm() < 0.02


@pytest.mark.parametrize("keys", [{}, {"nesterov": True}, {"dampening": 0.5}])
def test_momentum_moves_a_sparse_embeddings_absent_rows_as_in_torch(place, keys):
    local = pretrained(nn, sparse=True)
    train(local, torch.optim.SGD(local.parameters(), 0.01, 0.9, **keys), 6, step_loss)
    for steps in (range(3), range(3, 6)):
        model = pretrained(nn, sparse=True)
        with paramd.torch.SGD(model, 0.01, 0.9, **keys, **place) as optimizer:
            train(model, optimizer, steps, step_loss)
    assert_models_match(model, local)


def set_data(weight):
    weight.data = weight.data * 0.5


EDITS = [
    lambda weight: weight.clamp_(-0.5, 0.5),
    lambda weight: weight.data.mul_(0.9),
    lambda weight: weight[11].copy_(weight[1]),
    lambda weight: weight.data[4].zero_(),
    lambda weight: weight.data.__setitem__(IDS, 2.0),
    lambda weight: weight.div_(weight.norm(dim=1, keepdim=True) + 1),
    lambda weight: torch._foreach_add_([weight], [MATRIX]),
    lambda weight: nn.init.constant_(weight, 0.25),
    lambda weight: nn.init.orthogonal_(weight, generator=torch.Generator().manual_seed(1)),
    lambda weight: nn.init.zeros_(weight),
    set_data,
]


@pytest.mark.parametrize("library", [paramd.torch, nn])
def test_edits_of_the_weight_count(place, library):
    local, model = (pretrained(one, padding_idx=4, sparse=True) for one in (nn, library))
    optimizer = paramd.torch.SGD(model, lr=0.01, **place)
    pairs = [(local, torch.optim.SGD(local.parameters(), lr=0.01)), (model, optimizer)]
    for step, edit in enumerate(EDITS * 2):
        for one, its_optimizer in pairs:
            its_optimizer.zero_grad()
            if step % 2:
                step_loss(one, step).backward()
            with torch.no_grad():
                edit(one.weight)
            if not step % 2:
                step_loss(one, step).backward()
            its_optimizer.step()
        name = "weight" if library is nn else "table"
        torch.testing.assert_close(matrix_in(optimizer.job, name), local.weight.detach())


@pytest.mark.parametrize(
    ("dtype", "max_norm"), [(torch.float32, None), (torch.float32, 1.0), (torch.bfloat16, None)]
)
def test_a_step_reads_only_the_batch_of_a_large_sparse_weight(place, monkeypatch, dtype, max_norm):
    model = nn.Embedding(20_000, 4, sparse=True, max_norm=max_norm, dtype=dtype)
    optimizer = paramd.torch.SGD(model, lr=0.01, **place)
    counts, compare = [], paramd.torch._sparse.differing
    monkeypatch.setattr(
        paramd.torch._sparse,
        "differing",
        lambda rows, others: counts.append(len(rows)) or compare(rows, others),
    )
    train(model, optimizer, 5, step_loss)
    assert sum(counts) < 100
    model.weight.data[[1, 19_999]] = 0.25
    assert model(torch.tensor([1])).tolist() == [[0.25] * 4]
    train(model, optimizer, [1], step_loss)
    optimizer.close()
    with optimizer.client.open_job(place["job"], role="observer") as job:
        assert job.lookup("weight", [1, 19_999]).tolist() == [[0.25] * 4] * 2


@pytest.mark.parametrize("library", [paramd.torch, nn])
def test_an_edit_keeps_another_workers_update(place, library):
    mine, theirs = (pretrained(library, sparse=True) for _ in range(2))
    optimizer, other = (paramd.torch.SGD(model, lr=1, **place) for model in (mine, theirs))
    mine.weight.data[:2] += 3
    train(theirs, other, 1, lambda model, step: model(torch.tensor([1, 2])).sum())
    optimizer.step()
    moved = theirs.state_dict()["weight"] - MATRIX
    assert moved[:4, 0].tolist() == pytest.approx([3, 2, -1, 0])


@pytest.mark.parametrize("library", [paramd.torch, nn])
@pytest.mark.parametrize("max_norm", [None, 0.7])
def test_an_edit_that_every_rank_makes_counts_once(place, library, max_norm):
    def run(model, optimizer, losses, late_steps=()):
        for step in range(4):
            time.sleep(0.03 * (step in late_steps))
            if max_norm is None:
                model.weight.data.mul_(0.9)
            train(model, optimizer, [step], losses)
        return model

    def rank(number):
        def loss(model, step):
            return step_loss(model, 2 * step + number)

        model = pretrained(library, max_norm=max_norm, sparse=True)
        options = {"rank": number, "world_size": 2, **place}
        with paramd.torch.SGD(model, lr=0.1, **options) as optimizer:
            return run(model, optimizer, loss, range(number, 4, 2))

    def both(model, step):
        return (step_loss(model, 2 * step) + step_loss(model, 2 * step + 1)) / 2

    local = pretrained(nn, max_norm=max_norm, sparse=True)
    run(local, torch.optim.SGD(local.parameters(), lr=0.1), both)
    for model in together(partial(rank, 0), partial(rank, 1)):
        assert_models_match(model, local)


def halve_rows(model):
    model.weight.data[[1, 4]] = model(torch.tensor([1, 4])).detach() / 2


def halve_state_dict(model):
    model.load_state_dict({"weight": model.state_dict()["weight"] / 2})


@pytest.mark.parametrize(
    ("library", "options"), [(paramd.torch, {}), (paramd.torch, {"max_carried_bytes": 0}), (nn, {})]
)
@pytest.mark.parametrize("end", ["close", "checkpoint", "export", "assign_weights"])
def test_an_edit_that_every_rank_sends_between_steps_counts_once(
    stored, tmp_path, library, options, end
):
    cluster, client = stored()

    def rank(number, job, edit, first_is_done):
        model = pretrained(library, sparse=True, **options)
        place = {"address": cluster.address, "job": job, "rank": number, "world_size": 2}
        with paramd.torch.SGD(model, lr=0, **place) as optimizer:
            train(model, optimizer, 1, step_loss)
            if number == 0:  # The late one, since its load would win.
                first_is_done.wait(0.5)
            edit(model)
            if end == "checkpoint":
                optimizer.job.checkpoint()
            elif end == "export":
                optimizer.client.export(job, tmp_path / f"{job}-{number}")
            else:
                getattr(optimizer, end)()
            first_is_done.set()

    for edit in [halve_rows] if options else [halve_rows, halve_state_dict]:
        local, name, event = pretrained(nn), edit.__name__, threading.Event()
        edit(local)
        together(*(partial(rank, number, name, edit, event) for number in range(2)))
        with client.open_job(name, role="observer") as job:
            assert torch.equal(matrix_in(job, "weight" if library is nn else "table"), local.weight)


@pytest.mark.parametrize("library", [paramd.torch, nn])
def test_a_rank_that_saves_alone_is_not_held_up_for_good(stored, monkeypatch, caplog, library):
    monkeypatch.setattr(paramd._adapter.worker, "_PEER_WAIT_SECONDS", 0.2)
    place = {"address": stored()[0].address, "job": "alone", "world_size": 2}
    model, other = (pretrained(library, sparse=True, max_norm=0.5) for _ in range(2))
    first, second = (paramd.torch.SGD(m, rank=r, **place) for r, m in enumerate((model, other)))
    name = "weight" if library is nn else "table"

    # These give the same rows however often they are made, so nobody is waited for.
    model.load_state_dict({"weight": 2 * MATRIX})
    first.job.checkpoint()
    model(IDS)
    first.job.checkpoint()
    assert matrix_in(second.job, name)[1].norm().item() == pytest.approx(0.5)
    assert "for the other ranks" not in caplog.text

    model.weight.data[0] += 1
    first.job.checkpoint()
    assert "waiting 0.2 s for the other ranks" in caplog.text
    assert torch.equal(matrix_in(second.job, name)[0], 2 * MATRIX[0] + 1)


def test_the_lowest_ranks_edit_of_a_table_wins(place):
    def rank(number):
        model = pretrained(paramd.torch)
        with paramd.torch.SGD(model, lr=0, rank=number, world_size=2, **place) as optimizer:
            model.weight.data[number] += 1 + number
            train(model, optimizer, 1, step_loss)
        return (model.weight - MATRIX)[:2, 0].tolist()

    assert together(partial(rank, 0), partial(rank, 1)) == [pytest.approx([1, 0])] * 2


def test_functional_call_replaces_the_weight():
    table = paramd.torch.Embedding(ROWS, DIM)
    assert torch.equal(torch.func.functional_call(table, {"weight": MATRIX}, IDS), MATRIX[IDS])


def test_a_loss_may_use_the_whole_weight(place):
    def loss(model, step):
        logits = model(IDS) @ model.weight.T
        return logits.logsumexp(-1).sum() + sum(p.abs().sum() for p in model.parameters())

    model = seeded(partial(paramd.torch.Embedding, ROWS, DIM, 4))
    local = nn.Embedding(ROWS, DIM, 4)
    local.load_state_dict(model.state_dict())
    train(local, torch.optim.SGD(local.parameters(), lr=0.1), 3, loss)
    train(model, paramd.torch.SGD(model, lr=0.1, **place), 3, loss)
    assert_models_match(model, local)


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.5)}])
def test_averaged_copies_are_torchs(place, options):
    def averages(library, make_optimizer):
        model = pretrained(library, sparse=True)
        optimizer = make_optimizer(model.parameters(), lr=0.1)
        averaged, by_hand = AveragedModel(model, **options), copy.deepcopy(model)
        for step in range(4):
            train(model, optimizer, [step], step_loss)
            averaged.update_parameters(model)
            for key, value in by_hand.state_dict().items():
                value.lerp_(model.state_dict()[key], 0.5)
        train(model, optimizer, 1, step_loss)
        return averaged(IDS), by_hand(IDS)

    expected = averages(nn, torch.optim.SGD)
    for library in (paramd.torch, nn):
        make = partial(paramd.torch.SGD, **place | {"job": place["job"] + library.__name__})
        torch.testing.assert_close(averages(library, make), expected)


def test_the_seed_and_nn_init_decide_the_initial_rows(place):
    def first_rows(n, name, init=lambda table: None, **options):
        tables = seeded(lambda: nn.ModuleList(paramd.torch.Embedding(None, 64) for _ in "ab"), n)
        init(tables[0])
        before = tables[0](FAR)
        optimizer = paramd.torch.SGD(tables, **place | {"job": place["job"] + name}, **options)
        assert not optimizer.job.describe().tables["0"].rows
        assert options or torch.equal(tables[0](FAR), before)
        assert not torch.equal(tables[0](FAR), tables[1](FAR))
        return tables[0](FAR)

    assert torch.equal(first_rows(0, "a"), first_rows(0, "b"))
    assert not torch.equal(first_rows(0, "c"), first_rows(1, "d"))
    assert torch.equal(first_rows(0, "e", seed=7), first_rows(1, "f", seed=7))
    rows = first_rows(0, "g", lambda table: nn.init.uniform_(table.table, 2, 3))
    assert 2 <= rows.min() < 2.1 < 2.9 < rows.max() <= 3
    rows = first_rows(0, "h", lambda table: table.weight.data.normal_(mean=5, std=0.01))
    assert (rows.mean().item(), rows.std().item()) == pytest.approx((5, 0.01), rel=0.2)
    assert torch.equal(first_rows(1, "h", seed=None), rows)  # It joins.
    assert first_rows(0, "i", lambda table: nn.init.ones_(table.weight)).eq(1).all()


@pytest.mark.parametrize("limit", [0, 2**30])
def test_a_models_own_initialization_reaches_a_table(place, limit):
    def initialize(module):
        if isinstance(module, nn.Embedding):
            nn.init.xavier_uniform_(module.weight)
            assert module(torch.tensor(2)).all()
            module.weight.data[module.padding_idx].zero_()
            module.weight.data[[5, -1]] = torch.ones(2, 6)

    model = nn.Sequential(paramd.torch.Embedding(594, 6, 2, max_carried_bytes=limit))
    optimizer = paramd.torch.SGD(model, **place)
    model.apply(initialize)
    optimizer.step()
    rows = model(torch.arange(594))
    assert torch.equal(rows, torch.from_numpy(optimizer.job.lookup("0", range(594))))
    assert rows[[2, 5, 593]].tolist() == [[0] * 6, [1] * 6, [1] * 6]
    assert 0.099 < rows[6:593].abs().max() <= 0.1
    assert list(held(optimizer.job, "0")) == [2, 5, 593]


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda table: table.weight.data.clamp_(-1, 1), "clamp_"),
        (lambda table: torch._foreach_mul_([table.weight.data], 2), "_foreach_mul_"),
        (lambda table: set_data(table.weight), r"\.data"),
        (lambda table: nn.init.xavier_normal_(table.weight), "xavier"),
        (lambda table: nn.init.kaiming_uniform_(table.weight), "kaiming_uniform_"),
        (lambda table: nn.init.orthogonal_(table.weight), "orthogonal_"),
        (lambda table: nn.init.trunc_normal_(table.weight), "trunc_normal_"),
        (lambda table: table(FAR) @ table.weight.T, "T cannot"),
        (lambda table: table.weight.square().sum().backward(), "weight_decay="),
        (lambda table: AveragedModel(table).update_parameters(table), 'average="ema"'),
        (lambda table: table.weight.register_hook(print), "register_hook"),
        (lambda table: setattr(table, "weight", nn.Parameter(MATRIX)), "tied"),
        (lambda table: paramd.torch.Embedding(5, 2, max_norm=1, admit_after=2), "admit_after"),
    ],
)
def test_what_a_table_cannot_do_is_refused_by_name(use, complaint):
    table = paramd.torch.Embedding(None, DIM)
    before = table(FAR)
    with pytest.raises(paramd.Error, match=complaint):
        use(table)
    assert torch.equal(table(FAR), before)


def test_a_local_optimizer_or_an_average_of_state_dicts_is_refused():
    table = pretrained(paramd.torch)
    with pytest.raises(paramd.FailedPreconditionError, match=r"optimizer of paramd\.torch"):
        train(table, torch.optim.SGD(table.parameters()), 1, lambda t, _: t(IDS[0, 0]).sum())
    table = paramd.torch.Embedding(None, DIM)
    table.state_dict()["rows"].mul_(0.5)
    with pytest.raises(paramd.FailedPreconditionError, match="changed in place"):
        table(FAR)
