"""Embeddings whose rows are narrow, or on disk."""

from functools import partial

import pytest
import torch
from support.tables import held
from support.torch_models import seeded, train

import paramd
import paramd.torch

ROWS = 4000
EVERY = torch.arange(ROWS)
NARROW = pytest.mark.parametrize("name", ["bfloat16", "float16"])


def collection(**keys):
    tables = {"free": None, "bound": ROWS}
    bags = {name: paramd.torch.EmbeddingBag(rows, 8, **keys) for name, rows in tables.items()}
    return paramd.torch.EmbeddingBagCollection(bags)


def loss(bags, step):
    ids = torch.randint(ROWS, (2, 100, 4), generator=torch.Generator().manual_seed(step))
    return (bags(ids).values() - 1).square().mean()


def rows_of(bags):
    return bags(EVERY.expand(2, ROWS)[..., None]).values().detach()


def rounded(values, name):
    return values.to(getattr(torch, name)).float()


def test_rows_on_disk_give_the_same_bits(stored):
    cluster, _ = stored()

    def trained(job, **keys):
        bags = seeded(partial(collection, **keys))
        optimizer = paramd.torch.Adam(bags, lr=0.1, address=cluster.address, job=job)
        train(bags, optimizer, 8, loss)
        tables = optimizer.job.describe().tables.values()
        return rows_of(bags), bags.state_dict(), [table.disk_rows > 0 for table in tables]

    *cached, has_spilled = trained("cached", cache_bytes="32KiB")
    *whole, has_others_spilled = trained("whole")
    assert (has_spilled, has_others_spilled) == ([True, True], [False, False])
    torch.testing.assert_close(cached, whole, rtol=0, atol=0)


@NARROW
def test_a_narrow_run_that_is_saved_goes_on_with_the_same_bits(place, name):
    def start(job, seed):
        bags = seeded(partial(collection, storage_dtype=name), seed)
        return bags, paramd.torch.Adam(bags, lr=0.1, **place | {"job": place["job"] + job})

    (bags, optimizer), (resumed, other) = start("a", 0), start("b", 1)
    train(bags, optimizer, 3, loss)
    resumed.load_state_dict(bags.state_dict())
    other.load_state_dict(optimizer.state_dict())
    assert torch.equal(rows_of(resumed), rows_of(bags))
    train(bags, optimizer, range(3, 6), loss)
    train(resumed, other, range(3, 6), loss)
    assert torch.equal(rows_of(resumed), rows_of(bags))
    for table in bags.embedding_bags.values():
        stored = torch.tensor(list(held(optimizer.job, table.table_name).values()))
        assert len(stored) > 1000
        assert torch.equal(stored, rounded(stored, name))


@NARROW
def test_assigned_rows_read_the_same_before_and_after_the_job_has_them(place, name):
    matrix = seeded(lambda: torch.randn(5, 3))
    table = paramd.torch.Embedding.from_pretrained(matrix, freeze=False, storage_dtype=name)
    assert f"storage_dtype={name!r}" in repr(table)
    assert torch.equal(table(EVERY[:5]), rounded(matrix, name))
    optimizer = paramd.torch.SGD(table, **place)
    assert torch.equal(table(EVERY[:5]), rounded(matrix, name))
    with torch.no_grad():
        table.weight[2] = matrix[2] = torch.tensor([0.001, -300.7, 1 / 3])
    assert torch.equal(table(EVERY[:5]), rounded(matrix, name))
    optimizer.step()
    assert torch.equal(table(EVERY[:5]), rounded(matrix, name))


@NARROW
def test_max_norm_settles_on_a_narrow_row(place, name):
    matrix = seeded(lambda: torch.randn(50, 8) * 3)
    table = paramd.torch.Embedding.from_pretrained(matrix, False, max_norm=1, storage_dtype=name)
    optimizer = paramd.torch.SGD(table, **place)
    seen, stored = [], rounded(matrix, name)
    for _ in range(6):
        expected = torch.nn.functional.embedding(EVERY[:50], stored, max_norm=1)
        torch.testing.assert_close(table(EVERY[:50]), expected)
        optimizer.step()
        seen.append(held(optimizer.job, "table"))
        stored = torch.tensor(list(seen[-1].values()))
    assert seen[-1] == seen[-2]
    wanted = matrix / matrix.norm(dim=1, keepdim=True)
    error = 2 * torch.finfo(getattr(torch, name)).eps
    torch.testing.assert_close(stored, wanted, rtol=error, atol=0)


def test_a_type_or_a_value_that_cannot_be_stored_is_refused():
    with pytest.raises(paramd.InvalidArgumentError, match="storage_dtype"):
        paramd.torch.Embedding(5, 2, storage_dtype="int8")
    table = paramd.torch.Embedding(2, 1, storage_dtype="float16")
    before = table(EVERY[:2])
    with pytest.raises(
        RuntimeError, match=r"row 1 has the value 70000\.0, which the storage_dtype"
    ):
        table.load_state_dict({"weight": torch.tensor([[1.0], [7e4]])})
    assert torch.equal(table(EVERY[:2]), before)
