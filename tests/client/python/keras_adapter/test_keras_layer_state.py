"""Layers and loops that assign trained weights, and layers that compute from copies of theirs."""

import numpy as np
import pytest
from support.common import assert_matches, together

import paramd


def spectral(keras, models):
    keras.utils.set_random_seed(0)
    return models.classifier(middle=[keras.layers.SpectralNormalization(keras.layers.Dense(8))])


def assert_job_has_the_weights(optimizer, model):
    pulled, layer, name = optimizer.job.pull(), model.layers[1], "spectral_normalization"
    np.testing.assert_array_equal(pulled[f"{name}/dense/kernel"], layer.kernel)
    np.testing.assert_array_equal(pulled[f"{name}/vector_u"], layer.vector_u)


@pytest.mark.parametrize(
    ("options", "compiled_with"),
    [
        ({}, {}),
        ({"weight_decay": 0.1}, {"run_eagerly": True}),
        ({"gradient_accumulation_steps": 2}, {"steps_per_execution": 3}),
    ],
    ids=str,
)
def test_spectral_normalization_trains_as_in_keras(keras, models, remote, options, compiled_with):
    data, optimizer = models.digits(96), remote("Adam", 0.01, **options)
    local = models.fit(spectral(keras, models), keras.optimizers.Adam(0.01, **options), data, 8)
    model = models.fit(spectral(keras, models), optimizer, data, 8, compiled_with=compiled_with)
    models.assert_same_weights(model, local)
    assert optimizer.job.step == 12 // options.get("gradient_accumulation_steps", 1)
    assert_job_has_the_weights(optimizer, model)


def test_it_does_so_with_two_sync_workers(keras, models, remote):
    x, y = models.digits(30 * 16)
    local, *workers = (spectral(keras, models) for _ in range(3))
    # Keras rounds beta_2 to float32 in its bias correction, which this model would amplify.
    options = {"learning_rate": 0.01, "beta_2": 1 - 2**-10}
    optimizers = [remote("Adam", **options, rank=rank, world_size=2) for rank in range(2)]
    together(
        lambda: models.fit(workers[0], optimizers[0], (x[::2], y[::2]), 8),
        lambda: models.fit(workers[1], optimizers[1], (x[1::2], y[1::2]), 8),
    )
    models.fit(local, keras.optimizers.Adam(**options), (x, y), 16)
    for worker in workers:
        models.assert_same_weights(worker, local)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_any_layer_may_assign_its_weights_in_a_graph(keras, models, remote, is_scaled):
    def run(optimizer):
        if is_scaled:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        model = models.classifier(middle=[models.Rotating()])
        return models.fit(model, optimizer, models.digits(48), 8)

    models.assert_same_weights(run(remote("Adam", 0.01)), run(keras.optimizers.Adam(0.01)))


def test_async_workers_neither_undo_steps_nor_repeat_an_assignment(tf, models, remote, caplog):
    def worker():
        optimizer = remote("SGD", 1.0, mode={"type": "async", "max_staleness": 1})
        w = models.vector(8, 0)

        @tf.function
        def step():
            w.assign(tf.minimum(w, 1))
            optimizer.apply([tf.constant([0.0, 1.0])], [w])

        step.get_concrete_function()
        return optimizer, step

    (first, first_step), (second, second_step) = worker(), worker()
    first_step()
    second_step()
    assert first.job.pull()["w"].tolist() == [1, -2]

    first.job.assign({"w": np.float32([8, 0])})
    second.pull_weights()
    for _ in range(3):
        first_step()
    second_step()
    assert second.last_result.late
    assert "came too late" in caplog.text


@pytest.fixture
def data(models):
    x, y = models.digits(32)
    return x * 10 + np.random.default_rng(0).normal(50, size=x.shape).astype(np.float32), y


@pytest.fixture
def normalized(keras):
    """Makes a classifier whose first layer is adapted to those samples."""

    def make(samples, kind=keras.layers.Normalization, built=True):
        layer = kind()
        layer.adapt(samples)
        start = [keras.Input((64,))] if built else []
        initializer = keras.initializers.GlorotUniform(0)
        head = keras.layers.Dense(10, "softmax", kernel_initializer=initializer)
        return keras.Sequential([*start, layer, head])

    return make


