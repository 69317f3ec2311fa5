"""What all of the optimizers share."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd import _core
from paramd._adapter.table_form import rounded_to
from paramd._arrays import Floats
from paramd.client import Client
from paramd.errors import FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.keras import _graphs, _loading, _loss_scale, _owners, _repeats, _tables
from paramd.keras._handle import refuse_dense_gradient, table_of
from paramd.keras._replica import Counter, Replica
from paramd.keras._rule import CLIPS, Builtin, Rule
from paramd.keras._run import Run
from paramd.keras._saved import CheckpointEntry
from paramd.keras._settings import Settings
from paramd.results import PushResult

_log = logging.getLogger("paramd")


def _dense(gradient: tf.Tensor | tf.IndexedSlices, variable: keras.Variable) -> tf.Tensor:
    """Keras's own rules move every row too, whether or not the batch had it."""
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(gradient.values, tf.float32)
        return tf.math.unsorted_segment_sum(values, gradient.indices, variable.shape[0])
    if isinstance(gradient, tf.SparseTensor):
        gradient = tf.sparse.to_dense(tf.sparse.reorder(gradient))
    return tf.cast(tf.convert_to_tensor(gradient), tf.float32)


def _joined(first: tf.IndexedSlices, second: tf.IndexedSlices) -> tf.IndexedSlices:
    values, ids = [first.values, second.values], [first.indices, second.indices]
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(ids, 0))


class Optimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Has a server apply a rule. The job is opened by `build`, or else by the first step.

    Beside Keras's arguments, such as `clipnorm`, `use_ema` and `gradient_accumulation_steps`, each
    of these optimizers takes:

    Args:
        address: HOST:PORT of any shard, a `Client` or a `LocalCluster`. The default is
            $PARAMD_ADDRESS, or else a local server that is started for the purpose.
        job: The job to create or resume. Without one, the optimizer gets a job of its own.
        schedule: A schedule for the server to follow, from `learning_rate` as its base.
        model: Gives names and non-trainable weights. By default it is found from the variables.
        base_lr: The job's `lr`, if `learning_rate` is a schedule of Keras's.
        options: `rank` and `world_size`, which default to $RANK and $WORLD_SIZE; `timeout`,
            `credentials` and `insecure`, as for `paramd.connect`; arguments of `Client.open_job`,
            of which `mode` defaults to sync if there are several ranks; and the rule's keys
            `average`, `max_decay` and `exclude_from_weight_decay`.
    """

    _TYPE: ClassVar[str]
    use_ema: bool
    gradient_accumulation_steps: int | None

    def __init__(self, learning_rate: Any, arguments: Mapping[str, Any], **options: Any) -> None:
        """`arguments` are the subclass's own, and become attributes."""
        settings = Settings.take_from(options, learning_rate)
        if settings.has_schedule and callable(learning_rate):
            raise InvalidArgumentError(
                "with schedule=, learning_rate is the base rate and must be a number; give the "
                "server's schedule or Keras's, not both"
            )
        super().__init__(learning_rate=learning_rate, **options)
        if self.use_ema and "average" in settings.rule_keys:
            raise InvalidArgumentError("give use_ema or average, not both")
        for name, value in arguments.items():
            setattr(self, name, value)
        self._argument_names = tuple(arguments)
        self._settings = settings
        self._run = Run(settings, Counter(self._iterations.value))
        self._opens_in_build = True
        own: Any = weakref.proxy(self)
        self._paramd_state = CheckpointEntry(
            functools.partial(_loading.save_apart, own), functools.partial(_loading.load_apart, own)
        )
        if settings.model is not None:
            settings.model.supports_jit = False

    @property
    def job(self) -> Job:
        """For checkpoints, metrics and the step."""
        return self._run.opened().job

    @property
    def client(self) -> Client:
        return self._run.opened().worker.client

    @property
    def variables(self) -> list[keras.Variable]:
        """The count, the rate, and a placeholder for the state, which shows if it is assigned."""
        has_state = self.built and self._rule().has_state
        return [*self._variables, *[self._run.counter.placeholder] * has_state]

    @property
    def last_result(self) -> PushResult | None:
        """Of the latest push."""
        return None if self._run.link is None else self._run.worker.last_result

    @property
    def learning_rate(self) -> Any:
        """Under the server's schedule, the rate of the last step, which cannot be assigned."""
        rate = super().learning_rate
        return tf.identity(rate.value) if self._settings.has_schedule else rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        if self._settings.has_schedule:
            raise FailedPreconditionError(
                "the server's schedule sets the rate, so it cannot be assigned; leave out "
                "schedule=, or change it with optimizer.job.configure"
            )
        keras.optimizers.Optimizer.learning_rate.fset(self, learning_rate)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Opens the job, and loads its weights into the variables."""
        callers = _owners.calling_optimizers()
        for caller, method in callers:
            if isinstance(caller, keras.optimizers.LossScaleOptimizer) and method == "build":
                _loss_scale.adapt(caller, self, lambda: self._step({}, {}))
        if self.built:
            return
        variables = list(variables)
        if self.use_ema and any(map(table_of, variables)):
            raise InvalidArgumentError(
                "use_ema moves the averages of all rows in every step, which a paramd embedding "
                "cannot do; give average='ema', and read them in optimizer.averaged()"
            )
        if self._settings.model is None:
            self._settings.model = _owners.model_of(self, variables)
        self._run.replica = replica = Replica(variables, self._settings.model)
        # Keras would make a variable for each average and each sum of gradients.
        kept = self.use_ema, self.gradient_accumulation_steps
        self.use_ema, self.gradient_accumulation_steps = False, None
        super().build(variables)
        self.use_ema, self.gradient_accumulation_steps = kept
        named = zip(replica.places, variables, strict=True)
        self._settings.exclude_from_weight_decay(
            (name for name, variable in named if not self._use_weight_decay(variable)),
            replica.places,
        )
        # Inside `apply` there is a gradient already, and the step must see whether it still holds.
        is_applying = any(method == "apply" for _, method in callers)
        # A state that was loaded already waits for the first step.
        is_free = self._opens_in_build and self._run.held is None
        if is_free and not is_applying and tf.executing_eagerly():
            self._open()

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[keras.Variable] | None = None
    ) -> None:
        """Pushes the gradients, and pulls the new weights into the variables."""
        if len(grads) == 0:
            return
        if not self.built:
            if trainable_variables is None:
                raise InvalidArgumentError("give apply the variables too, or call build first")
            self.build(trainable_variables)
        variables = list(trainable_variables or self._trainable_variables)
        if len(grads) != len(variables):
            raise InvalidArgumentError(
                f"there are {len(grads)} gradients for {len(variables)} variables"
            )
        self._check_variables_are_known(variables)
        gradients: dict[str, tf.Tensor] = {}
        slices: dict[str, tf.IndexedSlices] = {}
        rows: dict[str, tf.IndexedSlices] = {}
        for gradient, variable in zip(*self._filter_empty_gradients(grads, variables), strict=True):
            name = self._run.replica.places[self._get_variable_index(variable)]
            if name in self._run.replica.tables:
                if not isinstance(gradient, tf.IndexedSlices):
                    refuse_dense_gradient(name)
                rows[name] = _joined(rows[name], gradient) if name in rows else gradient
                continue
            if isinstance(gradient, tf.IndexedSlices) and name not in gradients:
                slices[name] = gradient
            else:
                slices.pop(name, None)
            dense = _dense(gradient, variable)
            gradients[name] = gradients[name] + dense if name in gradients else dense
        self._step(
            gradients, rows | (slices if slices and _repeats.matter_to(self._rule()) else {})
        )

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the weight averages into the model, and afterwards restores it."""
        run = self._run
        averages = run.read_averages()
        if run.has_stepped:
            run.send_edits()
        tables = _tables.lending(run.replica.tables, run.table_averages())
        kept = run.replica.exact(run.replica.trained)
        was_averaged, run.is_averaged = run.is_averaged, True
        try:
            run.replica.assign(averages)
            with tables:
                yield
        finally:
            run.is_averaged = was_averaged
            run.replica.assign(kept)

    def assign_weights(self) -> None:
        """Overwrites the job's weights with the model's, whatever other workers made of them."""
        self._run.refuse_if_averaged("assign_weights() cannot be called")
        self._build_from_model()
        self._notice_count()
        self._run.assign(self._rule(), int(self._iterations))
        self.pull_weights()

    def pull_weights(self) -> None:
        """Loads the job's present weights into the model. It opens the job if need be."""
        self._run.refuse_if_averaged("pull_weights() cannot be called")
        self._build_from_model()
        if self._run.link is None:
            self._notice_count()
        self._run.pull(self._rule(), int(self._iterations))
        self._show_progress()

    def close(self) -> None:
        """Leaves the job with the model's weights. Its steps no longer wait for this worker."""
        with tf.init_scope():
            self._run.close()

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """With `use_ema` the model ends `fit` on its averages."""
        if self._has_averages():
            self._run.end_on_averages()

    def save_own_variables(self, store: Any) -> None:
        saved = _loading.save(self)
        for index, variable in enumerate(self._variables):
            store[str(index)] = variable.numpy()
        if saved is not None:
            saved.write(store)

    def load_own_variables(self, store: Any) -> None:
        _loading.load_store(self, store)

    def set_weights(self, weights: Sequence[NDArray[Any]]) -> None:
        """Takes the values of the `variables` of Keras's optimizer of the same name."""
        _loading.set_weights(self, [np.asarray(weight) for weight in weights])

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[keras.Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        super().exclude_from_weight_decay(var_list, var_names)
        self._settings.undecayed_names = list(var_names or ())

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        config.update(self._arguments())
        config.update(self._settings.config())
        if self._settings.has_schedule:
            config["learning_rate"] = self._settings.base_lr
        if self._settings.undecayed_names:
            config["undecayed_names"] = list(self._settings.undecayed_names)
        return config

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> Self:
        """Such an optimizer needs no server until its first step."""
        arguments = dict(config)
        undecayed_names = arguments.pop("undecayed_names", None)
        optimizer: Self = super().from_config(arguments, custom_objects)
        optimizer.exclude_from_weight_decay(var_names=undecayed_names)
        optimizer._opens_in_build = False
        return optimizer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        # For SwapEMAWeights. A property would also be read, and ask the server, at every save.
        if name == "_model_variables_moving_average" and self._has_averages():
            return self._run.averages.as_variables(self._run.read_averages)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> dict[str, Any]:
        children: dict[str, Any] = super()._trackable_children(save_type, **options)
        if save_type == "savedmodel":  # It would hold the state as a constant that nothing reads.
            children.pop("_paramd_state", None)
        return children

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._argument_names}

    def _keys(self) -> dict[str, Any]:
        """The server's type and keys. It understands Keras's spellings."""
        return {"type": self._TYPE, "weight_decay": self.weight_decay or 0, **self._arguments()}

    def _builtin(self) -> Builtin | None:
        return None

    def _alternative_to(self, rule: Rule) -> Rule | None:
        return None

    def _rule(self) -> Rule:
        keys = self._keys() | self._settings.rule_keys
        keys["lr"] = self._settings.base_lr
        for clip in CLIPS:
            keys[clip] = getattr(self, clip) or 0
        if self.use_ema:
            keys["average"] = "ema"
            keys["ema_momentum"] = self.ema_momentum
            keys["ema_overwrite_frequency"] = self.ema_overwrite_frequency or 0
        rule = Rule(
            keys,
            self._builtin(),
            self._batches_per_step,
            self.loss_scale_factor or 1,
            self.ema_momentum if self.use_ema else None,
            keys.get("ema_overwrite_frequency", 0),
            self._settings.undecayed,
        )
        rule.alternative = self._alternative_to(rule)
        return rule

    @property
    def _batches_per_step(self) -> int:
        return int(self.gradient_accumulation_steps or 1)

    def _has_averages(self) -> bool:
        run = self._run
        is_open = run.link is not None and not run.is_closed
        return bool(self.use_ema and self.built and (is_open or run.held is not None))

    def _build_from_model(self) -> None:
        if self.built:
            return
        model = self._settings.model or _owners.model_of(self, [])
        if model is None or not model.trainable_weights:
            raise FailedPreconditionError(
                "the optimizer has no variables yet; build the model and compile it, or call "
                "optimizer.build(variables)"
            )
        self._opens_in_build = False
        self.build(model.trainable_weights)

    def _open(self) -> set[str]:
        """Returns the names of the weights and buffers that changed."""
        self._notice_count()
        loaded = self._run.open(self._rule(), int(self._iterations))
        self._show_progress()
        return loaded

    def _open_for(self, rows: _repeats.Slices) -> bool:
        """Returns whether a gradient with these rows is still of the model's weights."""
        replica = self._run.replica
        used = {name: replica.tables[name].read(ids) for name, (ids, _) in rows.items()}
        if not self._open().isdisjoint({*replica.trained, *replica.caches.names}):
            return False
        wire = self.job._pull_dtype
        return all(
            np.array_equal(rounded_to(wire, used[name]), replica.tables[name].read(ids))
            for name, (ids, _) in rows.items()
        )

    def _show_progress(self) -> None:
        rule = self._run.in_force(self._rule())
        self._run.counter.assign(self._run.count(rule))
        if self._settings.has_schedule:
            self._learning_rate.assign(self.job.learning_rate() / rule.rate_factor)

    def _notice_count(self) -> None:
        run, count = self._run, int(self._iterations)
        is_assigned = Counter.was_assigned(*run.counter.read())
        if is_assigned and (run.link is not None or run.held is not None):
            run.move_to(self._rule(), count)
            self._run.counter.assign(count)

    def _step(
        self, gradients: Mapping[str, tf.Tensor], slices: Mapping[str, tf.IndexedSlices]
    ) -> None:
        """Runs `_exchange`, or puts it into the graph that is being traced."""
        replica = self._run.replica
        if tf.distribute.has_strategy():
            raise FailedPreconditionError(
                "a paramd optimizer cannot run under a tf.distribute strategy; start one worker "
                "process for each device instead"
            )
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise FailedPreconditionError(
                "XLA cannot compile a call to a server; use jit_compile=False for the function "
                "that applies the gradients"
            )
        if not tf.executing_eagerly():
            self._prepare_graph()

        is_variable = not callable(self._learning_rate)
        rate = tf.cast(self._learning_rate.value, tf.float32) if is_variable else tf.zeros(())
        inputs = [replica.changes(), *self._run.counter.read(), rate, *gradients.values()]
        for one in slices.values():
            inputs += [one.indices, tf.cast(one.values, tf.float32)]
        names = list(gradients), list(slices)
        if tf.executing_eagerly():
            # Directly, so that errors keep their types.
            count, has_weights, *weights = self._exchange(*names, *(np.asarray(x) for x in inputs))
        else:
            types = [tf.int64, tf.bool] + [tf.float32] * len(replica.trained)
            # TensorFlow keeps the function for good, which must not keep a seat and a server.
            own: Any = weakref.proxy(self)
            exchange = functools.partial(Optimizer._exchange_unless_interrupted, own, *names)
            count, has_weights, *weights = tf.numpy_function(
                exchange, inputs, types, name="paramd_step"
            )

        def load() -> tf.Tensor:
            replica.mark(replica.buffers)
            done = replica.assign(dict(zip(replica.trained, weights, strict=True)), marks=True)
            with tf.control_dependencies(done):
                return tf.identity(count)

        # Assigned here and not by `_exchange`, so that the graph orders later reads after it.
        self._run.counter.assign(tf.cond(has_weights, load, lambda: count))

    def _prepare_graph(self) -> None:
        replica = self._run.replica
        # Nothing of the graph has run yet, so its first forward pass will see the job's weights.
        with tf.init_scope():
            if not self._run.must_open or not replica.has_values():
                return
            loaded = self._open()
        replica.caches.redo_trace(loaded)

    def _exchange_unless_interrupted(self, *inputs: Any) -> list[Any]:
        """Ctrl-C ends this step and those left in the graph, for the main thread to raise."""
        with _graphs.ended_by_ctrl_c():
            if self._run.link is None or not _core.is_ctrl_c_pending():
                return self._exchange(*inputs)
        return self._outputs(self._rule(), None)

    def _exchange(
        self,
        names: list[str],
        sliced: list[str],
        changes: NDArray[np.bool_],
        count: NDArray[np.int64],
        marked_count: NDArray[np.int64],
        placeholder: NDArray[np.int64],
        rate: Floats,
        *arrays: NDArray[Any],
    ) -> list[Any]:
        run, rule = self._run, self._rule()
        run.refuse_if_averaged("a step cannot be taken")
        if run.is_closed:
            raise FailedPreconditionError("the optimizer is closed")
        gradients = dict(zip(names, arrays, strict=False))
        parts = iter(arrays[len(names) :])
        slices = {name: (next(parts), next(parts)) for name in sliced}
        rows = {name: slices.pop(name) for name in sliced if name in run.replica.tables}
        changed = run.replica.changed(changes)
        if run.must_open:
            changed = []
            if not self._open_for(rows):
                gradients, slices, rows = {}, {}, {}
                _log.warning(
                    "paramd: the first gradient was not of the job's weights, and is dropped; "
                    "call optimizer.pull_weights() before the first forward pass"
                )
        elif Counter.was_assigned(count, marked_count, placeholder):
            run.move_to(rule, int(count))
        with run.stepping:
            weights = run.step(rule, gradients, slices, rows, changed, self._own_rate(rule, rate))
            run.counter.expected = run.count(rule)
        result = run.worker.last_result
        if self._settings.has_schedule and weights is not None and result and result.applied:
            self._learning_rate.assign(result.lr / run.in_force(rule).rate_factor)
        return self._outputs(rule, weights)

    def _outputs(self, rule: Rule, weights: Mapping[str, Floats] | None) -> list[Any]:
        """The count of batches, whether there are new weights, and those."""
        nothing, trained = np.empty(0, np.float32), self._run.replica.trained
        return [
            np.int64(self._run.count(rule)),
            np.bool_(weights is not None),
            *(nothing if weights is None else weights[name] for name in trained),
        ]

    def _own_rate(self, rule: Rule, assigned: Floats) -> float | None:
        """None leaves the rate to the server. Schedules are read here, outside any trace."""
        if self._settings.has_schedule:
            return None
        source = self._learning_rate
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            rate = source(tf.constant(self._run.count(rule), tf.int64))
        elif callable(source):
            rate = source()
        elif assigned == np.float32(self._settings.base_lr):
            return None
        else:
            rate = assigned
        return float(rate)
