"""A whole PyTorch step of a DLRM, through paramd and with local tables.

There are 26 bags of width 32 with 100,000 rows each, 2,048 samples, and 10 ids a bag. Ids follow
Zipf's law with the exponent 1.05, as clicks do, or with 0 are uniform. The MLPs are 13-512-256-32
and 383-512-256-1, around the dot products of all pairs. Adagrad trains everything.
"""

import itertools
import time

import numpy as np
import torch
from relay import relayed
from torch import nn

import paramd
import paramd.torch

TABLES, ROWS, DIM, SAMPLES, BAG, DENSE = 26, 100_000, 32, 2048, 10, 13
ZIPF = 1.05
LR = 0.01


class Dlrm(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags
        self.bottom = mlp(DENSE, 512, 256, DIM).append(nn.ReLU())
        rows, columns = torch.tril_indices(TABLES + 1, TABLES + 1, -1)
        self.register_buffer("pairs", rows * (TABLES + 1) + columns, persistent=False)
        self.top = mlp(DIM + len(self.pairs), 512, 256, 1)

    def forward(self, dense, ids, labels):
        bottom = self.bottom(dense)
        if isinstance(self.bags, nn.ModuleList):
            pooled = [bag(own) for bag, own in zip(self.bags, ids, strict=True)]
        else:
            pooled = [self.bags(ids).values()]
        vectors = torch.cat([bottom, *pooled], 1).view(len(dense), TABLES + 1, DIM)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        scores = self.top(torch.cat([bottom, products], 1))
        return nn.functional.binary_cross_entropy_with_logits(scores, labels)


def mlp(*widths):
    layers = [[nn.Linear(*pair), nn.ReLU()] for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def tables(library):
    """All rows exist from the start, so no step is spent on making them."""
    torch.manual_seed(0)
    for _ in range(TABLES):
        rows = torch.empty(ROWS, DIM).uniform_(-(ROWS**-0.5), ROWS**-0.5)
        yield library.EmbeddingBag.from_pretrained(rows, freeze=False, mode="sum", sparse=True)


def batches(exponent, count=16):
    rng = np.random.default_rng(0)
    shares = np.cumsum(np.arange(1.0, ROWS + 1) ** -exponent)
    # So that the frequent rows are not neighbours.
    ids = rng.permutation(ROWS)
    made = []
    for _ in range(count):
        ranks = np.searchsorted(shares, rng.random((TABLES, SAMPLES, BAG)) * shares[-1])
        dense = rng.standard_normal((SAMPLES, DENSE), np.float32)
        labels = (rng.random((SAMPLES, 1)) < 0.25).astype(np.float32)
        made.append([torch.from_numpy(array) for array in (dense, ids[ranks], labels)])
    return itertools.cycle(made)


def timed_loop(model, optimizer, exponent, staleness=None, steps=6, warming=3, pause=0):
    """A round gives the mean ms of a step in the middle of a loop, with the pipeline's work."""
    stream = batches(exponent)

    def measure():
        # Two more, so that every step that counts has a lookup to make.
        loader, ends = itertools.islice(stream, warming + steps + 2), []
        if staleness is not None:
            loader = paramd.torch.Pipeline(
                loader, optimizer, lambda batch: {model.bags: batch[1]}, staleness=staleness
            )
        for batch in loader:
            optimizer.zero_grad()
            model(*batch).backward()
            time.sleep(pause)
            optimizer.step()
            ends.append(time.perf_counter())
        return 1000 * (ends[warming + steps - 1] - ends[warming - 1]) / steps

    return measure


def local(exponent=ZIPF):
    model = Dlrm(nn.ModuleList(tables(nn)))
    yield timed_loop(model, torch.optim.Adagrad(model.parameters(), lr=LR), exponent)


def served_model():
    named = {f"table{number}": bag for number, bag in enumerate(tables(paramd.torch))}
    return Dlrm(paramd.torch.EmbeddingBagCollection(named))


def served(staleness=None, exponent=ZIPF):
    """In memory, on one shard. Without a `staleness` the loop has no `Pipeline`."""
    with paramd.LocalCluster(1) as cluster:
        model = served_model()
        optimizer = paramd.torch.Adagrad(model, lr=LR, address=cluster, job="dlrm")
        yield timed_loop(model, optimizer, exponent, staleness)


def round_trips(shards=1, staleness=None, milliseconds=200):
    """How many round trips a step waits for: what one of so many ms adds, in such trips.

    It is long, to stand out from the noise. A pipeline can hide only one that is shorter than the
    model's work, so each step also sleeps for longer than that, as if it waited for an accelerator.
    """
    with paramd.LocalCluster(shards) as cluster, relayed(cluster, milliseconds) as link:
        model = served_model()
        optimizer = paramd.torch.Adagrad(model, lr=LR, address=link.client, job="dlrm")
        run = timed_loop(model, optimizer, ZIPF, staleness, steps=3, pause=milliseconds / 400)
        yield lambda: link.round_trips(run)
