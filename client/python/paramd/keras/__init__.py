"""Keras 3 optimizers whose state and weights are on a paramd server.

model.compile(paramd.keras.Adan(1e-3, address="127.0.0.1:7070", job="run-1"), loss="mse")
model.fit(x, y)
"""

from typing import NoReturn

try:
    import keras
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"paramd.keras needs Keras 3 and TensorFlow, which the extra paramd[keras] brings: {error}",
        name=error.name,
    ) from error

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"paramd.keras needs Keras's TensorFlow back end, not {keras.backend.backend()!r}; "
        "set KERAS_BACKEND=tensorflow"
    )

from paramd.keras import _hooks
from paramd.keras.embedding import Embedding
from paramd.keras.optimizer import Optimizer
from paramd.keras.rules import (
    QHM,
    SGD,
    AdaBound,
    Adagrad,
    Adam,
    AdamW,
    Adan,
    Ftrl,
    Lamb,
    Lion,
    RMSprop,
    RowwiseAdagrad,
)

_hooks.install()


def __getattr__(name: str) -> NoReturn:
    hint = "; DiLoCo works only with PyTorch, as paramd.torch.DiLoCo" if name == "DiLoCo" else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")


__all__ = [
    "QHM",
    "SGD",
    "AdaBound",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adan",
    "Embedding",
    "Ftrl",
    "Lamb",
    "Lion",
    "Optimizer",
    "RMSprop",
    "RowwiseAdagrad",
]
