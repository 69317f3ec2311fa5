"""What all of the optimizers share."""

import contextlib
import functools
import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd import _core
from paramd._arrays import Floats
from paramd.client import Client
from paramd.errors import ConfigWarning, Error, FailedPreconditionError, InvalidArgumentError
from paramd.job import Job
from paramd.keras import _graphs, _owners
from paramd.keras._link import Link
from paramd.keras._replica import Replica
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


class Optimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Has a server apply a rule. The job is opened by `build`, or else by the first step.

    Beside Keras's arguments, such as `clipnorm`, `use_ema` and `gradient_accumulation_steps`, each
    of these optimizers takes:

    Args:
        address: HOST:PORT of any shard, a `Client` or a `LocalCluster`. The default is
            $PARAMD_ADDRESS, or else a local server that is started for the purpose.
        job: The job to create or resume.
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
        self._replica: Replica | None = None
        self._link: Link | None = None
        self._opens_in_build = True
        self._is_averaged = False
        self._local_averages = _LocalAverages()
        if settings.model is not None:
            settings.model.supports_jit = False

    @property
    def job(self) -> Job:
        """For checkpoints, metrics and the step."""
        return self._opened().job

    @property
    def client(self) -> Client:
        return self._opened().worker.client

    @property
    def last_result(self) -> PushResult | None:
        """Of the latest push."""
        return None if self._link is None else self._link.last_result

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
                self._skip_overflows_of(caller)
        if self.built:
            return
        variables = list(variables)
        if self._settings.model is None:
            self._settings.model = _owners.model_of(self, variables)
        self._replica = replica = Replica(variables, self._settings.model)
        # Keras would make a variable for each average and each sum of gradients.
        kept = self.use_ema, self.gradient_accumulation_steps
        self.use_ema, self.gradient_accumulation_steps = False, None
        super().build(variables)
        self.use_ema, self.gradient_accumulation_steps = kept
        self._settings.exclude_from_weight_decay(
            name
            for name, variable in zip(replica.trained, variables, strict=True)
            if not self._use_weight_decay(variable)
        )
        # Inside `apply` there is a gradient already, and the step must see whether it still holds.
        is_applying = any(method == "apply" for _, method in callers)
        if self._opens_in_build and not is_applying and tf.executing_eagerly():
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
        for gradient, variable in zip(*self._filter_empty_gradients(grads, variables), strict=True):
            name = self._built_replica().trained[self._get_variable_index(variable)]
            dense = _dense(gradient, variable)
            gradients[name] = gradients[name] + dense if name in gradients else dense
        self._step(gradients)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the server's weight averages into the model, and afterwards restores it."""
        link, replica = self._opened(), self._built_replica()
        kept = replica.read(replica.trained)
        was_averaged, self._is_averaged = self._is_averaged, True
        try:
            replica.assign(link.averages())
            yield
        finally:
            self._is_averaged = was_averaged
            replica.assign(kept)

    def assign_weights(self) -> None:
        """Overwrites the job's weights with the model's, as after `load_weights`."""
        self._build_from_model()
        (self._link or self._connect()).assign()
        self._pull()

    def pull_weights(self) -> None:
        """Loads the job's present weights into the model. It opens the job if need be."""
        self._build_from_model()
        self._open() if self._link is None else self._pull()

    def close(self) -> None:
        """Leaves the job, so that its steps no longer wait for this worker."""
        if self._link is not None:
            self._link.worker.close()

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """With `use_ema` the model ends `fit` on its averages. The job keeps both."""
        if self.use_ema and self._link is not None:
            self._link.end_on_averages()

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[keras.Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        super().exclude_from_weight_decay(var_list, var_names)
        self._settings.undecayed_names = list(var_names or ())

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        config.update({name: getattr(self, name) for name in self._argument_names})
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
        if name == "_model_variables_moving_average" and self._link is not None and self.use_ema:
            return self._local_averages.get(self._link)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _rule(self) -> dict[str, Any]:
        """The server's type and keys. It understands Keras's spellings."""
        arguments = {name: getattr(self, name) for name in self._argument_names}
        return {"type": self._TYPE, "weight_decay": self.weight_decay or 0, **arguments}

    def _step_keys(self, update: int) -> dict[str, float]:
        """The keys that give Keras's result only if they change with the update's number."""
        # Keras's average starts at the weights after the first update, the server's before it.
        return {"ema_momentum": self.ema_momentum if update > 1 else 0} if self.use_ema else {}

    def _rate_factor(self) -> float:
        """The server's rate over Keras's."""
        return 1.0

    def _keys(self) -> dict[str, Any]:
        keys = self._rule() | self._settings.rule_keys
        keys["lr"] = self._settings.base_lr * self._rate_factor()
        for clip in ("clipnorm", "clipvalue", "global_clipnorm"):
            keys[clip] = getattr(self, clip) or 0
        if self.use_ema:
            keys["average"] = "ema"
            keys["ema_momentum"] = self.ema_momentum
            keys["ema_overwrite_frequency"] = self.ema_overwrite_frequency or 0
        return keys

    @property
    def _batches_per_step(self) -> int:
        return int(self.gradient_accumulation_steps or 1)

    def _built_replica(self) -> Replica:
        assert self._replica is not None
        return self._replica

    def _opened(self) -> Link:
        if self._link is None:
            raise FailedPreconditionError(
                "the job is not open before the first step; optimizer.pull_weights() opens it"
            )
        return self._link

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

    def _connect(self) -> Link:
        start_step = int(self._iterations) // self._batches_per_step
        self._link = Link(self._built_replica(), self._keys(), self._settings.launch, start_step)
        return self._link

    def _open(self) -> set[str]:
        self._connect()
        return self._pull()

    def _pull(self) -> set[str]:
        """Returns the names of the weights and buffers that changed."""
        link = self._opened()
        loaded = link.pull()
        self._iterations.assign(self._count_of_batches())
        if self._settings.has_schedule:
            self._learning_rate.assign(link.job.learning_rate() / self._rate_factor())
        return loaded

    def _count_of_batches(self) -> int:
        link = self._opened()
        return link.step * self._batches_per_step + link.batches

    def _skip_overflows_of(self, wrapper: keras.optimizers.LossScaleOptimizer) -> None:
        """It does not call its inner optimizer after an overflow, for which peers would wait."""
        lower_scale = wrapper._stateful_handle_non_finite_grads
        if getattr(lower_scale, "optimizer", None) is self:  # It is being built again.
            return

        def skip_and_lower_scale() -> None:
            self._step({})
            lower_scale()

        skip_and_lower_scale.optimizer = self  # type: ignore[attr-defined]
        wrapper._stateful_handle_non_finite_grads = skip_and_lower_scale

    def _step(self, gradients: Mapping[str, tf.Tensor]) -> None:
        """Runs `_exchange`, or puts it into the graph that is being traced."""
        replica = self._built_replica()
        if tf.distribute.has_strategy():
            raise FailedPreconditionError(
                "a paramd optimizer cannot run under a tf.distribute strategy; start one worker "
                "process for each device instead"
            )
        if tf.__internal__.get_enclosing_xla_context() is not None:
            self._leave_xla()
            return
        if not tf.executing_eagerly():
            self._prepare_graph()

        is_variable = not callable(self._learning_rate)
        rate = tf.cast(self._learning_rate.value, tf.float32) if is_variable else tf.zeros(())
        inputs = [replica.changes(), rate, *gradients.values()]
        exchange = functools.partial(self._exchange, list(gradients))
        if tf.executing_eagerly():
            # Directly, so that errors keep their types.
            batches, has_weights, *weights = exchange(*(np.asarray(x) for x in inputs))
        else:
            types = [tf.int64, tf.bool] + [tf.float32] * len(replica.trained)
            batches, has_weights, *weights = tf.numpy_function(
                functools.partial(self._unless_interrupted, exchange),
                inputs,
                types,
                name="paramd_step",
            )

        def load() -> None:
            replica.assign(dict(zip(replica.trained, weights, strict=True)))
            replica.mark()

        # Assigned here and not by `_exchange`, so that the graph orders later reads after it.
        with _graphs.own_writes():
            tf.cond(tf.reshape(has_weights, ()), load, lambda: None)
        self._iterations.assign(tf.reshape(batches, ()))

    def _prepare_graph(self) -> None:
        replica = self._built_replica()
        with tf.init_scope():
            if self._link is None and not replica.has_values():
                return
        replica.find_rewritten()
        if self._link is None:
            # Nothing of the graph has run yet, so its first forward pass will see these weights.
            with tf.init_scope():
                loaded = self._open()
            replica.caches.redo_trace(loaded)

    def _unless_interrupted(self, exchange: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
        """Ctrl-C ends this step and those left in the graph, so that the main thread can raise it.

        They end without an error, which TensorFlow would raise in place of KeyboardInterrupt.
        """
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _core.heed_ctrl_c()
        try:
            if self._link is None or not _core.is_ctrl_c_pending():
                return exchange(*inputs)
        except Error:
            if self._link is None or not _core.is_ctrl_c_pending():
                raise
        finally:
            _core.ignore_ctrl_c()
        return self._outputs(None)

    def _exchange(
        self, names: list[str], changes: NDArray[np.bool_], rate: Floats, *arrays: Floats
    ) -> list[Any]:
        if self._is_averaged:
            raise FailedPreconditionError("a step cannot be taken inside averaged()")
        replica = self._built_replica()
        changed = {
            name
            for name, flag in zip(replica.trained + replica.buffers, changes, strict=True)
            if flag
        }
        if self._link is not None:
            is_foreign = self._link.has_own_weights(changed)
        else:
            changed = set()
            if is_foreign := not self._open().isdisjoint({*replica.trained, *replica.caches.names}):
                _log.warning(
                    "paramd: the first gradient was not of the job's weights, and is dropped; "
                    "call optimizer.pull_weights() before the first forward pass"
                )
        link = self._opened()
        own_rate = self._own_rate(rate)
        link.add({} if is_foreign else dict(zip(names, arrays, strict=True)))
        weights = None
        if link.batches >= self._batches_per_step:
            link.configure(self._keys(), self._step_keys(link.next_update))
            weights = link.push(
                own_rate, self.loss_scale_factor or 1, None if is_foreign else changed
            )
            if self._settings.has_schedule and link.last_result and link.last_result.applied:
                self._learning_rate.assign(link.last_result.lr / self._rate_factor())
        if is_foreign:
            weights = link.restore()
        return self._outputs(weights)

    def _outputs(self, weights: Mapping[str, Floats] | None) -> list[Any]:
        """The count of batches, whether there are new weights, and those."""
        nothing, trained = np.empty(0, np.float32), self._built_replica().trained
        return [
            np.int64(self._count_of_batches()),
            np.bool_(weights is not None),
            *(nothing if weights is None else weights[name] for name in trained),
        ]

    def _own_rate(self, assigned: Floats) -> float | None:
        """None leaves the rate to the server. Schedules are read here, outside any trace."""
        if self._settings.has_schedule:
            return None
        source = self._learning_rate
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            rate = source(tf.constant(self._count_of_batches(), tf.int64))
        elif callable(source):
            rate = source()
        elif assigned == np.float32(self._settings.base_lr):
            return None
        else:
            rate = assigned
        return float(rate) * self._rate_factor()

    def _leave_xla(self) -> None:
        """Keras turns XLA on by itself where there is a GPU. The trace under way takes no step."""
        model = self._settings.model
        if model is None or not _owners.is_fitting(model):
            raise FailedPreconditionError(
                "XLA cannot compile a call to a server; use jit_compile=False for the function "
                "that applies the gradients"
            )
        if model.jit_compile:
            warnings.warn(
                "XLA cannot compile a call to a server, so it is turned off, and the first batch "
                "is not applied; compile the model with jit_compile=False",
                ConfigWarning,
                stacklevel=2,
            )
            model.jit_compile = False
            model.make_train_function(force=True)


class _LocalAverages:
    """The server's averages in variables, which a caller may swap with the model's and back."""

    def __init__(self) -> None:
        self._variables: list[tf.Variable] = []
        self._step: int | None = None

    def get(self, link: Link) -> list[tf.Variable]:
        if self._step != link.step:
            self._variables = [tf.Variable(value) for value in link.averages().values()]
            self._step = link.step
        return self._variables
