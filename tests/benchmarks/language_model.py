"""A small transformer that predicts the next byte of the source of Python's standard library."""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WIDTH, LAYERS, HEADS, CONTEXT, SYMBOLS = 64, 2, 2, 64, 128
SEQUENCES = 4
TOKENS_PER_STEP = SEQUENCES * CONTEXT


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = (nn.Linear(WIDTH, n, bias=False) for n in (3 * WIDTH, WIDTH))
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.relu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS, bias=False)
        for embedding in (self.symbols, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, sequences):
        """The loss, in nats for each byte."""
        x = self.blocks(self.symbols(sequences[:, :-1]) + self.places.weight)
        return functional.cross_entropy(
            self.head(self.norm(x)).flatten(0, 1), sequences[:, 1:].flatten()
        )


@functools.cache
def text():
    """The sequences to train on, and those that are held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = b" ".join(b"".join(file.read_bytes() for file in files).split())
    symbols = torch.frombuffer(bytearray(source), dtype=torch.uint8).long() % SYMBOLS
    sequences = symbols.unfold(0, CONTEXT + 1, CONTEXT + 1)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    held_out, train = sequences[order].tensor_split([1024])
    return train, held_out


def batches(seed, rank):
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    train, _ = text()
    while True:
        yield train[torch.randint(len(train), (SEQUENCES,), generator=generator)]


@torch.no_grad()
def held_out_loss(model):
    return float(torch.stack([model(part) for part in text()[1].split(64)]).mean())
