"""A model around a collection of bags, its twin from torch.nn, and batches for both."""

import torch
from torch import nn

import paramd.torch

ROWS, SAMPLES = 30, 5
# Two features share a table, and two tables share a feature.
FEATURES = {"users": ["user"], "goods": ["clicked", "bought"], "tags": ["bought"]}
NAMES = ["user", "clicked", "bought"]
WIDTH = 3 + 2 * 43 + 8


class Jagged:
    """The methods of TorchRec's KeyedJaggedTensor that a collection calls."""

    def __init__(self, keys, values, offsets, weights=None):
        self._keys, self._values, self._offsets, self._weights = keys, values, offsets, weights

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def offsets(self):
        return self._offsets

    def weights_or_none(self):
        return self._weights


def batch(step, features=3):
    """Ids and offsets, with some empty bags."""
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(4, (features * SAMPLES,), generator=generator)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    return ids, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


class LocalCollection(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.embedding_bags = nn.ModuleDict(tables)

    def forward(self, ids, offsets, weights=None):
        pooled = []
        for table, features in FEATURES.items():
            for number in map(NAMES.index, features):
                own = offsets[number * SAMPLES : (number + 1) * SAMPLES + 1]
                span = slice(own[0], own[-1])
                scales = None if weights is None else weights[span]
                pooled.append(self.embedding_bags[table](ids[span], own[:-1] - own[0], scales))
        return torch.cat(pooled, 1)


class Ranker(nn.Module):
    """With either library it starts from the same weights."""

    def __init__(self, library=paramd.torch, mode="mean", **keys):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, 1)
        forms = {"users": (3, "sum", None), "goods": (43, mode, 2), "tags": (8, "sum", None)}
        tables = {
            name: library.EmbeddingBag.from_pretrained(
                torch.randn(ROWS, dim), False, mode=mode, padding_idx=padding, **keys
            )
            for name, (dim, mode, padding) in forms.items()
        }
        if library is nn:
            self.bags = LocalCollection(tables)
        else:
            self.bags = paramd.torch.EmbeddingBagCollection(tables, FEATURES)

    def forward(self, *inputs):
        pooled = self.bags(*inputs)
        pooled = pooled if isinstance(pooled, torch.Tensor) else pooled.values()
        return (self.head(pooled.tanh()) - 1).square().mean()


def loss(model, step):
    return model(*batch(step))


def local_pair(**keys):
    local = Ranker(nn, **keys)
    return local, torch.optim.Adagrad(local.parameters(), lr=0.05, eps=1e-3)


def remote_pair(place, **keys):
    model = Ranker(**keys)
    return model, paramd.torch.Adagrad(model, lr=0.05, eps=1e-3, **place)
