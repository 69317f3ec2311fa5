"""Names that agree between workers and runs.

Keras numbers layers by a counter of the process, and a variable's path depends on what built it.
So names come from the model's structure, and what Keras numbered is numbered again from the start.
"""

import re
from collections.abc import Iterable, Sequence

import keras


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _unnumbered(thing: keras.Layer | keras.Variable) -> str:
    """Keras's own names end in that of the class, as in dense_7 and forward_lstm_2."""
    name: str = thing.name
    kind = type(thing).__name__.lower().replace("_", "")
    return _stem(name) if _stem(name).replace("_", "").endswith(kind) else name


def _distinct(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for name in names:
        chosen = name
        while chosen in taken:
            repeats[name] = repeats.get(name, 0) + 1
            chosen = f"{name}_{repeats[name]}"
        taken[chosen] = None
    return list(taken)


def _walk(layer: keras.Layer, prefix: str, names: dict[int, str]) -> None:
    children = layer.layers if isinstance(layer, keras.Model) else layer._layers
    for child, name in zip(children, _distinct(map(_unnumbered, children)), strict=True):
        _walk(child, f"{prefix}{name}/", names)
    own = [weight for weight in layer.weights if id(weight) not in names]
    for weight, name in zip(own, _distinct(map(_unnumbered, own)), strict=True):
        names[id(weight)] = prefix + name


def names_of(variables: Sequence[keras.Variable], model: keras.Layer | None) -> list[str]:
    """Those outside the model are named by their paths, without any numbers."""
    in_model: dict[int, str] = {}
    if model is not None:
        _walk(model, "", in_model)

    def by_path(variable: keras.Variable) -> str:
        path = getattr(variable, "path", None) or variable.name.removesuffix(":0")
        return "/".join(map(_stem, path.split("/")))

    return _distinct(in_model.get(id(variable)) or by_path(variable) for variable in variables)
