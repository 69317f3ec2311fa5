"""The reads that a job and a checkpoint share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramd import _arrays, _core, _integers
from paramd._arguments import text
from paramd._arrays import Floats
from paramd._integers import DIGITS_SUFFIX
from paramd.errors import InvalidArgumentError

Dense: TypeAlias = Mapping[str, ArrayLike]

_Result = TypeVar("_Result")


class Weights:
    def __init__(self, source: _core.Job | _core.CheckpointReader) -> None:
        self._source = source
        # The buffers that had digits at the last look.
        self._with_digits: set[str] = set()

    def pull(
        self,
        names: str | Iterable[str] | None = None,
        *,
        out: Mapping[str, Floats] | None = None,
        average: bool = False,
    ) -> dict[str, Floats]:
        """Reads the tensors in `names`, or fills those in `out`, or else reads all.

        A buffer with integers that float32 would round comes as int64 or uint64.
        """
        if out is not None and names is not None:
            raise InvalidArgumentError("give `names` or `out`, not both")
        _, arrays = self._receive(
            lambda into: self._read(lambda: self._source.pull(into, bool(average))), out, names
        )
        return dict(arrays)

    @overload
    def lookup(self, table: str, ids: ArrayLike, *, average: bool = False) -> Floats: ...

    @overload
    def lookup(self, table: Dense, *, average: bool = False) -> dict[str, Floats]: ...

    def lookup(
        self, table: str | Dense, ids: ArrayLike | None = None, *, average: bool = False
    ) -> Floats | dict[str, Floats]:
        """Reads rows, in the shape of `ids` plus the width. Or takes a dict of ids by table.

        A row that was never written reads as its initial value, and takes no memory.
        """
        if isinstance(table, str) == (ids is None):
            raise InvalidArgumentError("lookup takes a table and ids, or a dict of ids by table")
        wanted: Mapping[str, object] = {table: ids} if isinstance(table, str) else table
        out = []
        for name, value in _arrays.named("the tables to look up", wanted):
            keys = _arrays.ids(name, value)
            out.append(
                (name, keys, np.empty((*keys.shape, self._source.table_dim(name)), "float32"))
            )
        self._read(lambda: self._source.lookup(out, bool(average)))
        return out[0][2] if isinstance(table, str) else {name: rows for name, _, rows in out}

    def _read(self, read: Callable[[], int]) -> None:
        """`read` returns the step that it showed."""
        read()

    def _tensor_shapes(self) -> dict[str, list[int]]:
        """Of all that can be pulled. It asks the server."""
        shapes = dict(self._source.tensor_shapes(None))
        digits = [name for name in shapes if name.endswith(DIGITS_SUFFIX)]
        self._with_digits = {name.removesuffix(DIGITS_SUFFIX) for name in digits}
        return {name: shape for name, shape in shapes.items() if not name.endswith(DIGITS_SUFFIX)}

    def _allocate(self, names: Iterable[str]) -> dict[str, Floats]:
        shapes = self._source.tensor_shapes([text("a tensor's name", name) for name in names])
        return {name: np.empty(shape, np.float32) for name, shape in shapes}

    def _receive(
        self,
        call: Callable[[_arrays.DenseList], _Result],
        out: Mapping[str, Floats] | None,
        names: str | Iterable[str] | None = None,
    ) -> tuple[_Result, Mapping[str, Floats]]:
        """Has `call` fill `out`, or else new arrays for `names` or for all tensors."""
        if out is not None and not self._with_digits:
            return call(_arrays.outputs(out)), out
        arrays: dict[str, NDArray[Any]]
        if out is None:
            every = self._tensor_shapes()
            wanted = [names] if isinstance(names, str) else names
            arrays = self._allocate(every if wanted is None else wanted)
            whole = self._with_digits & arrays.keys()
        else:
            arrays = dict(_arrays.named("out", out))
            whole = {
                name
                for name in self._with_digits & arrays.keys()
                if isinstance(arrays[name], np.ndarray) and arrays[name].dtype.kind in "iu"
            }
        floats = {name: np.empty(arrays[name].shape, np.float32) for name in whole}
        digits = {n + DIGITS_SUFFIX: _integers.empty_digits(arrays[n].shape) for n in whole}
        result = call(_arrays.outputs(arrays | floats | digits))
        for name in whole:
            values = _integers.joined(floats[name], digits[name + DIGITS_SUFFIX])
            if out is None:
                arrays[name] = values
            else:
                arrays[name][...] = values
        return result, arrays if out is None else out
