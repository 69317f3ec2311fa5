"""Finds the model that has some parameters, since a parameter does not know its module.

Modules are noted as PyTorch fills them. Those that were built before this import, copied or
unpickled are looked for in what the calling thread can reach. The collector's list of all objects
will not do: it has tuples that other threads are still building, and holding one breaks them.
"""

import contextlib
import gc
import inspect
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from paramd._registry import WeakRegistry
from paramd.errors import InvalidArgumentError

# A parameter, and the name that it was given, if any.
Member: TypeAlias = tuple[str | None, Tensor]

# Bounds on the search, so that a program's data does not slow it down.
_MAX_DEPTH = 8
_MAX_OBJECTS = 200_000
_MAX_ITEMS = 4096
_CONTAINERS = (list, tuple, dict, set, frozenset)
_LEAVES = (type, types.FunctionType, types.FrameType, Tensor)
_LIBRARY_FOLDERS = tuple(
    {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
)

_noted: WeakRegistry[nn.Module] = WeakRegistry()


class Parts(nn.ModuleList):
    """Stands for a model where no one module has all the parameters. It names only buffers."""


def _note(module: nn.Module, name: str, value: object) -> None:
    if not torch.compiler.is_compiling():
        _noted.add(module)


nn.modules.module.register_module_parameter_registration_hook(_note)
nn.modules.module.register_module_module_registration_hook(_note)


def _variables(frame: types.FrameType) -> list[object]:
    variables = frame.f_locals
    values = list(variables.values())
    # Before Python 3.13 this is a copy that the frame keeps, with all that the function goes on to
    # drop. It is left alone if anyone holds it but the frame, this function and the count.
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict)
    if is_copy and sys.getrefcount(variables) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return values


def _held_by(value: Any) -> list[object]:
    kind = type(value)
    if kind is types.ModuleType:
        file = vars(value).get("__file__")
        is_own = isinstance(file, str) and not file.startswith(_LIBRARY_FOLDERS)
        return list(vars(value).values()) if is_own else []
    if issubclass(kind, (*_LEAVES, types.ModuleType)):
        return []
    return [] if kind in _CONTAINERS and len(value) > _MAX_ITEMS else gc.get_referents(value)


def _reachable_modules() -> list[nn.Module]:
    """Of the callers' variables, the nearest first."""
    level: list[object] = []
    namespaces = {}
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        level += _variables(frame)
        namespaces[id(frame.f_globals)] = frame.f_globals
        frame = frame.f_back
    for namespace in namespaces.values():
        level += list(namespace.values())
    seen: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH):
        following = []
        for value in filter(gc.is_tracked, level):
            if id(value) not in seen and len(seen) < _MAX_OBJECTS:
                seen[id(value)] = value
                following += _held_by(value)
        level = following
    return [value for value in seen.values() if issubclass(type(value), nn.Module)]


def _entries(module: nn.Module, kind: str) -> list[Any]:
    """Copied in one step, since another thread may be building the module."""
    entries = vars(module).get(kind, {})
    copied = dict.copy(entries) if isinstance(entries, dict) else entries
    return [value for _, value in copied.items() if value is not None]


def _with_any_of(wanted: set[int], modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those of the modules and their submodules that have one of the parameters."""
    known: dict[int, nn.Module] = {}
    parents = defaultdict(list)
    pending = list(modules)
    while pending:
        if id(module := pending.pop()) not in known:
            known[id(module)] = module
            for child in _entries(module, "_modules"):
                parents[id(child)].append(module)
                pending.append(child)
    pending = [m for m in known.values() if wanted & set(map(id, _entries(m, "_parameters")))]
    found: dict[int, nn.Module] = {}
    while pending:
        if id(module := pending.pop()) not in found:
            found[id(module)] = module
            pending += parents[id(module)]
    return list(found.values())


def _stored_buffers(module: nn.Module) -> dict[int, str]:
    """The names of those that belong in a state dict, by their `id`."""
    return {
        id(buffer): f"{path}.{name}" if path else name
        for path, owner in module.named_modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in owner._non_persistent_buffers_set
    }


def _holds(module: nn.Module, members: Sequence[Member]) -> bool:
    named = {(name, id(p)) for name, p in module.named_parameters(remove_duplicate=False)}
    held = {key for _, key in named}
    return all(id(t) in held if name is None else (name, id(t)) in named for name, t in members)


def _smallest(holders: list[nn.Module]) -> nn.Module:
    sizes = [(len(list(one.parameters())), len(list(one.modules()))) for one in holders]
    least = min(sizes)
    model, *others = [one for one, size in zip(holders, sizes, strict=True) if size == least]
    names = {id(p): name for name, p in model.named_parameters()}
    for other in others:
        if {id(p): name for name, p in other.named_parameters()} != names:
            raise InvalidArgumentError(
                f"a {type(model).__name__} and a {type(other).__name__} both have these "
                "parameters, under different names; give the one to train as model="
            )
    return model


def _with_missed_buffers(
    model: nn.Module | None, wanted: set[int], related: list[nn.Module]
) -> list[nn.Module]:
    """A module all of whose parameters are trained is being trained, and so are its buffers."""
    carried = {} if model is None else _stored_buffers(model)
    trained = [m for m in related if wanted.issuperset(map(id, m.parameters()))]
    return [module for module in trained if _stored_buffers(module).keys() - carried.keys()]


def _gathered(modules: list[nn.Module], members: Sequence[Member]) -> "Parts":
    """The outermost of the modules, in the order of their parameters."""
    inner = {id(child) for module in modules for child in list(module.modules())[1:]}
    places = {id(tensor): i for i, (_, tensor) in enumerate(members)}
    outermost = [module for module in modules if id(module) not in inner]
    return Parts(sorted(outermost, key=lambda m: min(places[id(p)] for p in m.parameters())))


def _search(members: Sequence[Member]) -> nn.Module | None:
    wanted = {id(tensor) for _, tensor in members}
    modules = _noted.alive()
    related = _with_any_of(wanted, modules)
    if not any(_holds(module, members) for module in related):
        related = _with_any_of(wanted, modules + _reachable_modules())
    related = [module for module in related if not isinstance(module, Parts)]
    holders = [module for module in related if _holds(module, members)]
    model = _smallest(holders) if holders else None
    if not (missed := _with_missed_buffers(model, wanted, related)):
        return model
    if model is None:
        return _gathered(missed, members)
    if whole := [holder for holder in holders if not _with_missed_buffers(holder, wanted, related)]:
        return _smallest(whole)
    raise InvalidArgumentError(
        f"the buffers of a {type(missed[0]).__name__} would stay off the server; give model=, the "
        "module with all that is trained"
    )


def model_holding(members: Sequence[Member]) -> nn.Module | None:
    """The smallest module that has all of the parameters, under the names that they were given.

    Asks for `model=` if there are two such, or none has all the buffers that belong with them.
    """
    with contextlib.suppress(InvalidArgumentError):
        return _search(members)
    gc.collect()  # The module in the way may be one that the program has dropped.
    return _search(members)
