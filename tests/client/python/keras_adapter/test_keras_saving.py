"""Saving, loading and resuming."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.common import ROOT, together

import paramd

FALLING = {"type": "cosine_decay", "decay_steps": 12}
RESUME = """
import sys, keras, keras_models, paramd.keras
model = keras.saving.load_model(sys.argv[1])
keras_models.steps(model, 5, 10)
model.optimizer.close()
model.save_weights(sys.argv[2])
"""


@pytest.fixture
def compiled(keras, models):
    def make(optimizer, seed=0, *, is_built=True, is_scaled=False):
        model = models.classifier(seed, 4, [keras.layers.BatchNormalization()])
        if is_scaled:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=3)
        model.compile(optimizer, models.LOSS)
        if is_built:
            optimizer.build(model.trainable_weights)
        return model

    return make


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weights.h5"


def test_a_new_process_and_server_go_on_with_the_same_bits(models, compiled, tmp_path, path):
    def trained(steps):
        with paramd.keras.Adam(0.01, schedule=FALLING, use_ema=True) as optimizer:
            return models.steps(compiled(optimizer), 0, steps)

    trained(5).save(tmp_path / "model.keras")
    command = [sys.executable, "-c", RESUME, tmp_path / "model.keras", path]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    resumed = models.classifier(1, 4, [models.layers.BatchNormalization()])
    resumed.load_weights(path)
    models.assert_same_bits(resumed, trained(10).get_weights())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {"amsgrad": True, "is_scaled": True}),
        ("Lamb", {"use_ema": True, "ema_overwrite_frequency": 2, "gradient_accumulation_steps": 2}),
        ("SGD", {"momentum": 0.9, "schedule": FALLING}),
        ("SGD", {"schedule": FALLING}),
        ("Adagrad", {}),
        ("Adan", {"average": "thinc"}),
        ("RowwiseAdagrad", {}),
    ],
    ids=str,
)
def test_a_file_rolls_its_job_back_or_starts_another(models, remote, compiled, path, kind, options):
    keys = {key: value for key, value in options.items() if key != "is_scaled"}
    is_scaled = "is_scaled" in options
    model = compiled(remote(kind, 0.01, **keys), is_scaled=is_scaled)
    models.steps(model, 0, 5).save_weights(path)
    expected = models.steps(model, 5, 10).get_weights()
    count = int(model.optimizer.iterations)
    for target in (model, compiled(remote(kind, 0.01, job="k", **keys), 1, is_scaled=is_scaled)):
        target.load_weights(path)
        models.assert_same_bits(models.steps(target, 5, 10), expected)
        assert int(target.optimizer.iterations) == count


def test_a_plateau_schedule_keeps_its_state(models, remote, compiled, path):
    plateau = {"type": "plateau", "factor": 0.5, "patience": 1}
    model, other = (compiled(remote("SGD", 1.0, job=job, schedule=plateau)) for job in "jk")
    for _ in range(4):
        model.optimizer.job.report_metric(1)
        models.steps(model, 0, 1)
    model.save_weights(path)
    other.load_weights(path)
    assert other.optimizer.job.learning_rate() == 0.5
    assert [one.optimizer.job.report_metric(1).lr for one in (model, other)] == [0.25, 0.25]


@pytest.mark.parametrize("job", ["j", None])
@pytest.mark.parametrize("how", ["file", "pickle", "deepcopy"])
def test_a_copy_leaves_the_job_alone_until_it_trains_and_never_joins_its_original(
    keras, models, remote, compiled, tmp_path, job, how
):
    model = models.steps(compiled(remote("Adam", 0.01, job=job)), 0, 3)
    if how == "file":
        model.save(tmp_path / "model.keras")
        twin = keras.saving.load_model(tmp_path / "model.keras")
    else:
        twin = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    twin(models.digits(4)[0])
    seen = [models.steps(model, step, step + 1).get_weights() for step in (3, 4)]
    assert model.optimizer.job.step == 5
    with twin.optimizer:
        models.assert_same_bits(models.steps(twin, 3, 4), seen[0])
        assert twin.optimizer.job.step == 4
        seen.append(models.steps(model, 5, 6).get_weights())
        models.assert_same_bits(models.steps(twin, 4, 6), seen[2])


def test_a_loaded_model_needs_no_server_to_be_evaluated_and_saved_again(
    keras, models, remote, compiled, tmp_path, path
):
    with paramd.LocalCluster() as cluster, remote("Adam", address=cluster, use_ema=True) as first:
        model = models.steps(compiled(first), 0, 3)
        with first.averaged():
            averaged = model(models.digits(4)[0])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    with loaded.optimizer.averaged():
        np.testing.assert_array_equal(loaded(models.digits(4)[0]), averaged)
    loaded.save_weights(path)
    other = compiled(remote("Adam", use_ema=True), 1)
    other.load_weights(path)
    assert other.optimizer.job.step == 3
    with other.optimizer.averaged():
        np.testing.assert_array_equal(other(models.digits(4)[0]), averaged)


@pytest.mark.parametrize(
    ("kind", "options", "is_scaled"),
    [
        ("Adam", {"amsgrad": True}, True),
        ("AdamW", {"use_ema": True, "ema_overwrite_frequency": 3}, False),
        ("Lamb", {"gradient_accumulation_steps": 2}, False),
        ("SGD", {"momentum": 0.9}, False),
        ("SGD", {}, True),
        ("Adagrad", {"epsilon": 0.1}, False),
        ("RMSprop", {"momentum": 0.5, "centered": True, "epsilon": 1e-4}, False),
        ("Lion", {}, False),
        ("Ftrl", {"l1_regularization_strength": 0.01}, False),
    ],
    ids=str,
)
def test_a_run_of_keras_moves_here_midway(
    keras, models, remote, compiled, path, kind, options, is_scaled
):
    local = compiled(getattr(keras.optimizers, kind)(0.02, **options), is_scaled=is_scaled)
    local.optimizer.learning_rate = 0.01
    models.steps(local, 0, 3).save_weights(path)
    model = compiled(remote(kind, 0.02, **options), 1, is_scaled=is_scaled)
    model.load_weights(path)
    models.assert_same_weights(models.steps(model, 3, 7), models.steps(local, 3, 7))
    assert int(model.optimizer.iterations) == int(local.optimizer.iterations)
    assert float(model.optimizer.scale_loss(1.0)) == float(local.optimizer.scale_loss(1.0))


def test_set_weights_takes_the_whole_state_or_refuses(keras, models, remote, compiled):
    local, model = models.steps(compiled(keras.optimizers.Adam()), 0, 2), compiled(remote("Adam"))
    arrays = [variable.numpy() for variable in local.optimizer.variables]
    with pytest.raises(paramd.InvalidArgumentError, match="not the whole state"):
        model.optimizer.set_weights(arrays[:2])
    with pytest.raises(paramd.InvalidArgumentError, match="'dense/kernel' has shape"):
        model.optimizer.set_weights([array.T for array in arrays])
    assert model.optimizer.job.step == 0
    model.set_weights(local.get_weights())
    model.optimizer.set_weights(arrays)
    models.assert_same_weights(models.steps(model, 2, 4), models.steps(local, 2, 4))


@pytest.mark.parametrize("how", ["tree", "zeros"])
def test_assigning_all_of_its_variables_is_refused(models, remote, compiled, path, how):
    model = models.steps(compiled(remote("Adam")), 0, 1)
    tree = model.get_state_tree("numpy_array")
    models.steps(model, 1, 2).save_weights(path)
    if how == "tree":
        model.set_state_tree(tree)
    else:
        for variable in model.optimizer.variables:
            variable.assign(0)
    with pytest.raises(paramd.FailedPreconditionError, match="variables were assigned"):
        models.steps(model, 2, 3)
    assert model.optimizer.job.step == 2
    model.load_weights(path)
    assert models.steps(model, 2, 3).optimizer.job.step == 3


def test_a_model_in_the_legacy_format_loads(keras, models, remote, compiled, tmp_path):
    model = models.steps(compiled(remote("Adam")), 0, 1)
    model.save(tmp_path / "model.h5")
    models.assert_same_bits(keras.saving.load_model(tmp_path / "model.h5"), model.get_weights())


def test_state_that_keras_skips_is_skipped_aloud(keras, models, remote, compiled, path):
    def run(make):
        model = models.steps(compiled(make("Adam", 0.01)), 0, 2)
        model.save_weights(path)
        models.steps(model, 2, 4)
        results = [compiled(make("Adam", 0.01), 1, is_built=False), compiled(make("Adagrad", 0.1))]
        for result in results:
            with pytest.warns(UserWarning, match="Skipping variable loading"):
                result.load_weights(path)
            models.steps(result, 2, 4)
        return results

    ours = run(lambda kind, rate: remote(kind, rate, job=kind))
    local = run(lambda kind, rate: getattr(keras.optimizers, kind)(rate))
    for model, expected in zip(ours, local, strict=True):
        models.assert_same_weights(model, expected)
        assert model.optimizer.job.step == 2


def test_a_file_without_state_joins_its_job_or_starts_one_at_its_step(
    keras, models, remote, client, compiled, tmp_path, monkeypatch
):
    model = models.steps(compiled(remote("Adam", 0.01)), 0, 2)
    with monkeypatch.context() as patch:
        patch.setattr(paramd.keras._loading, "save", lambda optimizer: None)
        model.save(tmp_path / "model.keras")
    saved = model.get_weights()
    models.steps(model, 2, 3).optimizer.close()
    for step, weights in [(3, model.get_weights()), (2, saved)]:
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        with loaded.optimizer as optimizer:
            optimizer.pull_weights()
            assert optimizer.job.step == step
            models.assert_same_bits(loaded, weights)
        client.delete_job("j")


def test_a_tensorflow_checkpoint_carries_the_state(tf, models, remote, compiled, tmp_path):
    model = models.steps(compiled(remote("Adam", 0.01)), 0, 3)
    prefix = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(tmp_path / "saved")
    expected = models.steps(model, 3, 5).get_weights()
    tf.saved_model.save(model, tmp_path / "served")
    assert b"paramd_state" not in (tmp_path / "served/saved_model.pb").read_bytes()
    other = compiled(remote("Adam", 0.01, job="k"), 1, is_built=False)
    for target in (model, other):
        tf.train.Checkpoint(model=target, optimizer=target.optimizer).restore(prefix)
        models.assert_same_bits(models.steps(target, 3, 5), expected)


def test_the_weights_are_saved_even_if_the_server_is_gone(models, remote, compiled, path):
    with paramd.LocalCluster() as cluster:
        model = models.steps(compiled(remote("Adam", address=cluster, timeout=0.2)), 0, 1)
    with pytest.warns(UserWarning, match="without the optimizer's state"):
        model.save_weights(path)
    other = models.classifier(1, 4, [models.layers.BatchNormalization()])
    other.load_weights(path)
    models.assert_same_bits(other, model.get_weights())


@pytest.mark.parametrize(("ranks", "job"), [(1, "j"), (1, "new"), (2, "j"), (2, "new")])
def test_backup_and_restore(keras, models, remote, tmp_path, ranks, job):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == 5:
                raise KeyboardInterrupt

    def work(rank, job, callbacks):
        x, y = models.digits(48)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / str(rank)))
        options = {"epochs": 3, "callbacks": [backup, *callbacks]}
        model, data = models.classifier(), (x[rank::ranks], y[rank::ranks])
        with remote("Adam", 0.01, job=job, rank=rank, world_size=ranks) as optimizer:
            try:
                models.fit(model, optimizer, data, 16 // ranks, **options)
            except KeyboardInterrupt:
                assert callbacks
        return model

    def launch(job, *callbacks):
        calls = [lambda r=r: work(r, job, [kind() for kind in callbacks]) for r in range(ranks)]
        return together(*calls)

    launch("j", Crash)
    resumed, [whole, *_] = launch(job), launch("whole")
    for model in resumed:
        assert len(model.history.epoch) == 2
        models.assert_same_bits(model, whole.get_weights())
