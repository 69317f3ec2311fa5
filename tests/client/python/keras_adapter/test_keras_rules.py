"""Each optimizer against Keras's own, or against the plain client, on the same gradients."""

import importlib
import shutil
import time

import numpy as np
import pytest
from support.common import ROOT, assert_matches, normal, together

import paramd

STEPS = 12
REGULARIZED = {
    "l1_regularization_strength": 3.0,
    "l2_regularization_strength": 0.5,
    "l2_shrinkage_regularization_strength": 0.1,
    "beta": 0.2,
}


def gradients(step):
    """The bias's are as small as epsilon, so that its place in the formula shows."""
    rng = np.random.default_rng(step)
    return [normal(rng, 3, 4), normal(rng, 4) * np.float32(1e-6)]


def start():
    rng = np.random.default_rng(100)
    return {"kernel": normal(rng, 3, 4) * 5, "bias": normal(rng, 4)}


def train(keras, optimizer, before_step=lambda optimizer, step: None):
    variables = [keras.Variable(value, name=name) for name, value in start().items()]
    for step in range(STEPS):
        before_step(optimizer, step)
        optimizer.apply([keras.ops.array(g) for g in gradients(step)], variables)
    optimizer.finalize_variable_values(variables)
    return np.concatenate([variable.numpy().ravel() for variable in variables])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {}),
        ("Adam", {"amsgrad": True, "beta_2": 0.5, "weight_decay": 0.1, "clipnorm": 1.0}),
        ("Adam", {"gradient_accumulation_steps": 3, "global_clipnorm": 1.0}),
        ("Adam", {"use_ema": True, "ema_momentum": 0.9, "ema_overwrite_frequency": 5}),
        ("AdamW", {"clipvalue": 0.5}),
        ("Adam", {"use_ema": True, "ema_momentum": 0.9, "gradient_accumulation_steps": 5}),
        ("Adam", {"use_ema": True, "ema_overwrite_frequency": 2, "gradient_accumulation_steps": 3}),
        ("Lamb", {}),
        ("Lamb", {"weight_decay": 0.5}),
        ("Adagrad", {"weight_decay": 0.5}),
        ("SGD", {"momentum": 1.0}),
        ("SGD", {"weight_decay": 0.1, "loss_scale_factor": 8.0, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        ("Adagrad", {}),
        ("Adagrad", {"initial_accumulator_value": 0.0}),
        ("RMSprop", {}),
        ("RMSprop", {"centered": True, "rho": 0.7, "weight_decay": 0.1}),
        ("RMSprop", {"momentum": 1.0, "gradient_accumulation_steps": 2}),
        ("Lion", {}),
        ("Lion", {"beta_1": 1.0, "beta_2": 0.5, "weight_decay": 0.5, "use_ema": True}),
        ("Ftrl", {}),
        ("Ftrl", {"weight_decay": 0.5, **REGULARIZED}),
        ("Ftrl", {"learning_rate_power": -0.8, "initial_accumulator_value": 0.0}),
        ("Ftrl", {"learning_rate_power": 0.0, "initial_accumulator_value": 0.0}),
    ],
    ids=str,
)
def test_it_gives_the_results_of_its_namesake(keras, remote, kind, options):
    expected = train(keras, getattr(keras.optimizers, kind)(0.05, **options))
    assert_matches(train(keras, remote(kind, 0.05, **options)), expected)


@pytest.mark.parametrize(
    ("kind", "options", "keys"),
    [
        ("Adan", {"weight_decay": 0.02}, {"type": "adan", "weight_decay": 0.02}),
        ("Adan", {"variant": "keras"}, {"type": "adan", "variant": "keras"}),
        ("AdaBound", {"amsbound": True}, {"type": "adabound", "amsbound": True}),
        ("QHM", {"momentum": 0.9}, {"type": "qhm", "momentum": 0.9}),
        ("RowwiseAdagrad", {}, {"type": "rowwise_adagrad"}),
    ],
    ids=str,
)
def test_the_others_are_the_servers_rules_with_their_defaults(
    keras, remote, client, kind, options, keys
):
    job = client.open_job("plain", optimizer={"lr": 0.05, **keys}, dense=start())
    for step in range(STEPS):
        job.push(dict(zip(start(), gradients(step), strict=True)))
    expected = np.concatenate([job.pull()[name].ravel() for name in start()])
    np.testing.assert_array_equal(train(keras, remote(kind, 0.05, **options)), expected)


