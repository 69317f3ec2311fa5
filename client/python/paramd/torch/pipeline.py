"""Wraps a data loader, so that lookups and pushes need not hold the model up."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from paramd._arguments import integer
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.torch._buffers import Contents
from paramd.torch._hooks import JobHook
from paramd.torch._replica import Replica
from paramd.torch._window import Slot, Window
from paramd.torch.fetching import Ids, distinct_in
from paramd.torch.optimizer import Optimizer

_Batch = TypeVar("_Batch")


class Pipeline(Generic[_Batch]):
    """Yields a loader's batches with their rows at hand, whose lookups ride on earlier pushes.

        for batch in Pipeline(loader, optimizer, lambda batch: {model.bags: batch.ids}):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()

    Args:
        loader: It is read `staleness + 1` batches ahead, so it must not reuse their memory.
        optimizer: The one whose steps the loop makes.
        ids: Gives a batch's ids, as `fetch` takes them. A model without tables needs none.
        staleness: Batch n sees the rows and dense weights that this worker's steps left up to batch
            n - 1 - staleness. With 0 the result is exact. Above that, `step()` does not wait, and
            a push's error is raised when its weights are due.
    """

    def __init__(
        self,
        loader: Iterable[_Batch],
        optimizer: Optimizer,
        ids: Callable[[_Batch], Ids] | None = None,
        *,
        staleness: int = 0,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InvalidArgumentError(
                f"a pipeline needs an optimizer of paramd.torch, not {type(optimizer).__name__}"
            )
        self.loader, self._optimizer, self._ids = loader, optimizer, ids
        self._staleness = integer("staleness", staleness)
        if self._staleness < 0:
            raise InvalidArgumentError(f"staleness must be at least 0, but is {staleness}")
        if self._staleness:
            mode = optimizer._link.replica.worker.job.describe().config["mode"]
            if (limit := mode.get("max_staleness")) is not None and limit < self._staleness:
                raise InvalidArgumentError(
                    f"with staleness {staleness} every push would be late, since the job's "
                    f"max_staleness is {limit}"
                )

    @property
    def staleness(self) -> int:
        return self._staleness

    def flush(self) -> None:
        """Waits for all pushes. The model then has their weights, and so will the next batches."""
        self._optimizer._link.replica.flush()

    def __getattr__(self, name: str) -> Any:
        # Frameworks tell the sampler its epoch. A loader's `state_dict` would be batches ahead.
        if name in ("dataset", "batch_size", "sampler", "batch_sampler"):
            return getattr(self.loader, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __len__(self) -> int:
        loader: Any = self.loader
        return len(loader)

    def __iter__(self) -> Iterator[_Batch]:
        replica = self._optimizer._link.replica
        slots = _refusing_reuse(self._read_ahead(), self._staleness + 1)
        window = Window(replica, slots, self._staleness)
        try:
            with _flushing_before_use(replica if self._staleness else None):
                while (slot := window.advance()) is not None:
                    yield slot.batch
            replica.flush()
        finally:
            window.leave()

    def _read_ahead(self) -> Iterator[Slot]:
        try:
            for batch in self.loader:
                ids = {} if self._ids is None else distinct_in(self._ids(batch))
                # Or the push that carries the lookup would be refused.
                for table, distinct in ids.items():
                    table.check_ids(distinct.ids)
                yield Slot(batch, ids)
        except Exception as error:
            yield Slot(None, {}, error)


def _refusing_reuse(slots: Iterator[Slot], ahead: int) -> Iterator[Slot]:
    """A loader that fills the same memory again shows it on the first batch, before any step."""
    if not (read := deque(itertools.islice(slots, 1))):
        return
    before = _contents(read[0].batch)
    read.extend(itertools.islice(slots, ahead))
    if _contents(read[0].batch) != before:
        raise FailedPreconditionError(
            "the loader wrote a later batch over an earlier one, which a pipeline still needs "
            "since it reads ahead; have the loader yield copies"
        )
    del before
    while read:
        yield read.popleft()
    yield from slots


def _contents(batch: object) -> list[object]:
    """Of its tensors and arrays."""
    found: list[object] = []
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            found.append(Contents.of(leaf))
        elif isinstance(leaf, np.ndarray):
            found.append(leaf.tobytes())
        elif isinstance(leaf, Mapping):
            found += _contents(dict(leaf))
        elif dataclasses.is_dataclass(leaf):
            found += _contents([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])
    return found


class _BeforeUse(JobHook):
    """A hook that lets a model be saved, copied or loaded only when no push is under way."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def __call__(self, *arguments: object) -> None:
        self._replica.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        self._replica.flush()
        return super().__reduce__()


@contextlib.contextmanager
def _flushing_before_use(replica: Replica | None) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        if replica is not None and replica.model is not None:
            hook = _BeforeUse(replica)
            for module in replica.model.modules():
                hooks.enter_context(module.register_state_dict_pre_hook(hook))
                hooks.enter_context(module.register_load_state_dict_pre_hook(hook))
                # A copy or a pickle takes the attributes in order, and must meet the hook first.
                vars(module)["_parameters"] = vars(module).pop("_parameters")
        yield
