"""A table's parameter. It has no rows, and turns what is done to it into work on the table."""

import copy
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from paramd.errors import FailedPreconditionError
from paramd.torch import _data_parallel
from paramd.torch._ids import distinct_ids
from paramd.torch._snapshot import matrix_rows
from paramd.torch._staging import to_array
from paramd.torch._table import ATTRIBUTE, Table

# What does not depend on the values, as do most properties.
_VALUELESS_PREFIXES = ("is_", "_is_", "_has_", "new_", "register_", "storage")
_VALUELESS = frozenset(
    {"share_memory_", "retain_grad", "backward", "grad", "dim", "ndimension"}
    | {"element_size", "get_device", "data_ptr", "untyped_storage", "_typed_storage", "stride"}
    | {"__hash__", "__dir__", "__format__"}
)
_VALUE_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real"})
_WRITING_OPERATORS = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
) | {"__setitem__"}
# Without rows, these would give an empty result that passes for the table. Others, such as the
# norm that a logger takes of every parameter, see a parameter without rows.
_MATRIX_USES = _VALUE_PROPERTIES | frozenset(
    {"t", "transpose", "matmul", "__matmul__", "__rmatmul__", "mm", "linear", "einsum", "cdist"}
    | {"embedding", "embedding_bag", "index_select", "numpy", "tolist", "__array__", "__getitem__"}
)
# The parts of torch.nn.init that come down to one of `_INITS`. The others may skip an empty tensor.
_PLAIN_INITS = frozenset(f"_no_grad_{name}_" for name in ("uniform", "normal", "zero", "fill"))
_SCALED_INITS = frozenset({"_calculate_fan_in_and_fan_out", "kaiming_normal_"})

_Kind = TypeVar("_Kind", bound="_Rowless")


class _Rowless(Tensor):
    """A tensor without rows, which stands for a table's matrix."""

    paramd_table: Table

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, caller = func.__name__, sys._getframe(1)
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__get__", "__set__"):
                attribute = getattr(func.__self__, "__name__", "")
                if name == "__set__":
                    return _set(func, attribute, *args)
                if attribute == "requires_grad" and _data_parallel.is_asking(caller):
                    return False
                if attribute not in ("data", "shape") and attribute not in _VALUE_PROPERTIES:
                    return func(*args)
                name = attribute
            is_init = caller.f_globals.get("__name__") == nn.init.__name__
            init = caller.f_code.co_name if is_init else None
            return _call(func, name, args, kwargs or {}, init)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the rows of a paramd embedding, {self.paramd_table.spec}>"


class Handle(_Rowless, nn.Parameter):
    """The parameter of a paramd embedding."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        table = copy.deepcopy(self.paramd_table, memo)
        return new_handle(table, self.device, self.dtype, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickled, (self.paramd_table, self.new_empty(0), self.requires_grad)


class _Detached(_Rowless):
    """What `data` and `detach()` give."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _marked(tensor: Tensor, kind: type[_Kind], table: Table) -> _Kind:
    tensor.__class__ = kind
    setattr(tensor, ATTRIBUTE, table)
    assert isinstance(tensor, kind)
    return tensor


def as_handle(parameter: Tensor, table: Table) -> Handle:
    return _marked(parameter, Handle, table)


def new_handle(
    table: Table, device: torch.types.Device, dtype: torch.dtype | None, requires_grad: bool
) -> Handle:
    empty = torch.empty(0, table.dim, device=device, dtype=dtype)
    return as_handle(nn.Parameter(empty, requires_grad), table)


def _unpickled(table: Table, like: Tensor, requires_grad: bool) -> Handle:
    """`like` has been through `map_location`."""
    return new_handle(table, like.device, like.dtype, requires_grad)


def _refuse(name: str, table: Table) -> NoReturn:
    size = "has no num_embeddings" if table.bound is None else "is beyond its max_carried_bytes"
    raise FailedPreconditionError(
        f"{name} cannot be done to a paramd embedding that {size}. Load a state dict, or write "
        'weight[ids] = rows; for an average, give the optimizer average="ema"'
    )


def _draw(table: Table, init: dict[str, Any], generator: torch.Generator | None) -> None:
    table.initialize(init, generator)
    if table.padding_id is not None:
        # As in PyTorch it gets values too, which must differ from its initial ones to count.
        other = Table({"dim": table.dim}, None, held=table.held)
        other.initialize(init, generator)
        ids = np.array([table.padding_id])
        table.write(ids, other.read(ids), table.read(ids))


def _uniform(
    tensor: _Rowless, a: float = 0, b: float = 1, generator: Any = None, **bounds: float
) -> bool:
    low, high = float(bounds.get("from", a)), float(bounds.get("to", b))
    _draw(tensor.paramd_table, {"type": "uniform", "low": low, "high": high}, generator)
    return True


def _normal(tensor: _Rowless, mean: float = 0, std: float = 1, generator: Any = None) -> bool:
    init = {"type": "normal", "mean": float(mean), "std": float(std)}
    _draw(tensor.paramd_table, init, generator)
    return True


def _constant(tensor: _Rowless, val: float = 0, value: float = 0) -> bool:
    table, constant = tensor.paramd_table, float(val or value)
    if constant and table.padding_id is not None:  # At its initial value it reads as zeros.
        return False
    # PyTorch draws nothing for this.
    init = {"type": "normal", "mean": constant, "std": 0} if constant else {"type": "zeros"}
    table.initialize(init | {"key": "0"})
    return True


# They set the initial values, so that no row takes memory. Each returns whether it could.
_INITS: dict[str, Callable[..., bool]] = {"uniform_": _uniform, "normal_": _normal}
_INITS |= dict.fromkeys(("zero_", "fill_", "constant_"), _constant)


