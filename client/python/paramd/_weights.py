"""The reads that a job and a checkpoint share."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from paramd import _arrays, _core
from paramd._arguments import text
from paramd._arrays import Floats
from paramd.errors import InvalidArgumentError

Dense: TypeAlias = Mapping[str, ArrayLike]


class Weights:
    def __init__(self, source: _core.Job | _core.CheckpointReader) -> None:
        self._source = source

    def pull(
        self,
        names: str | Iterable[str] | None = None,
        *,
        out: Mapping[str, Floats] | None = None,
        average: bool = False,
    ) -> dict[str, Floats]:
        """Reads the tensors in `names`, or fills those in `out`, or else reads all."""
        if out is not None and names is not None:
            raise InvalidArgumentError("give `names` or `out`, not both")
        arrays = _arrays.outputs(self._allocate(names) if out is None else out)
        self._read(lambda: self._source.pull(arrays, bool(average)))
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

    def _allocate(self, names: str | Iterable[str] | None) -> dict[str, Floats]:
        if isinstance(names, str):
            names = [names]
        listed = None if names is None else [text("a tensor's name", name) for name in names]
        shapes = self._source.tensor_shapes(listed)
        return {name: np.empty(shape, np.float32) for name, shape in shapes}
