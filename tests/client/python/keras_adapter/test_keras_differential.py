"""Random programs of users' habits, run with Keras's optimizer and with ours."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
from support.common import assert_matches

import paramd

SEEDS = 8
TABLE_SEEDS = 4
SOAK_SEEDS = 120
# How often each is drawn.
HABITS = {
    "step": 6,
    "fit": 2,
    "edit": 3,
    "save": 2,
    "load": 2,
    "load_into_new_model": 1,
    "replace_with_copy": 1,
    "freeze_and_compile": 1,
    "assign_rate": 1,
    "overflow": 1,
    "leave_one_out": 1,
}
# No name comes twice, since a copy's optimizer may outlive its test.
_job_numbers = itertools.count()


def random_optimizer(draw):
    # A wide epsilon: where a gradient nearly cancels, a narrow one amplifies float32 rounding.
    moments = {"beta_2": 0.875, "epsilon": 0.01}
    kind, options = draw.choice(
        [
            ("Adam", moments | {"amsgrad": draw.random() < 0.5}),
            ("AdamW", moments),
            ("Lamb", moments),
            ("Adagrad", {"epsilon": 0.01}),
            ("RMSprop", {"epsilon": 0.01, "momentum": 0.5, "centered": draw.random() < 0.5}),
            ("Ftrl", {"initial_accumulator_value": 0.001, "l2_regularization_strength": 0.1}),
            ("SGD", {"momentum": draw.choice([0.0, 0.75]), "nesterov": draw.random() < 0.5}),
        ]
    )
    options = options | draw.choice([{}, {"weight_decay": 0.25}])
    options |= draw.choice(
        [{}, {}, {"clipnorm": 0.3}, {"clipvalue": 0.1}, {"global_clipnorm": 0.5}]
    )
    options |= draw.choice([{}, {}, {"gradient_accumulation_steps": draw.choice([2, 3])}])
    ema = {"use_ema": True, "ema_momentum": 0.75}
    return kind, options | draw.choice([{}, {}, ema, ema | {"ema_overwrite_frequency": 3}])


class Program:
    """It draws the same whichever optimizers `make` gives."""

    random_optimizer = staticmethod(random_optimizer)

    def __init__(self, keras, models, seed, folder, make):
        self.keras, self.models, self.folder, self.make = keras, models, folder, make
        self.draw = draw = random.Random(seed)
        self.kind, self.options = self.random_optimizer(draw)
        self.has_schedule, self.is_scaled, self.is_traced, self.has_embedding, self.is_spectral = (
            draw.random() < 0.4 for _ in range(5)
        )
        self.habits = ["step", *draw.choices(list(HABITS), list(HABITS.values()), k=14), "step"]
        self.is_frozen = False
        self.files = []
        self.batch = 0
        self.model = self.new_model()

    def new_model(self):
        keras, layers = self.keras, self.keras.layers
        keras.utils.set_random_seed(self.draw.randrange(1000))
        start = [layers.Embedding(2, 1), layers.Flatten()] if self.has_embedding else []
        middle = layers.Dense(4, "tanh")
        stack = [
            layers.Dense(4, "tanh", kernel_constraint=keras.constraints.MaxNorm(1), name="first"),
            layers.SpectralNormalization(middle) if self.is_spectral else middle,
            layers.BatchNormalization(epsilon=0.1),
            self.models.Counting(),
            layers.Dense(10, "softmax"),
        ]
        return self.compiled(keras.Sequential([keras.Input((64,)), *start, *stack]))

    def compiled(self, model):
        model.get_layer("first").trainable = not self.is_frozen
        falling = self.keras.optimizers.schedules.CosineDecay(0.05, 20, alpha=0.1)
        optimizer = self.make(self.kind, falling if self.has_schedule else 0.05, **self.options)
        if self.is_scaled:
            optimizer = self.keras.optimizers.LossScaleOptimizer(optimizer, 16.0, 3)
        model.compile(optimizer, self.models.LOSS, run_eagerly=not self.is_traced)
        return model

    def step(self):
        self.batch += 1
        self.models.steps(self.model, self.batch - 1, self.batch)

    def fit(self):
        keras, data = self.keras, self.models.digits(16)
        choices = [
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: self.edit()),
            keras.callbacks.EarlyStopping(
                "loss", mode="max", patience=1, restore_best_weights=True
            ),
        ]
        if not self.has_schedule:
            choices.append(keras.callbacks.LearningRateScheduler(lambda epoch: 0.04 / (1 + epoch)))
        if "use_ema" in self.options:
            choices.append(keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
        callbacks = self.draw.sample(choices, self.draw.randrange(3))
        self.model.fit(*data, 8, epochs=2, callbacks=callbacks, shuffle=False, verbose=0)

    def edit(self):
        floats = [
            w for w in self.model.weights if w.dtype == "float32" and "variance" not in w.name
        ]
        weight = self.draw.choice(floats)
        change = self.draw.choice([np.negative, np.flip, lambda value: np.clip(value, -0.2, 0.2)])
        weight.assign(change(weight.numpy()))

    def save(self):
        # Keras's optimizer has no state to save until it is built.
        if not self.model.optimizer.built:
            self.step()
        self.files.append(self.folder / f"{len(self.files)}.weights.h5")
        self.model.save_weights(self.files[-1])

    def load(self):
        if self.files:
            self.model.load_weights(self.draw.choice(self.files))

    def load_into_new_model(self):
        self.model = self.new_model()
        if self.draw.random() < 0.7:
            self.model.optimizer.build(self.model.trainable_weights)
        self.load()

    def replace_with_copy(self):
        how = self.draw.choice(["file", "pickle", "deepcopy"])
        if how == "file":
            self.model.save(self.folder / "model.keras")
            self.model = self.keras.saving.load_model(self.folder / "model.keras")
        elif how == "pickle":
            self.model = pickle.loads(pickle.dumps(self.model))
        else:
            self.model = copy.deepcopy(self.model)

    def freeze_and_compile(self):
        self.is_frozen = not self.is_frozen
        self.compiled(self.model)

    def assign_rate(self):
        if not self.has_schedule:
            least = 0.03 if self.kind == "Ftrl" else 0.0  # Keras's divides by it.
            self.model.optimizer.learning_rate = self.draw.choice([least, 0.01, 0.08])

    def overflow(self):
        if self.is_scaled:
            self.apply([np.inf] * len(self.model.trainable_weights))

    def leave_one_out(self):
        values = [0.25] * len(self.model.trainable_weights)
        values[self.draw.randrange(len(values))] = None
        self.apply(values)

    def apply(self, values):
        weights = self.model.trainable_weights
        pairs = zip(weights, values, strict=True)
        gradients = [value and self.keras.ops.full(weight.shape, value) for weight, value in pairs]
        self.model.optimizer.apply(gradients, weights)


class TableProgram(Program):
    """Its model has a table that is called twice, and an embedding of Keras's beside it."""

    def __init__(self, keras, models, seed, folder, make, layer):
        self.layer = layer
        super().__init__(keras, models, seed, folder, make)

    @staticmethod
    def random_optimizer(draw):
        clips = [{}, {}, {"clipnorm": 0.05}, {"clipvalue": 0.002}, {"global_clipnorm": 0.1}]
        options = draw.choice(clips) | draw.choice([{}, {}, {"gradient_accumulation_steps": 2}])
        adagrad = {"initial_accumulator_value": 0.001}
        return draw.choice([("SGD", options), *[("Adagrad", options | adagrad)] * 2])

    def new_model(self):
        keras, layers = self.keras, self.keras.layers
        keras.utils.set_random_seed(self.draw.randrange(1000))
        images = keras.Input((64,))
        shades = layers.Rescaling(16)(images)
        table = self.layer(20, 2, self.draw.choice(["uniform", "he_normal"]), name="first")
        parts = [table(shades), table(layers.Rescaling(3)(images))]
        parts += [layers.Embedding(20, 1)(shades)] if self.has_embedding else []
        joined = layers.Flatten()(layers.Concatenate()(parts))
        return self.compiled(keras.Model(images, layers.Dense(10, "softmax")(joined)))

    def apply(self, values):
        tf, weights, gradients = self.models.tf, self.model.trainable_weights, []
        for weight, value in zip(weights, values, strict=True):
            if value and weight.name == "embeddings":
                rows = tf.fill((3, weight.shape[1]), value)
                gradients.append(
                    tf.IndexedSlices(rows, tf.constant([4, 19, 4]), tf.constant(weight.shape))
                )
            else:
                gradients.append(value and tf.fill(weight.shape, value))
        self.model.optimizer.apply(gradients, weights)


