"""Checks `from_weights` against an adapter's model, before the job is opened."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paramd import _arguments, _core
from paramd._weights import RenamedFiles
from paramd.errors import ConfigWarning, InvalidArgumentError


@dataclass(frozen=True)
class WeightFiles(RenamedFiles):
    """Files that fit a model."""

    outside: list[str]
    """Of the model's tensors that the optimizer lacks, those that the files add to the job."""
    with_init: set[str]
    """The tables whose `init` the files record."""


@dataclass
class ModelNames:
    """What a model has, by the names on the server."""

    tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)
    tables: dict[str, tuple[int | None, int]] = field(default_factory=dict)
    """Each one's bound on ids, if it has any, and its width."""
    outside: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Tensors that the optimizer was not given, such as frozen ones."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Other names that files may use. What has an empty one is no part of the model's state."""


def _list(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (", ..." if len(names) > 3 else "")


def _check_shape(name: str, shape: tuple[int, ...], is_table: bool, model: ModelNames) -> None:
    if name in model.tables:
        rows, dim = model.tables[name]
        # A table may leave rows to `init`, but a matrix is all of them.
        fits = shape[1:] == (dim,) and (is_table or rows in (None, shape[0]))
        wanted: Any = [rows, dim]
    else:
        wanted = list((model.tensors | model.outside)[name])
        fits = list(shape) == wanted and not is_table
    if not fits:
        raise InvalidArgumentError(
            f"{name!r} has shape {wanted} in the model, but is a "
            f"{'table' if is_table else 'tensor'} of shape {list(shape)} in from_weights"
        )


def match(path: Any, model: ModelNames) -> WeightFiles:
    """Fails unless all that the files hold has a place in the model."""
    encoded = _arguments.path("from_weights", path)
    stored = _core.list_weights(encoded)
    known: Mapping[str, object] = model.tensors | model.tables | model.outside
    renamed = {
        n: model.aliases[n] for n, _, is_table, *_ in stored if n in model.aliases and not is_table
    }
    found = {renamed.get(name, name) for name, *_ in stored} - {""}
    missing = sorted((model.tensors.keys() | model.tables.keys()) - found)
    if unknown := sorted(found - known.keys()):
        raise InvalidArgumentError(
            f"{len(unknown)} of the {len(stored)} names in {os.fsdecode(encoded)!r} match nothing "
            f"in the model: {_list(unknown)}"
            + (f"; the model has {_list(missing)}" if missing else "")
            + ". Rename or drop them, or load the weights into the model instead"
        )
    if not found:
        raise InvalidArgumentError(f"{os.fsdecode(encoded)!r} has none of the model's weights")
    for name, shape, is_table, _, was_buffer in stored:
        # A buffer takes the shape that the exported job had given it.
        if (target := renamed.get(name, name)) and (not was_buffer or target not in model.tensors):
            _check_shape(target, tuple(shape), is_table, model)
    if missing:
        warnings.warn(
            f"from_weights lacks {len(missing)} of the model's tensors and tables, which start "
            f"from the model's own values: {_list(missing)}",
            ConfigWarning,
            stacklevel=2,
        )
    with_init = {name for name, *_, has_init, _ in stored if has_init}
    return WeightFiles(encoded, renamed, sorted(found & model.outside.keys()), with_init)