def create_job(remote, model, **options):
    with remote("Adam", 0.01, **options) as optimizer:
        optimizer.build(model.trainable_weights)


@pytest.mark.parametrize(
    "case", ["plain", "unbuilt", "several steps a call", "loss scale", "own layer"]
)
def test_a_fit_that_joins_uses_the_jobs_statistics_from_its_first_batch(
    keras, models, remote, data, normalized, case
):
    x, kind = data[0], models.Centering if case == "own layer" else keras.layers.Normalization
    create_job(remote, normalized(x, kind))
    model, optimizer = normalized(x[:4], kind, built=case != "unbuilt"), remote("Adam", 0.01)
    if case == "loss scale":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    options = {"steps_per_execution": 2 if case == "several steps a call" else 1}
    models.fit(model, optimizer, data, 8, compiled_with=options)
    local = models.fit(normalized(x, kind), keras.optimizers.Adam(0.01), data, 8)
    models.assert_same_weights(model, local)
    assert_matches(model(x), local(x))


@pytest.mark.parametrize("is_own", [False, True])
def test_pulled_statistics_reach_what_keras_traced_before(
    keras, models, remote, data, normalized, caplog, is_own
):
    x, kind = data[0], models.Centering if is_own else keras.layers.Normalization
    first, model = normalized(x, kind), normalized(x[:4], kind)
    create_job(remote, first, use_ema=True)
    model.compile(remote("Adam", 0.01, use_ema=True), models.LOSS)
    model.predict_on_batch(x)
    model.test_on_batch(*data)
    model.optimizer.pull_weights()
    assert "now has the job's statistics" in caplog.text
    expected = first(x)
    assert_matches(model(x), expected)
    assert_matches(model.predict(x, verbose=0), expected)
    loss = np.mean(keras.losses.get(models.LOSS)(data[1], expected))
    assert_matches(model.evaluate(*data, verbose=0), loss)
    with model.optimizer.averaged():
        assert_matches(model.predict_on_batch(x), expected)


def test_a_later_pull_reaches_ones_own_graph_and_the_saved_model(
    tf, keras, models, remote, data, normalized, tmp_path
):
    x, optimizer = data[0], remote("Adam")
    model, expected = normalized(x[:4]), normalized(x)
    model.compile(optimizer, models.LOSS)
    optimizer.pull_weights()
    traced = tf.function(model)
    traced(x)
    mean, variance, _ = expected.layers[0].get_weights()
    optimizer.job.assign({"normalization/mean": mean, "normalization/variance": variance})
    optimizer.pull_weights()
    assert_matches(traced(x), expected(x))
    model.save(tmp_path / "model.keras")
    assert_matches(keras.saving.load_model(tmp_path / "model.keras")(x), expected(x))


def test_an_eager_gradient_of_other_statistics_is_dropped(models, remote, data, normalized, caplog):
    create_job(remote, normalized(data[0]))
    optimizer = remote("Adam", 0.01)
    models.tape_step(normalized(data[0][:4]), optimizer, *data)
    assert optimizer.job.step == 0
    assert "the first gradient was not of the job's weights" in caplog.text


def test_ones_own_graph_is_traced_again_or_else_refused(
    tf, keras, models, remote, data, normalized
):
    create_job(remote, normalized(data[0]))
    model, optimizer = normalized(data[0][:4]), remote("Adam", 0.01)
    step = tf.function(lambda trains: trains and models.tape_step(model, optimizer, *data))
    step(False)
    with pytest.raises(paramd.FailedPreconditionError, match=r"statistics.*pull_weights"):
        step(True)
    assert optimizer.job.step == 0

    model, optimizer, local = normalized(data[0][:4]), remote("Adam", 0.01), normalized(data[0])
    tf.function(lambda: models.tape_step(model, optimizer, *data))()
    models.tape_step(local, keras.optimizers.Adam(0.01), *data)
    models.assert_same_weights(model, local)
