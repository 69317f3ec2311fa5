"""A job's optimizer state, in the form that PyTorch's state dicts have."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paramd._adapter.rules import lacks_initial_sum, rule_of, with_initial_sum
from paramd._arrays import Floats
from paramd.errors import Error, FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.state import OptimizerState, State
from paramd.torch._digest import digest
from paramd.torch._replica import Replica
from paramd.torch._staging import to_array

# What `optimizer.state` has for one parameter.
Entry: TypeAlias = dict[str, Any]

# The job's float32 weights, of a parameter that holds fewer digits or has moved on.
MASTER = "master_weights"
# With compression: what the worker had of those, and what the job has not had of its gradients.
_PULLED = "pulled_weights"
_RESIDUAL = "residual"
WORKER_KEYS = (MASTER, _PULLED, _RESIDUAL)
_LARGEST_FLOAT32_COUNT = 2**24


@dataclass
class Saved:
    """An optimizer's whole state, outside its job."""

    entries: dict[str, Entry]
    """By the name on the server. An empty one stands for no updates."""
    step: int | None = None
    """None leaves the job's."""
    schedules: str = ""
    weights: str | None = None
    """The digest of the model's when it was saved, if that is known."""

    def summary(self) -> dict[str, Any]:
        return {"step": self.step, "schedules": self.schedules, "weights": self.weights}


def _entry(arrays: State) -> Entry:
    updates = int(arrays["updates"])
    dtype = torch.float32 if updates <= _LARGEST_FLOAT32_COUNT else torch.float64
    slots = {key: torch.from_numpy(array) for key, array in arrays.items() if key != "updates"}
    return {"step": torch.tensor(updates, dtype=dtype), **slots}


def _arrays(name: str, entry: Entry) -> State:
    slots = {k: v for k, v in entry.items() if k not in ("step", *WORKER_KEYS) and v is not None}
    if not slots and "step" not in entry:
        return {}
    if odd := [key for key, value in slots.items() if not isinstance(value, Tensor)]:
        raise InvalidArgumentError(f"the optimizer state {odd[0]!r} of {name!r} is not a tensor")
    # PyTorch's SGD counts no steps, and only whether there was one matters to it.
    updates = np.array(int(entry.get("step", 1)), np.int64)
    return {"updates": updates, **{k: to_array(v.to_dense()) for k, v in slots.items()}}


def _with_initial_sums(job: Job, tensors: dict[str, State], sign: int) -> dict[str, State]:
    if not any(map(lacks_initial_sum, tensors.values())):
        return tensors
    status = job.describe()
    return {n: with_initial_sum(state, rule_of(status, n), sign) for n, state in tensors.items()}


