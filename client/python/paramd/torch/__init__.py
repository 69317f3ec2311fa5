"""Trains PyTorch models on paramd.

optimizer = paramd.torch.Adan(model.named_parameters(), address=address, job="run-1", lr=1e-3)
for inputs, labels in loader:
    optimizer.zero_grad()
    loss_fn(model(inputs), labels).backward()
    optimizer.step()
"""

from paramd.torch.collection import EmbeddingBagCollection, KeyedTensor
from paramd.torch.diloco import DiLoCo
from paramd.torch.embedding import Embedding, EmbeddingBag
from paramd.torch.evaluation import load_weights
from paramd.torch.fetching import Ids, fetch, prefetch
from paramd.torch.optimizer import Optimizer
from paramd.torch.pipeline import Pipeline
from paramd.torch.rules import (
    LAMB,
    QHM,
    SGD,
    AdaBound,
    Adagrad,
    Adam,
    AdamW,
    Adan,
    Ftrl,
    Lion,
    RMSprop,
    RowwiseAdagrad,
)

__all__ = [
    "LAMB",
    "QHM",
    "SGD",
    "AdaBound",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adan",
    "DiLoCo",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Ftrl",
    "Ids",
    "KeyedTensor",
    "Lion",
    "Optimizer",
    "Pipeline",
    "RMSprop",
    "RowwiseAdagrad",
    "fetch",
    "load_weights",
    "prefetch",
]
