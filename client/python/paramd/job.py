"""One worker's opening of a job."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramd import _arrays, _config, _core
from paramd._arguments import Seconds, binary, integer, number, seconds, text, texts
from paramd._arrays import Floats, Ids
from paramd._config import Config, Typed
from paramd._weights import Arrays, Dense, Weights
from paramd.checkpoint import Checkpoint
from paramd.errors import InvalidArgumentError
from paramd.results import (
    Change,
    CheckpointInfo,
    JobStatus,
    PushResult,
    Rates,
    change_from_core,
    checkpoint_from_core,
    rates_from_core,
    status_from_core,
)
from paramd.state import OptimizerState, table_for_core, tensor_for_core

if TYPE_CHECKING:
    from paramd.client import Client

Sparse: TypeAlias = Mapping[str, tuple[ArrayLike, ArrayLike]]

_log = logging.getLogger("paramd")


class Job(Weights):
    """Made by `Client.open_job`. Threads may share it.

    A push or assignment takes effect on all shards or on none, and once although lost connections
    are retried. A read sees every write that has returned. Arrays are read while a call runs, so
    do not change them from another thread.
    """

    def __init__(self, core: _core.Job, name: str, client: "Client", pull_dtype: str) -> None:
        super().__init__(core)
        self._core = core
        self._client, self._pull_dtype = client, pull_dtype
        self._step_seen = core.opening_step
        self._finalizer = weakref.finalize(self, core.close)
        self.name = name
        self.created = core.created
        """Whether this opening created the job."""
        self.rank = core.rank
        self.compression = None if core.compression == "none" else core.compression
        """The type of this worker's."""
        self.bookmark = core.bookmark
        """That of this rank's last applied push, when the job was opened."""
        self.step_read: int | None = None
        """The step that the last `pull` or `lookup` showed. On a follower it showed no other."""
        self.before_saving: Callable[[], None] | None = None
        """Called first by `checkpoint`, and by the client's `export` of this job."""
        client._jobs.add(self)

    def push(
        self,
        dense: Dense | None = None,
        sparse: Sparse | None = None,
        *,
        weight: float | None = None,
        loss_scale: float | None = None,
        lr: float | Mapping[str, float] | None = None,
        base_step: int | None = None,
        bookmark: bytes | None = None,
        frozen_tables: Sequence[str] = (),
    ) -> PushResult:
        """Sends this worker's whole gradient for one step. In a sync job it waits for the step.

        Args:
            dense: Gradients by tensor. Tensors that are left out do not change.
            sparse: By table, ids and one gradient row for each. Repeated ids are added.
            weight: Usually the number of samples. The step takes the weighted mean of its pushes.
            loss_scale: What the gradient was multiplied by. The server divides it out.
            lr: The rate for this step in place of the schedule's, by group if there are several.
            base_step: The step of the weights that the gradient came from, which decides whether
                it is late. By default, that of this worker's last reads.
            bookmark: Up to 16 KiB, such as a position in the data, which is stored with the step
                and handed back to this rank.
            frozen_tables: Those that this worker does not train at present. One that all of a
                step's pushes name is frozen for that step, so its rows do not grow idle.
        """
        options = weight, loss_scale, lr, base_step, bookmark, frozen_tables
        return self._push(dense, sparse, {}, [], False, *options)

    def push_pull(
        self,
        dense: Dense | None = None,
        sparse: Sparse | None = None,
        *,
        out: Arrays | None = None,
        average: bool = False,
        weight: float | None = None,
        loss_scale: float | None = None,
        lr: float | Mapping[str, float] | None = None,
        base_step: int | None = None,
        bookmark: bytes | None = None,
        frozen_tables: Sequence[str] = (),
    ) -> PushResult:
        """Pushes, and on the same call fills `out` with the new weights.

        Without `out`, all tensors are pulled into new arrays. They are the result's `weights`.
        """
        options = weight, loss_scale, lr, base_step, bookmark, frozen_tables
        return self._push(dense, sparse, out, [], average, *options)

    def push_lookup(
        self,
        dense: Dense | None = None,
        sparse: Sparse | None = None,
        *,
        lookup: Mapping[str, ArrayLike],
        out: Arrays | None = None,
        rows_out: Arrays | None = None,
        average: bool = False,
        weight: float | None = None,
        loss_scale: float | None = None,
        lr: float | Mapping[str, float] | None = None,
        base_step: int | None = None,
        bookmark: bytes | None = None,
        frozen_tables: Sequence[str] = (),
    ) -> tuple[PushResult, dict[str, Floats]]:
        """Pushes, and on the same call reads rows, such as those of the next batch.

        Returns the result, and by table the rows as `lookup` would give them after the push.

        Args:
            lookup: Ids by table.
            out: Tensors to fill as well, as in `push_pull`. By default none is pulled.
            rows_out: By table, float32 arrays to fill in place of new ones.
        """
        wanted = self._rows_to_fill(lookup, rows_out)
        tensors = {} if out is None else out
        options = weight, loss_scale, lr, base_step, bookmark, frozen_tables
        result = self._push(dense, sparse, tensors, wanted, average, *options)
        return result, {table: rows for table, _, rows in wanted}

    def _push(
        self,
        dense: Dense | None,
        sparse: Sparse | None,
        out: Arrays | None,
        lookup: list[tuple[str, Ids, Floats]],
        average: bool,
        weight: float | None,
        loss_scale: float | None,
        lr: float | Mapping[str, float] | None,
        base_step: int | None,
        bookmark: bytes | None,
        frozen_tables: Sequence[str],
    ) -> PushResult:
        gradient = (
            _arrays.inputs("dense", dense),
            self._rows(sparse),
            None if weight is None else number("weight", weight),
            None if loss_scale is None else number("loss_scale", loss_scale),
            self._own_rates(lr),
            None if base_step is None else integer("base_step", base_step),
            None if bookmark is None else binary("bookmark", bookmark),
            texts("frozen_tables", frozen_tables),
        )
        result, weights = self._receive(
            lambda into: self._core.push(*gradient, into, lookup, bool(average)), out
        )
        return self._note_result(PushResult(*result, weights))

    def skip(self, *, out: Arrays | None = None) -> PushResult:
        """Stands in for a push, so that sync peers need not wait. Fills `out` like `push_pull`."""
        result, weights = self._receive(self._core.skip, out or {})
        return self._note_result(PushResult(*result, weights))

    def assign(self, dense: Dense | None = None, sparse: Sparse | None = None) -> None:
        """Overwrites weights, buffers or rows. Optimizer state stays as it is.

        A buffer keeps its shape and type. Values that an integer or bool buffer cannot hold are
        refused, and a float one rounds them.
        """
        self._core.assign(_arrays.assigned(dense), self._rows(sparse))

    def replace_buffers(self, buffers: Dense) -> None:
        """Overwrites buffers, which take the shape and type of these arrays. New ones are added."""
        self._core.replace_buffers(_arrays.buffers(buffers))

    def assign_rows(self, table: str, ids: ArrayLike, rows: ArrayLike) -> None:
        self.assign(sparse={table: (ids, rows)})

    def delete_rows(self, table: str, ids: ArrayLike) -> None:
        """They lose their optimizer state, and read as their initial values again."""
        self._core.delete_rows(text("the table", table), _arrays.ids(table, ids))

    def edit(
        self,
        dense: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
        sparse: Mapping[str, tuple[ArrayLike, ArrayLike, ArrayLike]] | None = None,
        *,
        base_step: int | None = None,
    ) -> bool:
        """Brings the job what a program has made of weights that it had read.

        Weights that no other worker has changed since become exactly `after`, and the rest get the
        difference added. Returns True if it is sure that the job now has `after` for all.

        Args:
            dense: By tensor, (before, after).
            sparse: By table, (ids, before, after).
            base_step: The step at which `before` was read. By default, that of the last reads.
        """
        tensors = {
            n: _arrays.edit(n, e, "before", "after") for n, e in _arrays.named("dense", dense)
        }
        rows = {
            n: _arrays.edit(n, e, "ids", "before", "after")
            for n, e in _arrays.named("sparse", sparse)
        }
        # That of a buffer is not read, and may be complex.
        before = [_arrays.floats(name, np.real(edit[0])) for name, edit in tensors.items()]
        before += [read for _, _, read in self._rows({n: edit[:2] for n, edit in rows.items()})]
        return self._core.edit(
            _arrays.assigned({name: edit[1] for name, edit in tensors.items()}),
            self._rows({name: edit[::2] for name, edit in rows.items()}),
            before,
            None if base_step is None else integer("base_step", base_step),
        )

    def await_peers(self) -> None:
        """In a sync job, waits until the other ranks are in this call too, or have pushed.

        Ranks that call it between reading rows and editing them never read each other's edits.
        """
        self._core.await_peers(None)

    def await_quorum(self, first_step: int = 0) -> int | None:
        """In a job with "grace", waits up to 10 s until a step has its quorum without this rank.

        Returns how many steps came before that one, which is at least `first_step`, or else None.
        """
        return self._core.await_quorum(integer("first_step", first_step))

    def residuals(self, names: str | Iterable[str] | None = None) -> dict[str, Floats]:
        """With compression, what the job has not had of this worker's gradients, by tensor."""
        if names is None:
            names = [name for name, tensor in self.describe().tensors.items() if not tensor.buffer]
        arrays = self._allocate([names] if isinstance(names, str) else names)
        self._core.read_residuals(_arrays.outputs(arrays))
        return arrays

    def load_residuals(self, residuals: Dense) -> None:
        """Replaces those of the tensors that it names. They go with the next pushes."""
        self._core.load_residuals(_arrays.inputs("residuals", residuals))

    def load_optimizer_state(self, state: OptimizerState, *, dry_run: bool = False) -> bool:
        """Sets the state of its tensors, the step and the schedules, then that of its tables.

        All is checked before anything changes, and `dry_run` only checks. The step may go back.
        Weights stay as they are, and other workers stay joined. An empty dict resets a state.
        Returns False if some of it was skipped, because another worker's load counts instead.
        """
        if not isinstance(state, OptimizerState):
            raise InvalidArgumentError(
                f"the state must be an OptimizerState, not {type(state).__name__}"
            )
        step = None if state.step is None else integer("the step", state.step)
        applied = self._core.load_optimizer_state(
            step,
            text("the schedules", state.schedules),
            [tensor_for_core(*item) for item in _arrays.named("tensors", state.tensors)],
            [table_for_core(*item) for item in _arrays.named("tables", state.tables)],
            bool(dry_run),
        )
        if step is not None and not dry_run:
            self._step_seen = min(self._step_seen, step)
        return applied

    def load_table(
        self,
        name: str,
        *,
        rows: tuple[ArrayLike, ArrayLike] | Checkpoint | None = None,
        state: Mapping[str, ArrayLike] | Checkpoint | None = None,
        init: Typed | None = None,
        source_name: str | None = None,
        dry_run: bool = False,
    ) -> bool:
        """Replaces what is given of a table, and leaves the rest. All is checked first.

        Returns False if some of it was skipped, because another worker's load counts instead.

        Args:
            name: The table's name in this job.
            rows: (ids, values), or a checkpoint, which also brings its init. All other ids then
                read as their initial values.
            state: As in `OptimizerState.tables`, or a checkpoint. All other rows then have none.
            init: The table's new init. Without a "key" it keeps its own.
            source_name: The table's name in the checkpoint, if it is another.
            dry_run: Only checks.
        """
        rows_from, state_from = (
            source._reader if isinstance(source, Checkpoint) else None for source in (rows, state)
        )
        return self._core.load_table(
            text("the table", name),
            None
            if rows is None or isinstance(rows, Checkpoint)
            else self._rows({name: rows})[0][1:],
            None if state is None or isinstance(state, Checkpoint) else table_for_core(name, state),
            rows_from,
            state_from,
            "" if source_name is None else text("source_name", source_name),
            _config.to_json("init", init),
            bool(dry_run),
        )

    def resolve(self) -> PushResult | None:
        """The result of the latest write, or None if it was not applied and never will be.

        For use after a write ended in a timeout, a lost connection or Ctrl-C.
        """
        result = self._core.resolve()
        return None if result is None else self._note_result(PushResult(*result))

    @property
    def step(self) -> int:
        """Steps applied so far. It asks the server."""
        return self._core.rates(None, 1, "default")[0]

    def learning_rate(self, step: float | None = None, *, group: str = "default") -> float:
        """The rate for the next update, or for the one that follows `step` steps."""
        first = None if step is None else integer("step", step)
        return self._core.rates(first, 1, text("group", group))[1][0][1][0]

    def learning_rates(
        self, start: float, stop: float, *, group: str = "default"
    ) -> NDArray[np.float64]:
        """The rates at the steps in `range(start, stop)`."""
        first = integer("start", start)
        count = max(integer("stop - start", integer("stop", stop) - first), 0)
        return np.array(self._core.rates(first, count, text("group", group))[1][0][1], np.float64)

    def changes(
        self, since: str | None = None, follow: bool = False, *, average: bool = False
    ) -> Iterator[Change]:
        """Yields what has changed since a cursor, in batches, or all of the job without one.

        The last batch of each step is `complete`. Training never waits for the reader, and the
        reader goes on across restarts of the shards.

        Args:
            since: The `cursor` of a change or of an export.
            follow: Wait for further changes, in place of ending at the present step.
            average: Read the weight averages.
        """
        cursor = "" if since is None else text("since", since)
        reader = self._core.changes(cursor, bool(follow), bool(average))
        while (plain := reader.next()) is not None:
            yield change_from_core(plain)

    def watch_learning_rate(self, *, timeout: Seconds | None = None) -> Iterator[Rates]:
        """Yields the present rates, then again whenever the step or a schedule changes.

        Changes that follow each other closely may come as one. `timeout` bounds each wait.
        """
        limit = seconds("timeout", timeout)
        watcher = self._core.watch()
        while True:
            yield rates_from_core(watcher.next(limit))

    def wait_for_step(self, step: float, *, timeout: Seconds | None = None) -> Rates:
        """Returns once `step` steps are applied.

        The timeout defaults to `step_timeout`, which then starts again after a recovery.
        """
        limit = None if timeout is None else seconds("timeout", timeout)
        return rates_from_core(self._core.wait_for_step(integer("step", step), limit))

    def advance_to(self, step: float) -> Rates:
        """Moves a job without tensors or tables on to `step`, but never back."""
        return rates_from_core(self._core.advance_to(integer("step", step)))

    def report_metric(self, value: float, name: str = "loss") -> Rates:
        """Drives the plateau schedules that monitor `name`. Every call counts as one report."""
        return rates_from_core(self._core.report_metric(number("value", value), text("name", name)))

    def configure(
        self,
        *,
        optimizer: Config | None = None,
        schedule: Typed | None = None,
        frozen: bool | None = None,
        group: str | None = None,
    ) -> int:
        """Changes a group on all shards at once, and returns the first step that uses the change.

        Args:
            optimizer: Keys to lay over the present ones.
            schedule: A new schedule, or {} for a constant rate. It sees the job's step.
            frozen: Whether the group's gradients are dropped.
            group: Needed if the job has several.
        """
        step, warnings = self._core.configure(
            "" if group is None else text("group", group),
            _config.to_json("optimizer", optimizer),
            None if schedule is None else _config.to_json("schedule", schedule),
            None if frozen is None else bool(frozen),
        )
        _config.warn(warnings)
        return step

    def extend(
        self,
        *,
        dense: Dense | None = None,
        buffers: Dense | None = None,
        tables: Mapping[str, Config] | None = None,
    ) -> None:
        """Adds tensors and tables to the running job. Every rank may make the same call.

        A buffer that has another shape or type in the job is declared anew, with these values.
        """
        self._core.extend(
            _arrays.inputs("dense", dense),
            _arrays.buffers(buffers),
            _config.to_json("tables", tables),
        )

    def checkpoint(self, tag: str | None = None) -> CheckpointInfo:
        """Returns once the present step is on disk. Training goes on meanwhile.

        One with a tag is kept until it is deleted. The wait is bounded by `step_timeout`.
        """
        self._prepare_to_save()
        return self._checkpoint(tag)

    def describe(self) -> JobStatus:
        return status_from_core(self._core.describe())

    def close(self) -> None:
        """Gives up this worker's seat. The job lives on. Also happens at collection and exit."""
        self._finalizer()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<paramd.Job {self.name!r}, rank {self.rank}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Job is one worker and cannot be copied; open it in the other process")

    def _read(self, read: Callable[[], int]) -> None:
        seen = self._step_seen
        self.step_read = step = read()
        self._check_not_behind(step, seen)

    def _checkpoint(self, tag: str | None) -> CheckpointInfo:
        """Of the job as it is, without `before_saving`."""
        seen = self._step_seen
        taken = checkpoint_from_core(self._core.checkpoint("" if tag is None else text("tag", tag)))
        self._check_not_behind(taken.step, seen)
        return taken

    def _prepare_to_save(self) -> None:
        if self.before_saving is not None and self._finalizer.alive:
            self.before_saving()

    def _check_not_behind(self, step: int, seen: int) -> None:
        """A script's last calls are no pushes, so no result would tell it of a loss."""
        if step < seen:
            self._step_seen = step
            loaded = self._core.rolled_back_to()
            if loaded is not None and loaded <= step:
                return
            _log.warning(
                "paramd: job %r was recovered, from step %d back to %d", self.name, seen, step
            )

    def _note_result(self, result: PushResult) -> PushResult:
        self._step_seen = result.step
        # A warning, so that it shows in a loop that ignores results.
        if result.pushes_lost and not result.steps_lost:
            _log.warning(
                "paramd: job %r was recovered or got another worker's load, which undid %d "
                "accumulated pushes; it is now at step %d",
                *(self.name, result.pushes_lost, result.step),
            )
        elif result.steps_lost:
            _log.warning(
                "paramd: job %r was recovered, which undid %d steps and %d accumulated pushes; "
                "it is now at step %d",
                *(self.name, result.steps_lost, result.pushes_lost, result.step),
            )
        return result

    def _rows(self, sparse: Sparse | None) -> list[tuple[str, Ids, Floats]]:
        return [
            _arrays.rows(table, self._core.table_dim(table), pair)
            for table, pair in _arrays.named("sparse", sparse)
        ]

    @cached_property
    def _groups(self) -> list[str]:
        return list(rates_from_core(self._core.rates(None, 1, "")).rates)

    def _own_rates(self, lr: float | Mapping[str, float] | None) -> dict[str, float]:
        if lr is None:
            return {}
        if isinstance(lr, Mapping):
            return {group: number("lr", rate) for group, rate in _arrays.named("lr", lr)}
        if len(self._groups) > 1:
            raise InvalidArgumentError(
                f"the job has the groups {self._groups}, so give lr by group"
            )
        return {"default": number("lr", lr)}
