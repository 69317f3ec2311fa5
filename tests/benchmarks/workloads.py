"""The sizes and inputs that all contenders share."""

import itertools
import socket

import numpy as np

PARAMETERS = 2**24
BATCH_ROWS = 16384
DIM = 64


def gradient(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(0.01)


def transformer_sizes(total):
    """300 tensors: 18 layers of width 256, and embeddings that make up the rest."""
    width = 256
    attention = [width * width, width] * 4
    feed_forward = [4 * width * width, 4 * width, 4 * width * width, width]
    sizes = (attention + feed_forward + [width] * 4) * 18 + [512 * width] + [width] * 10
    return [total - sum(sizes), *sizes]


def batches(rows):
    """Of distinct ids, drawn evenly, and too many for a cache to hold their rows."""
    rng = np.random.default_rng(0)
    return itertools.cycle([rng.choice(rows, BATCH_ROWS, replace=False) for _ in range(64)])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
