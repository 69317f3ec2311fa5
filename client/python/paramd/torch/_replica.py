"""A worker's copy of a job's weights, in the parameters, buffers and embeddings of its model."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from torch import Tensor, nn

from paramd._adapter import weight_files
from paramd._adapter.background import Background
from paramd._adapter.launch import open_worker
from paramd._adapter.training import Training
from paramd._adapter.worker import Reply
from paramd._arrays import Floats, Ids
from paramd.errors import ConfigWarning
from paramd.results import PushResult
from paramd.torch import _history
from paramd.torch._buffers import Buffers, load_into
from paramd.torch._delayed import DelayedPushes
from paramd.torch._digest import digest
from paramd.torch._own_weights import OwnWeights
from paramd.torch._parameters import Parameters
from paramd.torch._staging import Staging, host_copies, to_array
from paramd.torch._table import Table
from paramd.torch._tables import Tables
from paramd.torch._window import Window

_log = logging.getLogger("paramd")


class Replica(Training):
    """Keeps a model and its job alike, through `Parameters`, `Buffers` and `Tables`."""

    def __init__(
        self, parameters: Mapping[str, Tensor], model: nn.Module | None, *, sparse_as_tables: bool
    ) -> None:
        self.tables = Tables(parameters, model, sparse_as_tables=sparse_as_tables)
        in_tables = set(map(id, self.tables.parameters.values()))
        self.dense = {name: p for name, p in parameters.items() if id(p) not in in_tables}
        self.moving: set[str] = set()
        """Dense parameters that another optimizer is training, whose changes are no edits."""
        self.pushes = 0
        self.model = model
        self.pipeline: Window | None = None
        """While a loop goes through one, that makes the pushes."""
        self.background = Background()
        """For pushes that the job's other calls need not wait for."""
        self._buffers = Buffers(model)
        self._staging = Staging()
        self._own_weights: OwnWeights | None = None
        self._has_warned = False

    def names(self) -> dict[int, str]:
        """On the server, by the `id` of each parameter."""
        return {id(tensor): name for name, tensor in (self.dense | self.tables.parameters).items()}

    def open(self, launch: Mapping[str, Any], **configuration: Any) -> None:
        """Opens the job, and loads its weights. Both arguments go to `open_worker`."""
        arguments = dict(launch)
        earlier = _history.earlier_run(self.dense.values(), launch)
        # A search for a learning rate tries a job and goes back. The next run must not inherit it.
        if earlier is not None and earlier.was_undone(self.digest()):
            arguments = earlier.restarting(launch)
            _log.warning(
                "paramd: job %r starts anew, since the model is back at its first weights",
                launch["job"],
            )
        files, outside = self._match(arguments.pop("from_weights", None))
        self.worker = open_worker(
            is_torch=True,
            # Copies, since NumPy's use of a parameter's memory would keep it from being watched.
            dense={name: to_array(copy) for name, copy in host_copies(self.dense).items()},
            buffers=self._buffers.values(),
            from_weights=files,
            **self.tables.job_arguments(files, has_seed=launch.get("seed") is not None),
            **configuration,
            **arguments,
        )
        job = self.worker.job
        own = None
        if not job.created and not self.worker.is_given_weights:
            own = OwnWeights(self.dense, self._buffers.tensors(), self.tables)
        self.parameters = Parameters(self.dense, self.worker)
        self._delayed = DelayedPushes(self.worker, self.parameters)
        self.tables.join(self.worker)
        self._pull_dense()
        if outside:
            for name, values in job.pull(outside).items():
                load_into(outside[name], values)
        step = self.parameters.step
        # The other ranks of a new job start from the first one's weights.
        self._prefers_own_weights = not job.rank or step != launch.get("start_step", 0)
        if own is not None:
            own.note_pulled()
            self._own_weights = own
        # The earlier optimizer had no step left in which to send the program's last edits.
        if own and earlier and not earlier.was_closed and earlier.step == step:
            own.restore_dense(self.parameters.edits(), self._buffers.tensors())
            own.restore_rows()
        self._history = _history.History(self, self.model, launch)

    @property
    def is_superseded(self) -> bool:
        """Also once the model has given up its values."""
        if any(t.is_meta for t in (self.dense | self._buffers.tensors()).values()):
            return True
        return 0 < len(self._history.taken) == len(self.dense)

    def close(self, send_changes: Callable[[], None], keep_state: Callable[[], None]) -> None:
        if self.is_closed:
            return
        self._history.was_closed = True
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(setattr, self, "is_closed", True)
            afterwards.callback(self.leave)
            afterwards.callback(self.tables.leave)
            if self.worker.may_call():
                afterwards.callback(keep_state)
                self.flush()
                if not self.is_superseded and not (self.has_edits() and self.may_only_evaluate()):
                    send_changes()

    def digest(self) -> str:
        """Of the dense parameters, as the model has them."""
        return digest(self.dense)

    def pull(self) -> None:
        self.refuse_if_averaged("pull_weights() cannot be called")
        self.flush()
        self._pull_dense()
        self.tables.pull()

    def assign(self) -> None:
        self.refuse_if_averaged("assign_weights() cannot be called")
        self.flush()
        self.tables.send_edits(overwrite=True)
        self.worker.job.assign(self._staging.read(self.dense))
        self._buffers.forget_server()
        self._buffers.send_changes(self.worker.job)
        self._pull_dense()

    def send_edits(self, *, before_push: bool = False) -> None:
        """Lets the job have what the program has changed in the model."""
        if self.is_averaged or self.is_closed:
            return
        # An edit must build on all of this worker's pushes, or it would erase them.
        if self._delayed and (not before_push or self._edits() or self.tables.has_edits()):
            self.flush()
        self.parameters.send(self._edits(before_push=before_push))
        self.tables.send_edits(before_push=before_push)
        # A pipeline's push takes them along.
        if self.worker.is_chief and not (before_push and self.pipeline):
            self._buffers.send_changes(self.worker.job)

    def expect_weights(self, wanted: str | None) -> bool:
        """For an optimizer state that goes with the weights of this digest, or with any.

        Puts the model's own back if they are those, and returns whether it did.
        """
        own = self._own_weights
        if own is None or not own.has_dense:
            return False
        if is_wanted := self._prefers_own_weights if wanted is None else wanted == own.digest():
            own.restore_dense(self.parameters.edits(), self._buffers.tensors())
        return is_wanted

    def restore_own_rows(self) -> None:
        if self._own_weights is not None:
            self._own_weights.restore_rows()

    def lacks_weights(self, wanted: str | None) -> bool:
        """Whether the model holds what the job gave it, which is neither its own nor `wanted`."""
        own = self._own_weights
        if own is None or not own.has_dense or wanted is None or own.written(self._edits()):
            return False
        return self.digest() not in (wanted, own.digest())

    def gradients(self) -> tuple[dict[str, Floats], dict[str, tuple[Ids, Floats]]]:
        dense = {name: grad for name, p in self.dense.items() if (grad := p.grad) is not None}
        for name in [name for name, gradient in dense.items() if gradient.is_sparse]:
            dense[name] = dense[name].to_dense()
            if self.model is None and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"the sparse gradient of {name!r} is sent and applied as a dense one; give the "
                    "optimizer model= to have it kept as a table",
                    ConfigWarning,
                    stacklevel=2,
                )
        return self._staging.read(dense), self.tables.gradients()

    def push(
        self,
        dense: Mapping[str, Floats],
        sparse: Mapping[str, tuple[Ids, Floats]],
        options: Mapping[str, Any],
        lookup: Mapping[str, Ids] | None = None,
    ) -> Reply:
        """Pulls the new weights too, so send edits first. Without any gradient it skips."""
        self.flush()
        send = self.sender(dense, sparse, options, lookup or {})
        with self.parameters.receiving(self._live(dense)) as out:
            result, rows = send(out)
        self.note(result)
        self.tables.after_push(sparse)
        return result, rows

    def start_push(
        self,
        batch: int,
        dense: Mapping[str, Floats],
        sparse: Mapping[str, tuple[Ids, Floats]],
        options: Mapping[str, Any],
        lookup: Mapping[str, Ids],
        note: Callable[[PushResult], None],
    ) -> Future[Reply]:
        """The same in the background. `finish_pushes` brings the weights in, and calls `note`."""

        def note_all(result: PushResult) -> None:
            self.note(result)
            note(result)

        # The program may zero its gradients in place, or add to them.
        dense = {name: gradient.copy() for name, gradient in dense.items()}
        sparse = {name: (ids.copy(), rows.copy()) for name, (ids, rows) in sparse.items()}
        send = self.sender(dense, sparse, options, lookup)
        shapes = {name: tuple(self.dense[name].shape) for name in self._live(dense)}
        reply = self._delayed.start(batch, send, shapes, note_all)
        self.tables.after_push(sparse)
        return reply

    def finish_pushes(self, last_batch: int) -> None:
        self._delayed.finish(last_batch)

    def flush(self) -> None:
        """Finishes all pushes, and drops the rows that were read before them."""
        if self._delayed and not self.worker.is_forked:
            self.tables.source.forget()
            self._delayed.finish()

    def flush_quietly(self) -> None:
        """A later call raises the errors. It does not wait for a server that is gone."""
        if self.worker.is_forked or self.is_closed:
            return
        if not self.background.is_idle() and self.worker.is_reachable():
            self.background.wait()
        if not self._delayed:
            return
        if self.worker.job.background.is_idle() or self.worker.is_reachable():
            self.tables.source.forget()
            self._delayed.finish(keeps_errors=True)
        else:
            _log.warning("paramd: the job does not answer, so it may lack the last pushes")

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        tensors = self.dense | self._buffers.tensors()
        kept = host_copies(tensors)
        was_averaged, self.is_averaged = self.is_averaged, True
        try:
            for name, values in self.worker.job.pull(self.dense, average=True).items():
                load_into(self.dense[name], values)
            with self.tables.averaged():
                yield
        finally:
            self.is_averaged = was_averaged
            for name, tensor in tensors.items():
                tensor.detach().copy_(kept[name])

    def has_edits(self) -> bool:
        has_buffers = self.worker.is_chief and self._buffers.has_changes()
        return has_buffers or self.tables.has_edits() or bool(self._edits())

    def _edits(self, *, before_push: bool = False) -> dict[str, Floats]:
        others = self.moving if before_push else self.moving | self._history.taken
        return self.parameters.edits([n for n in self.dense if n not in others] if others else None)

    def _live(self, gradients: Mapping[str, Floats]) -> list[str]:
        return [name for name, p in self.dense.items() if p.requires_grad or name in gradients]

    def sender(
        self,
        dense: Mapping[str, Floats],
        sparse: Mapping[str, tuple[Ids, Floats]],
        options: Mapping[str, Any],
        lookup: Mapping[str, Ids],
    ) -> Callable[[dict[str, Floats]], Reply]:
        """Counts a push, and returns its calls. They touch nothing of the model."""
        self._own_weights, self.has_stepped = None, True
        self.pushes += 1
        worker, buffers = self.worker, self._buffers
        changed = buffers.take_changes() if worker.is_chief and self.pipeline else {}

        def send(out: dict[str, Floats]) -> Reply:
            buffers.send(worker.job, changed)
            return worker.send(dense if dense or sparse else None, sparse, out, options, lookup)

        return send

    def note(self, result: PushResult) -> None:
        self.worker.note(result)
        self.parameters.step = result.step
        self._history.count(result)
        if self.worker.has_lost_pushes:
            self.tables.source.forget()
            self._buffers.forget_server()

    def _pull_dense(self) -> None:
        self._own_weights = None
        self.parameters.pull()
        self._buffers.add_new(self.worker.job)
        self._buffers.pull(self.worker.job)

    def _match(
        self, from_weights: object
    ) -> tuple[weight_files.WeightFiles | None, dict[str, Tensor]]:
        """Also returns the tensors that the files have, but the optimizer was not given."""
        if from_weights is None:
            return None, {}
        buffers = self._buffers.tensors()
        names = weight_files.ModelNames(
            {name: tuple(tensor.shape) for name, tensor in (self.dense | buffers).items()}
        )
        known = self.names() | {id(buffer): name for name, buffer in buffers.items()}
        outside = {}
        if self.model is not None:
            for name, parameter in self.model.named_parameters(remove_duplicate=False):
                if id(parameter) not in known and Table.of(parameter) is None:
                    known[id(parameter)], outside[name] = name, parameter
                names.aliases[name] = known.get(id(parameter), name)
            for name, buffer in self.model.named_buffers(remove_duplicate=False):
                names.aliases[name] = known.get(id(buffer), "")
        self.tables.describe(names)
        names.outside = {name: tuple(parameter.shape) for name, parameter in outside.items()}
        files = weight_files.match(from_weights, names)
        return files, {name: outside[name] for name in files.outside}
