"""A worker's copy of a job's weights, in the parameters, buffers and embeddings of its model."""

import atexit
import contextlib
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from paramd import _launch, _model_weights
from paramd._arrays import Floats, Ids
from paramd.errors import ConfigWarning, FailedPreconditionError
from paramd.results import PushResult
from paramd.torch import _runs
from paramd.torch._buffers import Buffers, load_into
from paramd.torch._digest import digest
from paramd.torch._own_weights import OwnWeights
from paramd.torch._parameters import Parameters
from paramd.torch._staging import Staging, to_array
from paramd.torch._table import Table
from paramd.torch._tables import Tables

_log = logging.getLogger("paramd")
_open_replicas: weakref.WeakSet["Replica"] = weakref.WeakSet()


def _finish_all() -> None:
    for replica in () if _launch.is_crashing() else list(_open_replicas):
        replica.finish()


class Replica:
    def __init__(
        self, parameters: Mapping[str, Tensor], model: nn.Module | None, *, sparse_as_tables: bool
    ) -> None:
        self.tables = Tables(parameters, model, sparse_as_tables=sparse_as_tables)
        in_tables = set(map(id, self.tables.parameters.values()))
        self.dense = {name: p for name, p in parameters.items() if id(p) not in in_tables}
        self.moving: set[str] = set()
        """Dense parameters that another optimizer is training, whose changes are no edits."""
        self.pushes = 0
        self.is_closed = False
        self._model = model
        self._buffers = Buffers(model)
        self._staging = Staging()
        self._own_weights: OwnWeights | None = None
        self._is_averaged = False
        self._has_warned = False

    def names(self) -> dict[int, str]:
        """On the server, by the `id` of each parameter."""
        return {id(tensor): name for name, tensor in (self.dense | self.tables.parameters).items()}

    def open(self, launch: Mapping[str, Any], **configuration: Any) -> None:
        """Opens the job, and loads its weights. Both arguments go to `open_worker`."""
        arguments = dict(launch)
        earlier = _runs.earlier_run(self.dense.values(), launch)
        # A search for a learning rate tries a job and goes back. The next run must not inherit it.
        if earlier is not None and earlier.was_undone(self.digest()):
            arguments = earlier.restarting(launch)
            _log.warning(
                "paramd: job %r starts anew, since the model is back at its first weights",
                launch["job"],
            )
        files, outside = self._match(arguments.pop("from_weights", None))
        self.worker = _launch.open_worker(
            is_torch=True,
            # Copies, since NumPy's use of a parameter's memory would keep it from being watched.
            dense={
                name: to_array(p.detach().to("cpu", copy=True)) for name, p in self.dense.items()
            },
            buffers=self._buffers.values(),
            from_weights=files,
            **self.tables.job_arguments(files, has_seed=launch.get("seed") is not None),
            **configuration,
            **arguments,
        )
        job = self.worker.job
        self._all_are_in_step = self.worker.is_sync
        is_given_weights = files is not None or launch.get("from_checkpoint") is not None
        own = None
        if not job.created and not is_given_weights:
            own = OwnWeights(self.dense, self._buffers.tensors())
        self.parameters = Parameters(self.dense, self.worker, launch.get("pull_dtype", "float32"))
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
        if own and earlier and not earlier.was_closed and earlier.is_where_it_left_off(step):
            self.put_back()
            self.tables.put_back()
        self._run = _runs.Run(self, self._model, launch)

    def send_with(self, send_changes: Callable[[], None]) -> None:
        """Has the method called before the job is saved, and edits sent when the process ends."""
        method = weakref.WeakMethod(send_changes)
        self.worker.job.before_saving = lambda: (send := method()) and send()
        _open_replicas.add(self)
        # Anew, to come before the end of the job, and of a local server that ranks share.
        atexit.unregister(_finish_all)
        atexit.register(_finish_all)

    def close(self, send_changes: Callable[[], None], keep_state: Callable[[], None]) -> None:
        if self.is_closed:
            return
        self._run.was_closed = True
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(setattr, self, "is_closed", True)
            afterwards.callback(self.worker.close)
            afterwards.callback(self.tables.leave)
            if self.worker.is_worth_a_last_read():
                afterwards.callback(keep_state)
                if self._keeps_any() and not (self._has_edits() and self.may_only_evaluate()):
                    send_changes()

    def digest(self) -> str:
        """Of the dense parameters, as the model has them."""
        return digest(self.dense)

    def pull(self) -> None:
        self.refuse_if_averaged("pull_weights()")
        self._pull_dense()
        self.tables.pull()

    def assign(self) -> None:
        self.refuse_if_averaged("assign_weights()")
        self.tables.send_edits(overwrite=True)
        self.worker.job.assign(self._staging.read(self.dense))
        self._buffers.forget_server()
        self._buffers.send_changes(self.worker.job)
        self._pull_dense()

    def send_edits(self, *, before_push: bool = False) -> None:
        """Lets the job have what the program has changed in the model."""
        if self._is_averaged or self.is_closed:
            return
        self.parameters.send(self._edits(before_push=before_push))
        self.tables.send_edits(before_push=before_push)
        if self._sends_buffers():
            self._buffers.send_changes(self.worker.job)

    def expect_weights(self, wanted: str | None) -> bool:
        """For an optimizer state that goes with the weights of this digest, or with any.

        Puts the model's own back if they are those, and returns whether it did.
        """
        own = self._own_weights
        if own and (self._prefers_own_weights if wanted is None else wanted == own.digest()):
            self.put_back()
            return True
        return False

    def put_back(self) -> None:
        if self._own_weights is not None:
            self._own_weights.put_back(self.parameters.edits(), self._buffers.tensors())
            self._own_weights = None

    def lacks_weights(self, wanted: str | None) -> bool:
        """Whether the model holds what the job gave it, which is neither its own nor `wanted`."""
        own = self._own_weights
        if own is None or wanted is None or own.written(self._edits()):
            return False
        return self.digest() not in (wanted, own.digest())

    def gradients(self) -> tuple[dict[str, Floats], dict[str, tuple[Ids, Floats]]]:
        dense = {name: grad for name, p in self.dense.items() if (grad := p.grad) is not None}
        for name in [name for name, gradient in dense.items() if gradient.is_sparse]:
            dense[name] = dense[name].to_dense()
            if self._model is None and not self._has_warned:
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
        **options: Any,
    ) -> PushResult:
        """Pulls the new weights too, so send edits first. Without any gradient it skips."""
        job = self.worker.job
        self._own_weights = None
        self.pushes += 1
        live = [name for name, p in self.dense.items() if p.requires_grad or name in dense]
        with self.parameters.receiving(live) as out:
            if dense or sparse:
                result = job.push_pull(dense, sparse, out=out, **options)
            else:
                result = job.skip(out=out)
        self.parameters.step = result.step
        self._run.count(result)
        self.tables.after_push(sparse, result)
        if result.applied and self.worker.is_sync:
            self._all_are_in_step = result.workers >= self.worker.world_size
        if result.steps_lost or result.pushes_lost:
            self._buffers.forget_server()
        return result

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        tensors = self.dense | self._buffers.tensors()
        kept = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        was_averaged, self._is_averaged = self._is_averaged, True
        try:
            for name, values in self.worker.job.pull(self.dense, average=True).items():
                load_into(self.dense[name], values)
            with self.tables.averaged():
                yield
        finally:
            self._is_averaged = was_averaged
            for name, tensor in tensors.items():
                tensor.detach().copy_(kept[name])

    def refuse_if_averaged(self, call: str) -> None:
        if self._is_averaged:
            raise FailedPreconditionError(f"{call} cannot be called inside averaged()")

    def finish(self) -> None:
        """For an optimizer that is not closed. One that never stepped was there to evaluate."""
        if self.pushes and not self.is_closed and self._keeps_any():
            self.worker.send_last_edits(self._has_edits, self.send_edits)

    def may_only_evaluate(self) -> bool:
        """Whether it has never stepped, in a job that others train."""
        return not self.pushes and self.worker.world_size == 1 and self.worker.has_company()

    def _keeps_any(self) -> bool:
        """False once the model has gone on in another job, or has given up its values."""
        if any(t.is_meta for t in (self.dense | self._buffers.tensors()).values()):
            return False
        return not self._run.taken or len(self._run.taken) < len(self.dense)

    def _has_edits(self) -> bool:
        has_buffers = self._sends_buffers() and self._buffers.has_changes()
        return has_buffers or self.tables.has_edits() or bool(self._edits())

    def _edits(self, *, before_push: bool = False) -> dict[str, Floats]:
        others = self.moving if before_push else self.moving | self._run.taken
        return self.parameters.edits([n for n in self.dense if n not in others] if others else None)

    def _sends_buffers(self) -> bool:
        """As under DistributedDataParallel they are rank 0's, while that is sure to be there."""
        return not (self.worker.job.rank and self._all_are_in_step)

    def _pull_dense(self) -> None:
        self._own_weights = None
        self.parameters.pull()
        self._buffers.add_new(self.worker.job)
        self._buffers.pull(self.worker.job)

    def _match(
        self, from_weights: object
    ) -> tuple[_model_weights.WeightFiles | None, dict[str, Tensor]]:
        """Also returns the tensors that the files have, but the optimizer was not given."""
        if from_weights is None:
            return None, {}
        buffers = self._buffers.tensors()
        names = _model_weights.ModelNames(
            {name: tuple(tensor.shape) for name, tensor in (self.dense | buffers).items()}
        )
        known = self.names() | {id(buffer): name for name, buffer in buffers.items()}
        outside = {}
        if self._model is not None:
            for name, parameter in self._model.named_parameters(remove_duplicate=False):
                if id(parameter) not in known and Table.of(parameter) is None:
                    known[id(parameter)], outside[name] = name, parameter
                names.aliases[name] = known.get(id(parameter), name)
            for name, buffer in self._model.named_buffers(remove_duplicate=False):
                names.aliases[name] = known.get(id(buffer), "")
        self.tables.describe(names)
        names.outside = {name: tuple(parameter.shape) for name, parameter in outside.items()}
        files = _model_weights.match(from_weights, names)
        return files, {name: outside[name] for name in files.outside}