@pytest.mark.parametrize(
    ("kind", "options", "keys"),
    [
        ("Ftrl", {"learning_rate_power": -0.3, **REGULARIZED}, None),
        ("Lion", {"beta_1": 0.7, "beta_2": 0.8}, {"betas": (0.7, 0.8)}),
    ],
    ids=str,
)
def test_the_classes_that_pytorch_lacks_give_the_results_of_keras(
    keras, client, kind, options, keys
):
    torch, served = map(importlib.import_module, ["torch", "paramd.torch"])
    model = torch.nn.ParameterDict({name: torch.tensor(w) for name, w in start().items()})
    keys = {"weight_decay": 0.5, "address": client, "job": "j", **(keys or options)}
    with getattr(served, kind)(model, 0.05, **keys) as optimizer:
        for step in range(STEPS):
            model["kernel"].grad, model["bias"].grad = map(torch.tensor, gradients(step))
            optimizer.step()
    expected = train(keras, getattr(keras.optimizers, kind)(0.05, weight_decay=0.5, **options))
    assert_matches(np.concatenate([model[name].detach().ravel() for name in start()]), expected)


@pytest.mark.parametrize("kind", ["RMSprop", "Lion", "Ftrl"])
def test_the_defaults_are_those_of_keras(keras, remote, kind):
    theirs = getattr(keras.optimizers, kind)(name="same").get_config()
    assert theirs.items() <= remote(kind, name="same").get_config().items()


def test_ftrl_passes_over_repeats_at_a_rate_of_zero(tf, keras, models, remote):
    def run(optimizer, rates):
        w = models.vector(1, 2)
        for rate in rates:
            optimizer.learning_rate = rate
            optimizer.apply(
                [tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]), tf.constant([2]))], [w]
            )
        return w.numpy()

    expected = run(keras.optimizers.Ftrl(), [0.5, 0.25])
    assert_matches(run(remote("Ftrl"), [0.0, 0.5, 0.0, 0.25]), expected)


def test_sync_ranks_give_them_too_when_rank_0_comes_last(keras, remote):
    def work(rank):
        optimizer = remote("Adam", 0.05, use_ema=True, rank=rank, world_size=2)
        return train(keras, optimizer, lambda *_: time.sleep(0.02 * (1 - rank)))

    expected = train(keras, keras.optimizers.Adam(0.05, use_ema=True))
    for result in together(lambda: work(0), lambda: work(1)):
        assert_matches(result, expected)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("decay", [None, 0.1])
