"""Turns what users pass into the arrays that the binding takes, copying only where it must."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramd._arguments import text
from paramd.errors import InvalidArgumentError

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int64]
# An array of any type: the type's name, the shape and the bytes.
Typed: TypeAlias = tuple[str, tuple[int, ...], NDArray[np.uint8]]
DenseList: TypeAlias = list[tuple[str, Floats | Typed]]

_Value = TypeVar("_Value")
_FLOAT32 = np.dtype(np.float32)


def named(what: str, mapping: Mapping[str, _Value] | None) -> Iterable[tuple[str, _Value]]:
    if mapping is None:
        return ()
    # The first test is the quick one.
    if type(mapping) is not dict and not isinstance(mapping, Mapping):
        raise InvalidArgumentError(f"{what} must be a dict by name, not {type(mapping).__name__}")
    for name in mapping:
        if type(name) is not str or not name.isascii():
            text(f"a name in {what}", name)
    return mapping.items()


def _array(name: str, value: object) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the value for {name!r} is not an array: {error}") from error


def _is_float32(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype == _FLOAT32


def floats(name: str, value: object) -> Floats:
    array = value if type(value) is np.ndarray else _array(name, value)
    if array.dtype == _FLOAT32 and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        found = "None" if value is None else f"dtype {array.dtype}"
        raise InvalidArgumentError(f"{name!r} needs real numbers, but got {found}")
    # What overflows becomes infinite, and the server then says where.
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise InvalidArgumentError(
            f"neither NumPy nor ml_dtypes {ml_dtypes.__version__} has the type {name}"
        ) from None


@functools.lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work it out."""
    return dtype.name


def typed(name: str, value: object) -> Typed:
    """Shares the memory of a contiguous array. The C++ client knows which types it takes."""
    array = _array(name, value)
    if array.dtype.hasobject:
        found = "None" if value is None else "dtype object"
        raise InvalidArgumentError(f"{name!r} needs numbers of at most 64 bits, but got {found}")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return _name_of(array.dtype), array.shape, array.ravel().view(np.uint8)


def ids(table: str, value: object) -> Ids:
    """Unsigned ids from 2^63 up stand for the negative ones with the same bits."""
    array = _array(table, value)
    if array.dtype.kind in "iu" or array.size == 0:
        return np.require(array, np.int64, ["C", "A"])
    # NumPy makes floats of a list that mixes small integers with those from 2^63 up.
    if array.dtype.kind in "fO":
        try:
            exact = [operator.index(item) for item in np.array(value, object).flat]
        except TypeError:
            pass
        else:
            if not all(-(2**63) <= item < 2**64 for item in exact):
                raise InvalidArgumentError(f"the ids of table {table!r} must fit in 64 bits")
            wrapped = np.array([item % 2**64 for item in exact], np.uint64)
            return wrapped.view(np.int64).reshape(array.shape)
    raise InvalidArgumentError(f"the ids of table {table!r} must be integers, not {array.dtype}")


def rows(table: str, dim: int | None, pair: object) -> tuple[str, Ids, Floats]:
    """Without `dim`, the caller checks the width."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidArgumentError(f"table {table!r} needs a pair (ids, rows)")
    keys, values = ids(table, pair[0]), floats(table, pair[1])
    if dim is None:
        dim = values.shape[-1] if values.ndim else 1
    fits = values.shape in ((*keys.shape, dim), (keys.size, dim))
    if not fits and not keys.size == values.size == 0:
        raise InvalidArgumentError(
            f"table {table!r} has rows of width {dim}, so ids of shape {list(keys.shape)} need "
            f"rows of shape {[*keys.shape, dim]}, but got {list(values.shape)}"
        )
    return table, keys, values


def rows_to_fill(table: str, dim: int, keys: Ids, out: object) -> tuple[str, Ids, Floats]:
    if not (isinstance(out, np.ndarray) and out.flags.carray and out.dtype == _FLOAT32):
        raise InvalidArgumentError(
            f"rows_out[{table!r}] must be a writable, C-contiguous NumPy array of float32"
        )
    return rows(table, dim, (keys, out))


def edit(name: str, value: object, *parts: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list) or len(value) != len(parts):
        raise InvalidArgumentError(f"the edit of {name!r} must be ({', '.join(parts)})")
    return tuple(value)


def inputs(what: str, mapping: Mapping[str, ArrayLike] | None) -> DenseList:
    return [(name, floats(name, value)) for name, value in named(what, mapping)]


def buffers(mapping: Mapping[str, ArrayLike] | None) -> DenseList:
    return [(name, typed(name, value)) for name, value in named("buffers", mapping)]


def assigned(mapping: Mapping[str, ArrayLike] | None) -> DenseList:
    """They are not converted here, since any of them may go to a buffer."""
    return [
        (name, floats(name, value) if _is_float32(value) else typed(name, value))
        for name, value in named("dense", mapping)
    ]


def outputs(out: Mapping[str, NDArray[Any]] | None) -> DenseList:
    """These cannot be converted: the weights would land in the copy."""
    arrays: DenseList = []
    for name, array in named("out", out):
        is_in_place = isinstance(array, np.ndarray) and array.flags.carray
        if is_in_place and array.dtype == _FLOAT32:
            arrays.append((name, array))
        elif is_in_place and array.dtype.isnative:
            arrays.append((name, typed(name, array)))
        else:
            raise InvalidArgumentError(
                f"out[{name!r}] must be a writable, C-contiguous NumPy array of float32, or of a "
                "buffer's own type"
            )
    return arrays