def run_both(theirs, ours):
    for index, habit in enumerate(ours.habits):
        print(index, habit)
        for program in (theirs, ours):
            getattr(program, habit)()
        assert int(ours.model.optimizer.iterations) == int(theirs.model.optimizer.iterations)
        for pair in zip(ours.model.get_weights(), theirs.model.get_weights(), strict=True):
            (assert_matches if pair[1].dtype == np.float32 else np.testing.assert_equal)(*pair)
    ours.edit()
    with getattr(ours.model.optimizer, "inner_optimizer", ours.model.optimizer) as optimizer:
        return optimizer.job.name


@pytest.fixture
def makers(keras, remote, tmp_path, first_seed):
    """For a seed, a folder and a maker of optimizers: Keras's, and then ours."""

    def local(kind, rate, **options):
        return getattr(keras.optimizers, kind)(rate, **options)

    def served(kind, rate, **options):
        job = f"j{next(_job_numbers)}" if next(numbers) % 3 else None
        return remote(kind, rate, job=job, **options)

    def for_seed(seed):
        print("seed", seed)
        for make in (local, served):
            (folder := tmp_path / f"{seed}-{make.__name__}").mkdir()
            yield folder, make

    numbers = itertools.count(first_seed)
    return for_seed


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:Skipping variable loading")
@pytest.mark.parametrize("first_seed", range(SEEDS))
def test_a_random_program_gives_the_result_of_keras(
    keras, models, makers, client, soak, first_seed
):
    for seed in range(first_seed, SOAK_SEEDS if soak else SEEDS, SEEDS):
        theirs, ours = (Program(keras, models, seed, *own) for own in makers(seed))
        with client.open_job(run_both(theirs, ours), role="observer") as job:
            models.assert_held(job.pull(), ours.model)


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:Skipping variable loading")
@pytest.mark.parametrize("first_seed", range(TABLE_SEEDS))
def test_a_random_program_with_a_table_gives_the_result_of_keras(
    keras, models, makers, client, soak, first_seed
):
    for seed in range(first_seed, SOAK_SEEDS if soak else TABLE_SEEDS, TABLE_SEEDS):
        pairs = zip(makers(seed), (keras.layers.Embedding, paramd.keras.Embedding), strict=True)
        theirs, ours = (TableProgram(keras, models, seed, *own, layer) for own, layer in pairs)
        with client.open_job(run_both(theirs, ours), role="observer") as job:
            rows = job.lookup("first/embeddings", np.arange(20))
            models.assert_held(job.pull() | {"table": rows}, ours.model)