def test_sgd_follows_a_changing_rate(keras, remote, nesterov, decay):
    def change(optimizer, step):
        optimizer.learning_rate = [0.0, 0.2, 0.01, 0.05][step % 4]

    options = {"momentum": 0.9, "nesterov": nesterov, "weight_decay": decay}
    expected = train(keras, keras.optimizers.SGD(0.05, **options), change)
    assert_matches(train(keras, remote("SGD", 0.05, **options), change), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {}),
        ("AdamW", {"amsgrad": True, "weight_decay": 0.1, "use_ema": True, "ema_momentum": 0.5}),
        ("Adam", {"clipvalue": 0.5}),
        ("Adam", {"global_clipnorm": 1.0}),
        ("Lamb", {"clipnorm": 1.0}),
        ("Lamb", {"weight_decay": 0.5}),
        ("Adagrad", {"clipvalue": 0.5, "initial_accumulator_value": 0.0}),
        ("SGD", {"momentum": 0.9, "clipvalue": 0.5}),
        ("Adagrad", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"clipnorm": 1.0}),
        ("RMSprop", {"clipvalue": 0.5}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Lion", {"clipvalue": 0.5}),
        ("Ftrl", {}),
        ("Ftrl", {"learning_rate_power": -0.3, "weight_decay": 0.5, **REGULARIZED}),
    ],
    ids=str,
)
def test_slices_give_them_too_whether_or_not_ids_repeat(tf, keras, remote, kind, options):
    def run(optimizer):
        variables = [keras.Variable(value, name=name) for name, value in start().items()]
        for step in range(STEPS):
            rows = tf.constant([step % 3, 1])
            values, bias = map(tf.constant, gradients(step))
            slices = tf.IndexedSlices(values[:2], rows, tf.constant([3, 4]))
            optimizer.apply([slices, bias], variables)
            if step == 4:
                variables[0].assign(-variables[0])
        optimizer.finalize_variable_values(variables)
        return np.concatenate([variable.numpy().ravel() for variable in variables])

    expected = run(getattr(keras.optimizers, kind)(0.05, **options))
    assert_matches(run(remote(kind, 0.05, **options)), expected)


def test_repeats_alone_and_beside_an_evaluator_give_them_too(tf, keras, remote):
    def run(optimizer, after_first_step=lambda: None):
        # Of several blocks, and for more steps than lie between two flushes.
        table, rng = (
            keras.Variable(np.ones((1100, 64), np.float32), name="t"),
            np.random.default_rng(0),
        )
        for step in range(18):
            ids = np.append(rng.integers(0, 1100, 200), [1099, 1099])
            slices = tf.IndexedSlices(
                tf.constant(normal(rng, 202, 64)), ids, tf.constant([1100, 64])
            )
            optimizer.apply([slices], [table])
            if step == 0:
                after_first_step()
        return table.numpy()

    def evaluate():
        remote("Adam", 0.05).build([keras.Variable(np.zeros((1100, 64), np.float32), name="t")])

    assert_matches(run(remote("Adam", 0.05), evaluate), run(keras.optimizers.Adam(0.05)))


def test_a_nan_among_repeats_leaves_the_job_as_it_was(tf, models, remote):
    optimizer = remote("Adam")
    slices = tf.IndexedSlices(tf.constant([1, np.nan]), tf.constant([0, 0]))
    with pytest.raises(paramd.InvalidArgumentError, match="'table'"):
        optimizer.apply([slices, tf.ones(1)], [models.vector(0, name="table"), models.vector(0)])
    assert optimizer.job.step == 0


def test_a_job_is_still_clipped_after_a_worker_clipped_repeats_itself(tf, models, remote):
    w = models.vector(0)
    with remote("SGD", 1.0, global_clipnorm=5.0) as first:
        first.apply([tf.IndexedSlices(tf.constant([6.0, 8.0]), tf.constant([0, 0]))], [w])
    remote("SGD", 1.0, global_clipnorm=5.0).apply([tf.constant([100.0])], [w])
    assert_matches(w.numpy(), [-7 - 5])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 5}),
        ("Lamb", {"gradient_accumulation_steps": 2}),
    ],
    ids=str,
)
def test_a_variable_may_miss_steps_and_the_count_may_be_assigned(keras, remote, kind, options):
    def run(optimizer):
        variables = [keras.Variable(value, name=name) for name, value in start().items()]
        for step in range(STEPS):
            kernel, bias = map(keras.ops.array, gradients(step))
            optimizer.apply([None if step in (2, 3, 5) else kernel, bias], variables)
            if step == 7:
                optimizer._iterations.assign(2)
        optimizer.finalize_variable_values(variables)
        return [*variables[0].numpy().ravel(), int(optimizer.iterations)]

    expected = run(getattr(keras.optimizers, kind)(0.05, **options))
    assert_matches(run(remote(kind, 0.05, **options)), expected)


