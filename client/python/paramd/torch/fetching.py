"""Reads the rows of several embeddings ahead of their use, in one lookup."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from paramd.errors import InvalidArgumentError
from paramd.torch._bags import Bags
from paramd.torch._ids import Distinct, flat_ids
from paramd.torch._operators import bags_from
from paramd.torch._rows import RowSource
from paramd.torch._table import Table
from paramd.torch.collection import EmbeddingBagCollection
from paramd.torch.embedding import _TableModule

# A batch's ids, by embedding. A collection has its input, or a tuple or list of its arguments.
Ids: TypeAlias = Mapping[Any, Any]


def fetch(batch: Ids) -> None:
    """Reads the rows of several embeddings in one request a shard, for use until the next step.

    paramd.torch.fetch({self.users: users, self.items: items})
    scores = (self.users(users) * self.items(items)).sum(-1)
    """
    _start(_bags_in(batch), is_ahead=False)


def prefetch(batch: Ids) -> None:
    """Starts to read the next batch's rows, which may be a step old by the time they are used."""
    _start(_bags_in(batch), is_ahead=True)


def distinct_in(batch: Ids) -> dict[Table, Distinct]:
    return _by_table(_bags_in(batch))


def _bags_in(batch: Ids) -> list[Bags]:
    if not isinstance(batch, Mapping):
        raise InvalidArgumentError(f"ids must come in a dict by embedding, not {type(batch)}")
    found = []
    for module, given in batch.items():
        if isinstance(module, EmbeddingBagCollection):
            # A DataLoader turns a tuple into a list.
            found.append(module._bags(*(given if type(given) in (tuple, list) else [given])))
        elif isinstance(module, _TableModule):
            found.append(Bags([module], [[0]], 1, flat_ids(given)))
        else:
            raise InvalidArgumentError(f"{module!r:.80} is not a paramd.torch embedding")
    return found


def _by_table(batch: Iterable[Bags]) -> dict[Table, Distinct]:
    parts = defaultdict(list)
    for bags in batch:
        for module, ids in zip(
            bags.modules, bags.ids_by_table(bags.checked_offsets()), strict=True
        ):
            parts[module._table].append(ids)
    return {
        table: table.distinct(np.concatenate(own) if len(own) > 1 else own[0])
        for table, own in parts.items()
    }


def _start(batch: list[Bags], *, is_ahead: bool) -> None:
    if not torch.compiler.is_compiling():
        _read(batch, is_ahead)
    elif batch:
        uses = [(bags, number) for bags in batch for number in range(len(bags.modules))]
        modules = list({bags.modules[number]: None for bags, number in uses})
        torch.ops.paramd.fetch(
            [module._anchor.key for module in modules],
            [modules.index(bags.modules[number]) for bags, number in uses],
            [bags.ids for bags, _ in uses],
            [bags.offsets for bags, _ in uses],
            [feature for bags, number in uses for feature in bags.features[number]],
            [len(bags.features[number]) for bags, number in uses],
            [bags.feature_count for bags, _ in uses],
            is_ahead,
        )


def _read(batch: list[Bags], is_ahead: bool) -> None:
    wanted: dict[RowSource, dict[str, Distinct]] = defaultdict(dict)
    for table, distinct in _by_table(batch).items():
        if table.held is None and table.source is not None:
            wanted[table.source][table.name] = distinct
    for source, ids in wanted.items():
        (source.prefetch if is_ahead else source.fetch)(ids)


# It claims to write the keys, which keeps it in the graph, and ahead of the tables' lookups.
@torch.library.custom_op(
    "paramd::fetch",
    mutates_args=["keys"],
    schema="(Tensor(a!)[] keys, int[] tables, Tensor[] ids, Tensor?[] offsets, int[] features, "
    "int[] counts, int[] feature_counts, bool is_ahead) -> ()",
)
def _fetch(
    keys: list[Tensor],
    tables: list[int],
    ids: list[Tensor],
    offsets: list[Tensor | None],
    features: list[int],
    counts: list[int],
    feature_counts: list[int],
    is_ahead: bool,
) -> None:
    """But for `keys` and `features`, the lists have an item for each use of a table."""
    batch = []
    for table, count, *fields in zip(tables, counts, feature_counts, ids, offsets, strict=True):
        batch.append(bags_from([int(keys[table])], features[:count], [count], *fields))
        features = features[count:]
    _read(batch, is_ahead)
