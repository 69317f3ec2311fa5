"""Checks scalar arguments, so that a wrong one is named instead of failing in the binding."""

import math
import operator
import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

from paramd.errors import InvalidArgumentError

Seconds: TypeAlias = float | timedelta


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{what} must be text, but is {value!r:.80}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} {value!r:.80} is not valid Unicode") from None
    return value


def texts(what: str, values: object) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InvalidArgumentError(f"{what} must be a list of names, but is {values!r:.80}")
    return [text(f"each of {what}", value) for value in values]


def binary(what: str, value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidArgumentError(f"{what} must be bytes, but is {value!r:.80}")
    return bytes(value)


def path(what: str, value: Any) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeEncodeError):
        encoded = b""
    if not encoded or b"\0" in encoded:
        raise InvalidArgumentError(f"{what} must be a path, but is {value!r:.80}")
    return encoded


def number(what: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(f"{what} must be a number, but is {value!r:.80}") from None


def integer(what: str, value: Any, bits: int = 64) -> int:
    """Takes 1e3 too."""
    try:
        whole = operator.index(value)
    except TypeError:
        approximate = number(what, value)
        if not approximate.is_integer():
            raise InvalidArgumentError(f"{what} must be a whole number, but is {value!r}") from None
        whole = int(approximate)
    if whole.bit_length() >= bits:
        raise InvalidArgumentError(f"{what} is {value!r:.80}, which does not fit in {bits} bits")
    return whole


def seconds(what: str, value: Seconds | None) -> float:
    """None means for ever."""
    if value is None:
        return math.inf
    length = value.total_seconds() if isinstance(value, timedelta) else number(what, value)
    if not length >= 0:
        raise InvalidArgumentError(f"{what} must be a number of seconds, but is {value!r}")
    return length


def choice(what: str, value: object, choices: Sequence[str]) -> int:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InvalidArgumentError(f"{what} must be one of {listed}, but is {value!r:.80}")
    return choices.index(value)
