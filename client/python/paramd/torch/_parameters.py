"""A worker's copy of a job's dense weights, in the parameters of its model."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from paramd._adapter.worker import Worker
from paramd._arrays import Floats
from paramd.errors import FailedPreconditionError
from paramd.torch._staging import await_copies
from paramd.torch._watch import Watch


class Parameters:
    """Receives the job's values into the parameters, and finds and sends their edits."""

    def __init__(self, tensors: Mapping[str, Tensor], worker: Worker) -> None:
        self._watches = {name: Watch(tensor) for name, tensor in tensors.items()}
        self._worker = worker
        self._is_compressed = worker.job.compression is not None
        self._wire_type: torch.dtype = getattr(
            torch, "float32" if self._is_compressed else worker.job._pull_dtype
        )
        self._is_lossy = self._is_compressed or self._wire_type != torch.float32
        self.step = 0
        """The job's, when they were last read."""

    @contextlib.contextmanager
    def receiving(self, names: Iterable[str]) -> Iterator[dict[str, Floats]]:
        """What the block puts into the arrays ends up in the parameters."""
        watches = {name: self._watches[name] for name in names}
        tensors = [watch.tensor for watch in watches.values()]
        try:
            yield {name: watch.values for name, watch in watches.items()}
        except BaseException:
            for watch in watches.values():
                watch.abandon()
            raise
        finally:
            # So that autograd notices a graph that saved the old values.
            torch.autograd.graph.increment_version(tensors)
        await_copies([watch.tensor for watch in watches.values() if watch.show()])

    def take(self, values: Mapping[str, Floats]) -> None:
        """Newer ones from the job. What the program has changed meanwhile is added to them."""
        edited = {}
        for name, after in self.edits(values).items():
            before, newer = self._watches[name].values, values[name]
            edited[name] = np.where(newer == before, after, newer + (after - before))
        with self.receiving(values) as out:
            for name, array in out.items():
                array[...] = values[name]
        for name, merged in edited.items():
            self._watches[name].tensor.detach().copy_(torch.from_numpy(merged))

    def expect(self, values: Mapping[str, Floats]) -> None:
        """Notes that the job has given these, and leaves the parameters as they are."""
        for name, array in values.items():
            self._watches[name].expect(array)

    def show(self, names: Iterable[str]) -> None:
        """Puts the job's values, as last read, into the parameters."""
        with self.receiving(names):
            pass

    def drop_residuals(self, names: Iterable[str]) -> None:
        """For parameters that start anew from other weights."""
        if self._is_compressed:
            zeros = {name: np.zeros_like(read) for name, read in self.read_values(names).items()}
            self._worker.job.load_residuals(zeros)

    def pull(self) -> None:
        # Before the read, so that a step in between makes an edit careful rather than wrong.
        step = self._worker.job.applied_step()
        with self.receiving(self._watches) as out:
            self._worker.job.pull(out=out, exact=True)
        self.step = step

    def edits(self, names: Iterable[str] | None = None) -> dict[str, Floats]:
        """The new values of those that the program has changed."""
        found = {}
        for name in self._watches if names is None else names:
            watch = self._watches[name]
            if watch.is_shared():
                continue
            if watch.tensor.shape != watch.values.shape:
                raise FailedPreconditionError(
                    f"parameter {name!r} now has shape {list(watch.tensor.shape)}, but its job has "
                    f"{list(watch.values.shape)}; make a new optimizer with a new job"
                )
            if (values := watch.edited()) is not None:
                found[name] = values
        return found

    def send(self, edits: Mapping[str, Floats], *, are_exact: bool = False) -> None:
        """The parameters stay as they are. Unless `are_exact`, the values come from `edits`."""
        if not edits:
            return
        pairs = {}
        for name, before in self.exact_values(edits).items():
            read, after = self._watches[name].values, edits[name]
            is_whole = are_exact or before is read
            pairs[name] = before, after if is_whole else np.where(after == read, before, after)
        self._worker.job.edit(pairs, base_step=self.step)
        for name, values in edits.items():
            self._watches[name].expect(self._as_pulled(values) if are_exact else values)

    def read_values(self, names: Iterable[str]) -> dict[str, Floats]:
        return {name: self._watches[name].values for name in names}

    def exact_values(
        self, names: Iterable[str], *, may_be_newer: bool = False
    ) -> dict[str, Floats]:
        """The job's as last read, with what `pull_dtype` or compression left out.

        With compression they can be told only while the job is at that step, or if newer ones do.
        """
        values = self.read_values(names)
        if not self._is_lossy or not values:
            return values
        with self._worker.observer() as observer:
            exact = observer.pull(values)
        if self._is_compressed:
            return exact if may_be_newer or observer.step_read == self.step else values
        return {
            name: np.where(self._as_pulled(exact[name]) == read, exact[name], read)
            for name, read in values.items()
        }

    def rounded(self) -> list[str]:
        """The names of those that hold fewer digits than the job does."""
        return [
            n for n, w in self._watches.items() if self._is_lossy or w.tensor.element_size() < 4
        ]

    def as_read(self, name: str) -> Tensor:
        """As the parameter had it, before the program or a local optimizer changed it."""
        return self._watches[name].shown()

    def _as_pulled(self, values: Floats) -> Floats:
        return torch.from_numpy(values).to(self._wire_type).float().numpy()