@pytest.mark.parametrize(
    ("kind", "options", "keys"),
    [
        ("Lamb", {}, {"type": "lamb", "eps": 1e-7, "max_weight_norm": 1e30}),
        ("SGD", {"momentum": 0.5}, {"type": "sgd", "momentum": 0.5}),
        (
            "SGD",
            {"momentum": 0.5, "weight_decay": 0.2},
            {"type": "qhm", "lr": 0.1, "momentum": 0.5, "nu": 1}
            | {"weight_decay": 0.1, "weight_decay_type": "direct"},
        ),
    ],
    ids=str,
)
def test_a_job_that_began_with_the_servers_own_rule_goes_on(
    keras, remote, client, kind, options, keys
):
    with client.open_job("j", optimizer={"lr": 0.05, **keys}, dense=start()) as job:
        for step in range(STEPS // 2):
            job.push(dict(zip(start(), gradients(step), strict=True)))
    optimizer = remote(kind, 0.05, **options)
    variables = [keras.Variable(value, name=name) for name, value in start().items()]
    optimizer.build(variables)
    for step in range(STEPS // 2, STEPS):
        optimizer.apply(gradients(step))
    expected = train(keras, getattr(keras.optimizers, kind)(0.05, **options))
    assert_matches(np.concatenate([v.numpy().ravel() for v in variables]), expected)


def test_a_job_from_before_a_key_existed_is_joined_with_its_first_configuration(stored, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/evicting-format-1", tmp_path / "data")
    assert "eps_hat" not in (tmp_path / "data/jobs/j/job.json").read_text()
    _, client = stored(2)
    job = client.open_job("j")
    first = job.describe().config
    job.configure(optimizer={"eps_hat": True}, group="default")
    assert not client.open_job("j", config=first).created


@pytest.mark.parametrize("by", ["variable", "name"])
def test_variables_are_excluded_from_decay(models, remote, by):
    kernel, bias = models.vector(1, name="a.kernel"), models.vector(1, name="a+bias (1)")
    optimizer = remote("SGD", 0.5, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(*([[bias]] if by == "variable" else [None, ["bias"]]))
    optimizer.apply([np.zeros(1), np.zeros(1)], [kernel, bias])
    assert [kernel.numpy(), bias.numpy()] == [0.75, 1]


@pytest.mark.parametrize("accumulation", [None, 2])
def test_a_keras_schedule_sets_each_steps_rate(keras, remote, accumulation):
    rates = keras.optimizers.schedules.CosineDecay(0.0, 8, warmup_target=0.1, warmup_steps=3)
    options = {"learning_rate": rates, "gradient_accumulation_steps": accumulation}
    optimizer = remote("AdamW", **options)
    assert_matches(train(keras, optimizer), train(keras, keras.optimizers.AdamW(**options)))
    assert int(optimizer.iterations) == optimizer.job.step == STEPS // (accumulation or 1)


def test_assigned_attributes_take_effect(keras, remote):
    def change(optimizer, step):
        if step == 4:
            optimizer.learning_rate, optimizer.weight_decay, optimizer.clipnorm = 0.2, 0.3, 0.5
        if step == 8:
            optimizer.learning_rate.assign(0.05)
            optimizer.weight_decay = optimizer.clipnorm = None

    expected = train(keras, keras.optimizers.Adam(0.05), change)
    assert_matches(train(keras, remote("Adam", 0.05), change), expected)


def test_the_servers_schedule_shows_in_the_rate_and_cannot_be_overridden(keras, models, remote):
    halving = {"type": "exponential", "gamma": 0.5}
    optimizer, w = remote("SGD", 1.0, schedule=halving), models.vector(0)
    for _ in range(3):
        optimizer.apply([np.ones(1)], [w])
    assert (w.numpy(), float(optimizer.learning_rate)) == (-1.75, 0.25)
    assert optimizer.get_config()["learning_rate"] == 1
    with pytest.raises(paramd.FailedPreconditionError, match="schedule sets the rate"):
        optimizer.learning_rate = 0.1
    with pytest.raises(paramd.InvalidArgumentError, match="not both"):
        remote("SGD", keras.optimizers.schedules.CosineDecay(0.1, 5), schedule=halving)


def test_a_recovery_takes_the_count_back_but_not_an_assigned_attribute(models, remote, stored):
    cluster, client = stored(1)
    optimizer, w = remote("SGD", 1.0, address=client, durability="checkpoint"), models.vector(0)
    optimizer.apply([np.ones(1)], [w])
    optimizer.job.checkpoint()
    optimizer.clipvalue = 0.25
    for _ in range(3):
        optimizer.apply([np.ones(1)], [w])
    cluster.restart()
    optimizer.apply([np.zeros(1)], [w])
    assert (optimizer.last_result.steps_lost, w.numpy()) == (3, -1)
    optimizer.apply([np.ones(1)], [w])
    assert w.numpy() == -1.25
    assert int(optimizer.iterations) == optimizer.job.step < 4
    optimizer.close()


def test_a_constraint_holds_on_the_server_too(keras, models, remote):
    optimizer, w = remote("SGD", 1.0), models.vector(1, 1, constraint=keras.constraints.NonNeg())
    optimizer.apply([np.array([3.0, 0.5])], [w])
    assert w.numpy().tolist() == optimizer.job.pull()["w"].tolist() == [0, 0.5]
    optimizer.apply([np.array([-1.0, 0.0])], [w])
    assert w.numpy().tolist() == [1, 0.5]


def test_plain_variables_of_any_float_type_and_missing_gradients(tf, remote):
    scalar, half = tf.Variable(1.0, dtype=tf.float64), tf.Variable([1, 2], dtype=tf.bfloat16)
    unused, empty = tf.Variable([5.0]), tf.Variable(tf.zeros((0, 3)))
    optimizer = remote("SGD", 0.5)
    gradients = [tf.ones_like(scalar), tf.ones_like(half), None, tf.zeros((0, 3))]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        tf.function(optimizer.apply)(gradients, [scalar, half, unused, empty])
    assert [float(scalar), half.numpy().tolist(), float(unused[0])] == [0.5, [0.5, 1.5], 5]


def test_averaged_lends_the_averages_and_takes_no_step(models, remote):
    optimizer, w = remote("SGD", 1.0, use_ema=True, ema_momentum=0.5), models.vector(0)
    for _ in range(2):
        optimizer.apply([np.ones(1)], [w])
    with optimizer.averaged():
        assert w.numpy() == -1.5
        with pytest.raises(paramd.FailedPreconditionError, match="inside averaged"):
            optimizer.apply([np.ones(1)], [w])
    optimizer.apply([np.ones(1)], [w])
    assert w.numpy() == -3


def test_bad_arguments_are_refused_by_name(tf, models, remote):
    with pytest.raises(ValueError, match="beta_9"):
        remote("Adan", beta_9=0.5)
    with pytest.raises(paramd.InvalidArgumentError, match=r"connect\(\.\.\., token=\.\.\.\)$"):
        remote("Adan", token="a-secret")
    with pytest.raises(paramd.InvalidArgumentError, match="beta"):
        remote("Adan", beta_1=2).build([models.vector(0)])
    with pytest.raises(paramd.InvalidArgumentError, match="float8"):
        remote("Adan").build([models.vector(0, overwrite_with_gradient=True)])
    with pytest.raises(paramd.FailedPreconditionError, match="pull_weights"):
        _ = remote("Adan").job
    with pytest.raises(paramd.FailedPreconditionError, match="no variables yet"):
        remote("Adan").pull_weights()
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    with strategy.scope(), pytest.raises(paramd.FailedPreconditionError, match=r"tf\.distribute"):
        remote("Adan").apply([np.ones(1)], [models.vector(0)])
