"""The reads that a job and a checkpoint share, and files that a job can start from."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramd import _arrays, _core
from paramd._arguments import text
from paramd._arrays import Floats, Ids
from paramd.errors import InvalidArgumentError
from paramd.state import OptimizerState, state_from_core

Dense: TypeAlias = Mapping[str, ArrayLike]
Arrays: TypeAlias = Mapping[str, NDArray[Any]]

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class RenamedFiles:
    """A value for `from_weights` that gives some of the files' tensors other names."""

    path: bytes
    names: dict[str, str]
    """An empty one leaves its tensor out."""

    def __fspath__(self) -> str:
        return os.fsdecode(self.path)


class Weights:
    """Reads tensors, rows and optimizer state from a job or a checkpoint."""

    def __init__(self, source: _core.Job | _core.CheckpointReader) -> None:
        self._source = source

    def pull(
        self,
        names: str | Iterable[str] | None = None,
        *,
        out: Arrays | None = None,
        average: bool = False,
        exact: bool = False,
    ) -> dict[str, NDArray[Any]]:
        """Reads the tensors in `names`, or fills those in `out`, or else reads all.

        A buffer comes in its own type, or rounded if its array in `out` is float32. With
        `exact`, a worker that has compression gets the weights themselves.
        """
        if out is not None and names is not None:
            raise InvalidArgumentError("give `names` or `out`, not both")
        options = bool(average), bool(exact)
        _, arrays = self._receive(
            lambda into: self._read(lambda: self._source.pull(into, *options)), out, names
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
        out = self._rows_to_fill(wanted)
        self._read(lambda: self._source.lookup(out, bool(average)))
        return out[0][2] if isinstance(table, str) else {name: rows for name, _, rows in out}

    def scan_rows(self, table: str, *, average: bool = False) -> Iterator[tuple[Ids, Floats]]:
        """Yields all rows that the table holds, as pairs (ids, rows) of about 1 MiB, in no order.

        A row that the table holds throughout comes once, and any other at most once.
        """
        dim = self._source.table_dim(text("the table", table))
        scanner = self._source.scan_rows(table, bool(average))
        while (batch := scanner.next())[0].size:
            yield batch[0], batch[1].reshape(-1, dim)

    def optimizer_state(self, names: str | Iterable[str] | None = None) -> OptimizerState:
        """That of one step, for all tensors and tables or for those in `names`."""
        wanted = [names] if isinstance(names, str) else names
        listed = None if wanted is None else [text("a name", name) for name in wanted]
        return state_from_core(self._source.optimizer_state(listed))

    def initializer(self, table: str) -> dict[str, Any]:
        """The table's "init", always with its "key"."""
        init: dict[str, Any] = json.loads(self._source.initializer(text("the table", table)))
        return init

    def _read(self, read: Callable[[], int]) -> None:
        """`read` returns the step that it showed."""
        read()

    def _rows_to_fill(
        self, wanted: Mapping[str, object], out: Arrays | None = None
    ) -> list[tuple[str, Ids, Floats]]:
        """For each table its ids, and its array in `out` or else a new one."""
        given = dict(_arrays.named("rows_out", out))
        arrays = []
        for name, value in _arrays.named("the tables to look up", wanted):
            keys, dim = _arrays.ids(name, value), self._source.table_dim(name)
            if name in given:
                arrays.append(_arrays.rows_to_fill(name, dim, keys, given.pop(name)))
            else:
                arrays.append((name, keys, np.empty((*keys.shape, dim), np.float32)))
        if given:
            raise InvalidArgumentError(f"rows_out has {list(given)}, which lookup does not name")
        return arrays

    def _tensor_shapes(self) -> dict[str, list[int]]:
        """Of all that can be pulled. It asks the server."""
        return {name: shape for name, shape, _ in self._source.tensor_forms(None)}

    def _allocate(self, names: Iterable[str] | None) -> dict[str, NDArray[Any]]:
        wanted = None if names is None else [text("a tensor's name", name) for name in names]
        return {
            name: np.empty(shape, _arrays.dtype_named(dtype))
            for name, shape, dtype in self._source.tensor_forms(wanted)
        }

    def _receive(
        self,
        call: Callable[[_arrays.DenseList], _Result],
        out: Arrays | None,
        names: str | Iterable[str] | None = None,
    ) -> tuple[_Result, Arrays]:
        """Has `call` fill `out`, or else new arrays for `names` or for all tensors."""
        if out is not None:
            return call(_arrays.outputs(out)), out
        arrays = self._allocate([names] if isinstance(names, str) else names)
        while True:
            try:
                return call(_arrays.buffers(arrays)), arrays
            except InvalidArgumentError:
                # Another worker may have declared a buffer anew. The call has changed nothing.
                before, arrays = arrays, self._allocate(arrays)
                if all(
                    (array.shape, array.dtype) == (before[name].shape, before[name].dtype)
                    for name, array in arrays.items()
                ):
                    raise
