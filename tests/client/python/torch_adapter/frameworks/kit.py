"""The model, data and optimizer of a program, either PyTorch's or paramd's."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import paramd.torch

IDS, DIM, BATCH = 6, 4, 8
STEPS, SAVED_STEP = 8, 4
# A small eps would turn the rounding in a gradient near 0 into a whole step.
SETTINGS = {"lr": 0.02, "eps": 1e-3}


def samples(count=BATCH * STEPS):
    """Each has every id, since a table's other rows would not decay as a matrix's do."""
    generator = torch.Generator().manual_seed(count)
    listed = [torch.randperm(IDS, generator=generator) for _ in range(count)]
    return [{"input_ids": ids, "labels": ids.roll(1)} for ids in listed]


def loader(steps, ranks=1, rank=0):
    """With other samples for each rank."""
    return torch.utils.data.DataLoader(samples(BATCH * steps * ranks)[rank::ranks], BATCH)


def remaining(batches, is_resumed):
    """With the number of each one's step."""
    return list(enumerate(batches, 1))[SAVED_STEP if is_resumed else 0 :]


class Net(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.hidden = nn.Linear(IDS * DIM, 10, bias=False)
        self.norm = nn.BatchNorm1d(10)
        self.head = nn.Linear(10, IDS)

    def forward(self, input_ids, labels):
        hidden = self.norm(self.hidden(self.embedding(input_ids).flatten(1))).tanh()
        return {"loss": nn.functional.cross_entropy(self.head(hidden), labels[:, 0])}


@dataclass
class Kit:
    name: str
    folder: Path
    ranks: int
    addresses: list[str]
    """Two servers, or none for PyTorch's optimizer."""
    has_table: bool
    place: dict = field(default_factory=dict)
    optimizers: list = field(default_factory=list)

    def model(self, make=Net, *, is_blank=False):
        """A blank one has other weights, for a checkpoint to overwrite."""
        torch.manual_seed(int(is_blank))
        rows = torch.randn(IDS, DIM)
        kind = paramd.torch.Embedding if self.has_table else nn.Embedding
        embedding = kind(IDS, DIM) if is_blank else kind.from_pretrained(rows, freeze=False)
        torch.manual_seed(int(is_blank))
        return make(embedding)

    def go_to(self, where):
        """Where the next optimizers train."""
        if self.addresses:
            first, second = self.addresses
            self.place = {
                "its job": {"address": first, "job": self.name},
                "a new server": {"address": second, "job": self.name},
                "no named job": {"address": first},
                "no address": {},
            }[where]

    def resumptions(self):
        """Yields None for an unbroken run, and then each place in which to resume it."""
        self.go_to("its job")
        yield None
        for where in ("its job", "a new server", "no named job"):
            self.go_to(where)
            yield where

    def class_and_options(self):
        if not self.addresses:
            return torch.optim.AdamW, dict(SETTINGS)
        return paramd.torch.AdamW, SETTINGS | self.place | {"step_timeout": 60}

    def optimizer(self, params):
        kind, options = self.class_and_options()
        self.optimizers.append(kind(params, **options))
        return self.optimizers[-1]
