"""Tells whether two pieces of a state dict are the same, without keeping either."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def digest(value: Any) -> str:
    """Of tensors and plain values in nested dicts and lists. A tensor's device does not count."""
    summed = hashlib.sha1(usedforsecurity=False)
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            summed.update(f"{key!r}:{digest(value[key])}".encode())
    elif isinstance(value, list | tuple):
        summed.update(" ".join(map(digest, value)).encode())
    elif isinstance(value, Tensor):
        summed.update(f"{value.dtype}{list(value.shape)}".encode())
        # A clone, since handing out its memory would count as a write to a watched tensor.
        flat = value.detach().to("cpu").clone(memory_format=torch.contiguous_format).view(-1)
        summed.update(flat.view(torch.uint8).numpy().data)
    else:
        summed.update(repr(value).encode())
    return summed.hexdigest()
