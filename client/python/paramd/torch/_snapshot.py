"""A table's contents in PyTorch's terms."""

import numpy as np
import torch
from torch import Tensor

from paramd._adapter.snapshots import Reference, Rows, Snapshot

# Pickled models may name the classes by this module.
__all__ = ["Reference", "Rows", "Snapshot", "matrix_rows"]


def matrix_rows(matrix: Tensor) -> Rows:
    values = matrix.detach().to("cpu", torch.float32, copy=True).contiguous()
    return Rows(np.arange(len(values)), values.numpy())