class JobState:
    """Reads and writes it, and keeps a loaded state back until the model has its weights."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._last_saved: tuple[int, str] | None = None
        self._saved_at_close: Saved | Error | None = None
        self._residuals_at_close: dict[str, Floats] = {}
        # Loaded, but kept from the job until the weights that go with it are in the model.
        self._pending: Saved | None = None
        self._awaits_step = self._restores_rows = False

    @cached_property
    def keys(self) -> dict[str, list[str]]:
        """Those that each dense parameter's entry has."""
        return {name: list(entry) for name, entry in self.read_dense().items()}

    def may_read(self) -> bool:
        return self._replica.worker.may_call()

    def read_dense(self) -> dict[str, Entry]:
        if (held := self._held()) is not None:
            entries = {name: held.entries[name] for name in self._replica.dense}
            return {
                name: {key: value for key, value in entry.items() if key not in WORKER_KEYS}
                for name, entry in entries.items()
            }
        if not self._replica.dense:
            return {}
        with self._reading() as job:
            state = job.optimizer_state(list(self._replica.dense))
            return self._dense_entries(state, job)

    def save(self, *, with_weights: bool = False) -> Saved:
        replica = self._replica
        if (held := self._held()) is not None:
            return held
        with self._reading() as job:
            state, tables = replica.tables.optimizer_state(list(replica.dense), job)
            dense = self._dense_entries(state, job)
        masters = replica.dense if with_weights else replica.parameters.rounded()
        for name, values in replica.parameters.exact_values(masters, may_be_newer=True).items():
            dense[name][MASTER] = torch.tensor(values)
        if replica.worker.job.compression:
            for name, values in replica.parameters.read_values(replica.dense).items():
                dense[name][_PULLED] = torch.tensor(values)
            for name, values in self._residuals().items():
                dense[name][_RESIDUAL] = torch.from_numpy(values)
        saved = Saved(dense | tables, state.step, state.schedules, replica.digest())
        self._last_saved = replica.pushes, digest(vars(saved))
        return saved

    def save_before_closing(self, *, with_weights: bool = False) -> None:
        """Before a local server ends with its optimizer, whose state can still be asked for."""
        worker = self._replica.worker
        if worker.job.compression:
            with contextlib.suppress(Error):
                self._residuals_at_close = self._residuals()
        if worker.own_server is not None and worker.world_size == 1:
            try:
                self._saved_at_close = self.save(with_weights=with_weights)
            except Error as error:
                self._saved_at_close = error.with_traceback(None)

    def note_change(self) -> None:
        self._last_saved = None

    def is_present(self, saved: Saved) -> bool:
        """Whether it is what `save` has just given. Accelerate loads that, while peers train."""
        pushes, last_digest = self._last_saved or (None, None)
        if pushes != self._replica.pushes or last_digest != digest(vars(saved)):
            return False
        # A metric may have moved a schedule.
        present = self._replica.worker.job.optimizer_state([])
        return present.step != saved.step or present.schedules == saved.schedules

    def check(self, saved: Saved) -> None:
        dense, tables = self._split(saved)
        for key in WORKER_KEYS:
            for name, values in self._arrays_under(key, saved).items():
                if values.shape != self._replica.dense[name].shape:
                    raise InvalidArgumentError(f"the state of {name!r} is that of another shape")
                if key == _RESIDUAL and not np.isfinite(values).all():
                    raise InvalidArgumentError(f"the residual of {name!r} is not finite")
        self._replica.worker.job.load_optimizer_state(dense, dry_run=True)
        self._replica.tables.check_state(tables)

    def write(self, saved: Saved) -> None:
        """Changes the state of the parameters that it names."""
        self.note_change()
        if self._pending is not None:
            self._pending.entries |= saved.entries
            return
        dense, tables = self._split(saved)
        self._replica.worker.job.load_optimizer_state(dense)
        self._replica.tables.load_state(tables)
        self._replica.parameters.send(self._arrays_under(MASTER, saved), are_exact=True)
        self._replica.parameters.expect(self._arrays_under(_PULLED, saved))
        if (job := self._replica.worker.job).compression:
            residuals = self._arrays_under(_RESIDUAL, saved)
            if saved.step is not None:
                self._replica.parameters.drop_residuals(self._replica.dense.keys() - residuals)
            job.load_residuals(residuals)

    def load(self, saved: Saved, *, awaits_step: bool) -> None:
        """Also sees to the weights that go with it. Call `check` first."""
        replica = self._replica
        self._restores_rows = replica.expect_weights(saved.weights) or not replica.dense
        self.note_change()
        self._awaits_step = awaits_step
        self._keep(saved)
        if self._restores_rows and awaits_step:
            replica.restore_own_rows()
        self.apply_pending()

    def apply_pending(self, *, is_stepping: bool = False) -> bool:
        """Lets the job have a loaded state if its time has come. Returns whether none is left."""
        if (saved := self._pending) is None:
            return True
        replica = self._replica
        if replica.is_closed or (self._awaits_step and not is_stepping):
            return False
        if replica.lacks_weights(saved.weights):
            if not is_stepping:
                return False
            raise FailedPreconditionError(
                "the optimizer state that was loaded goes with other weights than those that job "
                f"{replica.worker.job.name!r} gave the model; load the model's weights after "
                "making the optimizer, or call pull_weights() to go on from the job as it is"
            )
        self._keep(None)
        try:
            self.write(saved)
        except BaseException:
            self._keep(saved)
            raise
        if self._restores_rows:
            replica.restore_own_rows()
        if saved.weights == replica.digest():
            replica.send_edits()
        return True

    def drop_pending(self) -> None:
        self._keep(None)

    def _residuals(self) -> dict[str, Floats]:
        replica = self._replica
        if replica.is_closed:
            return {name: values.copy() for name, values in self._residuals_at_close.items()}
        return replica.worker.job.residuals(replica.dense)

    def _keep(self, saved: Saved | None) -> None:
        self._pending = saved
        self._replica.worker.job.loaded_step = None if saved is None else saved.step

    def _held(self) -> Saved | None:
        if not self.apply_pending():
            return self._pending
        return self._saved_at_close if isinstance(self._saved_at_close, Saved) else None

    def _dense_entries(self, state: OptimizerState, job: Job) -> dict[str, Entry]:
        entries = {
            name: _entry(arrays)
            for name, arrays in _with_initial_sums(job, state.tensors, 1).items()
        }
        self.keys = {name: list(entry) for name, entry in entries.items()}
        return entries

    def _arrays_under(self, key: str, saved: Saved) -> dict[str, NDArray[Any]]:
        entries = saved.entries
        return {
            n: to_array(entries[n][key]) for n in self._replica.dense if key in entries.get(n, ())
        }

    def _split(self, saved: Saved) -> tuple[OptimizerState, dict[str, Entry]]:
        dense = {n: _arrays(n, e) for n, e in saved.entries.items() if n in self._replica.dense}
        tables = {name: entry for name, entry in saved.entries.items() if name not in dense}
        dense = _with_initial_sums(self._replica.worker.job, dense, -1)
        return OptimizerState(saved.step, saved.schedules, dense), tables

    def _reading(self) -> contextlib.AbstractContextManager[Job]:
        if isinstance(self._saved_at_close, Error):
            raise self._saved_at_close
        worker = self._replica.worker
        return worker.observer() if self._replica.is_closed else contextlib.nullcontext(worker.job)
