"""Keeps a buffer's integers whole where float32 would round them.

Such a buffer has a second one beside it, as client/cpp/integer_digits.h describes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramd._arrays import DenseList, Floats

DIGITS_SUFFIX = ".paramd_digits"
_SHIFTS = (0, 16, 32, 48)


def need_digits(value: ArrayLike) -> bool:
    array = np.asarray(value)
    if array.dtype.kind not in "iu":
        return False
    # Each 64-bit integer is exact as a long double.
    return not np.array_equal(array.astype(np.float32), array.astype(np.longdouble))


def empty_digits(shape: tuple[int, ...]) -> Floats:
    return np.zeros((*shape, len(_SHIFTS)), np.float32)


def digits_of(value: ArrayLike) -> Floats:
    """Those of floats are zeros, which then do not count."""
    array = np.asarray(value)
    digits = empty_digits(array.shape)
    if array.dtype.kind in "iu":
        wide = array.astype(np.int64 if array.dtype.kind == "i" else np.uint64)
        for place, shift in enumerate(_SHIFTS):
            digits[..., place] = wide >> shift if shift == _SHIFTS[-1] else (wide >> shift) & 0xFFFF
    return digits


def joined(values: Floats, digits: Floats) -> NDArray[Any]:
    """The integers, or `values` if the digits do not count."""
    if not (np.abs(digits) <= 0xFFFF).all():
        return values
    bits = np.asarray((digits.astype(np.int64) << np.array(_SHIFTS)).sum(axis=-1))
    integers = bits.view(np.uint64) if (digits[..., -1] >= 0x8000).any() else bits
    return integers if np.array_equal(integers.astype(np.float32), values) else values


def digits_for(buffers: Mapping[str, ArrayLike] | None) -> DenseList:
    """The buffers to put beside those that need it."""
    return [
        (name + DIGITS_SUFFIX, digits_of(value))
        for name, value in (buffers or {}).items()
        if need_digits(value)
    ]
