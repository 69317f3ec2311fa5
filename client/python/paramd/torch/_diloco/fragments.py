"""Splits a model's parameters into fragments, each a strided set of layers."""

import re
from collections.abc import Callable, Sequence

from paramd.errors import InvalidArgumentError


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name


def _layer(name: str) -> str:
    """A numbered child, such as `transformer.h.3`, or else the parameter's module."""
    numbered = re.match(r"(?:[^.]+\.)*?\d+(?=\.)", name)
    return numbered[0] if numbered else _module(name)


def split(names: Sequence[str], count: int) -> list[list[str]]:
    """Where there are too few layers, modules or single parameters stand in for them."""
    units: tuple[Callable[[str], str], ...] = (_layer, _module, str)
    for unit in units:
        places = {key: place for place, key in enumerate(dict.fromkeys(map(unit, names)))}
        if len(places) >= count:
            fragments: list[list[str]] = [[] for _ in range(count)]
            for name in names:
                fragments[places[unit(name)] % count].append(name)
            return fragments
    raise InvalidArgumentError(f"{len(names)} parameters are too few for {count} fragments")