def _set(setter: Any, attribute: str, handle: Tensor, value: Any) -> None:
    if not isinstance(handle, _Rowless):
        setter(handle, _values(value))
    elif attribute == "grad" and value is not None:
        handle.paramd_table.gradient.replace(handle, value.to_dense())
    elif attribute != "data":
        setter(handle, value)
        if attribute == "requires_grad":
            handle.paramd_table.renew_anchors()
    elif Table.of(value) is not handle.paramd_table:
        is_moved = (value.dtype, value.device) != (handle.dtype, handle.device)
        if not (is_moved and value.shape == handle.shape):
            _assign("setting .data", handle, _values(value))
        setter(handle, value.new_empty(handle.shape))
        handle.paramd_table.renew_anchors()


def _assign(name: str, handle: _Rowless, matrix: Tensor) -> None:
    table = handle.paramd_table
    if not matrix.numel() or matrix.shape != (table.bound or len(matrix), table.dim):
        _refuse(f"{name} with shape {list(matrix.shape)}", table)
    if table.is_matrix:
        table.view(None, matrix.dtype, matrix.device).copy_(matrix.detach())
    else:
        table.hold_rows(matrix_rows(matrix))


def _values(tensor: Tensor) -> Tensor:
    """The matrix, or for a table that is none, a tensor without rows."""
    if not isinstance(tensor, _Rowless):
        return tensor
    table = tensor.paramd_table
    rows = table.view(None, tensor.dtype, tensor.device) if table.is_matrix else tensor.detach()
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return rows
    return table.gradient.tracked(tensor, np.arange(len(rows)) if table.is_matrix else None, rows)


def _index(handle: _Rowless, index: int | Tensor | list[int], *value: Any) -> Tensor | None:
    """`weight[index]`, or with a value `weight[index] = value`."""
    table, is_tracked = handle.paramd_table, handle.requires_grad and torch.is_grad_enabled()
    given = torch.as_tensor(index)
    if table.bound is not None and given.dtype.is_signed:
        given = torch.where(given < 0, given + table.bound, given)
    ids, places = distinct_ids(given)
    if isinstance(index, int):
        rows = table.view(int(ids[0]), handle.dtype, handle.device)
    else:
        before = table.read(ids)
        rows = torch.from_numpy(before).to(handle, copy=True)
    where = 0 if isinstance(index, int) else places
    if not value:
        return (table.gradient.tracked(handle, ids, rows) if is_tracked else rows)[where]
    rows[where] = value[0].detach() if isinstance(value[0], Tensor) else value[0]
    if not isinstance(index, int):
        table.write(ids, to_array(rows), before)
    return None


def _call(
    func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], init: str | None
) -> Any:
    """`init` is the function of torch.nn.init that makes the call, if one does."""
    first = args[0] if args else kwargs.get("tensor")
    is_method = isinstance(first, _Rowless)
    if name == "register_hook":
        raise FailedPreconditionError(
            "register_hook would not see a paramd embedding's gradient; hook its output instead"
        )
    if name in _VALUELESS or name.startswith(_VALUELESS_PREFIXES):
        return func(*args, **kwargs)
    if name in ("to", "type_as") and not is_method:
        return func(*args, **kwargs)
    if not isinstance(first, _Rowless):
        return _compute(func, name, args, kwargs)

    table = first.paramd_table
    is_plain = init is None or init in _PLAIN_INITS or (table.bound and init in _SCALED_INITS)
    if not (table.is_matrix or is_plain):
        is_scaled = init == "_calculate_fan_in_and_fan_out"
        _refuse(
            "xavier_* and kaiming_*" if is_scaled else str(init).removeprefix("_no_grad_"), table
        )
    if name == "requires_grad_":
        func(*args, **kwargs)
        table.renew_anchors()
        return first
    if name in ("data", "detach"):
        return _marked(first.detach(), _Detached, table)
    if name in ("shape", "size", "numel", "nelement", "__len__"):
        shape = torch.Size((table.bound or 0, table.dim))
        if name == "size" and (axis := [*args[1:], *kwargs.values()]):
            return shape[axis[0]]
        if name in ("shape", "size"):
            return shape
        return shape[0] if name == "__len__" else shape[0] * shape[1]
    if name in _INITS and _INITS[name](*args, **kwargs):
        return first
    if not table.is_matrix and len(args) > 1:
        if name in ("__getitem__", "__setitem__") and isinstance(args[1], int | Tensor | list):
            return _index(*args)
        if name == "copy_" and not isinstance(args[1], _Rowless):
            _assign(name, first, args[1])
            return first
    return _compute(func, name, args, kwargs)


def _compute(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On the matrices. What it writes there becomes an edit."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    handles = {id(tensor): tensor for tensor in tensors if isinstance(tensor, _Rowless)}
    is_in_place = name in _WRITING_OPERATORS or (name[-1] == "_" and name[-2:] != "__")
    written = tree_leaves(
        [args[:1] or kwargs.get("tensor") if is_in_place else (), kwargs.get("out")]
    )
    for handle in handles.values():
        table, is_written = handle.paramd_table, any(handle is leaf for leaf in written)
        if not table.is_matrix and (is_written or name in _MATRIX_USES):
            _refuse(name, table)
        if is_written and any(table.gradient.could_be(t) for t in tensors if id(t) not in handles):
            raise FailedPreconditionError(
                f"{name} cannot apply a paramd embedding's gradient, which has only the rows of "
                "the batch; give its parameter to an optimizer of paramd.torch"
            )
    values = {key: _values(handle) for key, handle in handles.items()}
    args, kwargs = tree_map_only(_Rowless, lambda handle: values[id(handle)], (args, kwargs))
    result = func(*args, **kwargs)
    return next((handles[key] for key, matrix in values.items() if result is matrix), result)
