"""Gives each parameter the name that it has on the server."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from paramd.errors import InvalidArgumentError
from paramd.torch._models import Member, Parts, model_holding

Params: TypeAlias = (
    nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
)


def unwrapped(model: nn.Module) -> nn.Module:
    """A model that is compiled, or in DistributedDataParallel, has the names of the plain one."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    plain: nn.Module = getattr(model, "_orig_mod", model)
    return model if plain is model else unwrapped(plain)


def _model_behind(params: Params) -> nn.Module | None:
    """Sees through `model.parameters()` and `model.named_parameters()`."""
    if isinstance(params, nn.Module):
        return params
    if not inspect.isgenerator(params) or params.__name__ not in ("parameters", "named_parameters"):
        return None
    arguments = inspect.getgeneratorlocals(params)
    model = arguments.get("self")
    is_whole = arguments.get("recurse", True) and not arguments.get("prefix")
    return model if isinstance(model, nn.Module) and is_whole else None


def _members(group: Mapping[str, Any]) -> list[Member]:
    members = group["params"]
    if isinstance(members, set):
        raise InvalidArgumentError("parameters must come in an order, which a set lacks")
    listed = [members] if isinstance(members, Tensor) else members
    return [member if isinstance(member, tuple) else (None, member) for member in listed]


def _check(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"parameter {name!r} is a {type(tensor).__name__}, not a tensor")
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InvalidArgumentError(
            f"parameter {name!r} has no values yet; run the model once, or load its weights, first"
        )
    if tensor.is_complex():
        raise InvalidArgumentError(f"parameter {name!r} is complex; servers hold real numbers")
    if type(tensor).__name__ == "DTensor":
        raise InvalidArgumentError(f"parameter {name!r} is sharded; each worker needs it whole")
    return tensor


def _check_apart(tensors: Mapping[str, Tensor]) -> None:
    """PyTorch adds both updates to memory that two parameters share. A pull would keep one."""
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            by_storage[tensor.untyped_storage()._cdata].append((name, tensor))
    for sharers in (listed for listed in by_storage.values() if len(listed) > 1):
        least = min(tensor.element_size() for _, tensor in sharers)
        used = torch.zeros(sharers[0][1].untyped_storage().nbytes() // least, dtype=torch.bool)
        for name, tensor in sharers:
            width = tensor.element_size() // least
            strides = [*(stride * width for stride in tensor.stride()), 1]
            own = used.as_strided([*tensor.shape, width], strides, tensor.storage_offset() * width)
            if own.any():
                raise InvalidArgumentError(
                    f"parameter {name!r} shares its memory with another; to tie weights, use one "
                    "nn.Parameter in both places"
                )
            own.fill_(True)


def named_groups(
    params: Params, model: nn.Module | None
) -> tuple[list[dict[str, Any]], nn.Module | None]:
    """Parameter groups with "params" and "param_names", and the model if it can be found.

    A name is the model's, or else the one given, or else "param.N" by position. A tied parameter
    stands once in its group.
    """
    if isinstance(params, Tensor):
        raise InvalidArgumentError("an optimizer takes a list of parameters, not one tensor")
    if model is None:
        model = _model_behind(params)
    given: list[Any] = list(params.parameters() if isinstance(params, nn.Module) else params)
    groups = given if given and isinstance(given[0], Mapping) else [{"params": given}]
    members = [_members(group) for group in groups]
    if not any(members):
        raise InvalidArgumentError("the optimizer got no parameters")
    if model is None:
        model = model_holding([member for listed in members for member in listed])
    if model is not None:
        model = unwrapped(model)

    named = () if model is None or isinstance(model, Parts) else model.named_parameters()
    in_model = {id(p): name for name, p in named}
    taken: dict[str, Tensor] = {}
    result = []
    for group, listed in zip(groups, members, strict=True):
        names: dict[int, str] = {}
        for own_name, tensor in listed:
            name = in_model.get(id(tensor), own_name or f"param.{len(taken)}")
            if id(tensor) in names:
                continue
            if taken.setdefault(name, _check(name, tensor)) is not tensor:
                raise InvalidArgumentError(
                    f"two parameters are called {name!r}; give model=, or tell them apart with "
                    "named_parameters(prefix=...)"
                )
            names[id(tensor)] = name
        tensors = [taken[name] for name in names.values()]
        result.append({**group, "params": tensors, "param_names": list(names.values())})
    _check_apart(taken)
    return result, model
