"""What leaves a job alone, and what a dropped optimizer leaves behind."""

import gc
import weakref

import numpy as np
import pytest
from support.common import eventually

import paramd
from paramd._adapter.training import send_last_edits


def snapshot(client):
    with client.open_job("j", role="observer") as job:
        state = job.optimizer_state()
        moments = {n: {k: v.tolist() for k, v in s.items()} for n, s in state.tensors.items()}
        return state.step, moments, {name: value.tolist() for name, value in job.pull().items()}


@pytest.fixture
def compiled(models, remote):
    def make(seed=0, **options):
        model = models.classifier(seed, 2)
        model.compile(remote("Adam", 0.01, **options), models.LOSS)
        return model

    return make


def test_an_evaluator_of_old_files_leaves_a_running_job_alone(
    keras, models, client, compiled, tmp_path
):
    path, trainer = tmp_path / "old.keras", models.steps(compiled(use_ema=True), 0, 2)
    trainer.save(path)
    old = trainer.get_weights()
    models.steps(trainer, 2, 4)
    before = snapshot(client)

    evaluator = compiled(1, use_ema=True)
    with evaluator.optimizer as optimizer:
        optimizer.pull_weights()
        evaluator.load_weights(path)
        with optimizer.averaged():
            optimizer.client.export("j", tmp_path / "job.safetensors")
        optimizer.client.export("j", tmp_path / "again.safetensors")
        optimizer.iterations.assign(1)
        evaluator.save_weights(tmp_path / "copy.weights.h5")
        send_last_edits()
    models.assert_same_bits(evaluator, old)

    loaded = keras.saving.load_model(path)
    with loaded.optimizer as optimizer:
        optimizer.pull_weights()
        assert int(optimizer.iterations) == 4
    models.assert_same_bits(loaded, trainer.get_weights())
    assert snapshot(client) == before


@pytest.mark.parametrize("then", ["step", "close", "assign_weights"])
def test_a_load_reaches_a_trained_job_only_when_it_is_used(
    models, client, compiled, tmp_path, then
):
    path, first = tmp_path / "old.weights.h5", models.steps(compiled(), 0, 2)
    first.save_weights(path)
    seen = [snapshot(client)]
    models.steps(first, 2, 3)
    seen.append(snapshot(client))
    models.steps(first, 3, 4).optimizer.close()

    model = compiled(1)
    model.optimizer.build(model.trainable_weights)
    model.load_weights(path)
    assert (model.optimizer.job.step, int(model.optimizer.iterations)) == (4, 2)
    if then == "step":
        models.steps(model, 2, 3)
    else:
        getattr(model.optimizer, then)()
    assert snapshot(client) == seen[then == "step"]


def test_a_state_without_its_weights_does_not_wipe_them(tf, models, client, compiled, tmp_path):
    def restored():
        model = compiled(1)
        tf.train.Checkpoint(optimizer=model.optimizer).restore(prefix)
        return model

    first = models.steps(compiled(), 0, 2)
    prefix = tf.train.Checkpoint(optimizer=first.optimizer).save(tmp_path / "state")
    first.optimizer.close()
    before = snapshot(client)
    with models.steps(restored(), 2, 3).optimizer as optimizer:  # That gradient is dropped.
        assert snapshot(client) == before
        optimizer.apply([tf.ones_like(variable) for variable in optimizer._trainable_variables])
    before = snapshot(client)
    with pytest.raises(paramd.FailedPreconditionError, match="goes with other weights"):
        models.steps(restored(), 2, 3)
    assert snapshot(client) == before


def test_a_dropped_model_gives_up_its_seat_and_server_and_edits_nothing(keras, models, client):
    def trial(**options):
        optimizer = paramd.keras.SGD(**options)
        model = models.fit(models.classifier(0, 2), optimizer, models.digits(8), 8)
        trained = optimizer.job.pull()
        model.set_weights([0 * weight for weight in model.get_weights()])
        return trained, optimizer._run.link.worker.own_server

    trained, _ = trial(address=client, job="j")
    server = weakref.ref(trial()[1])
    send_last_edits()
    gc.collect()
    assert server() is None
    eventually(lambda: not client.describe_job("j").workers)
    assert snapshot(client)[2] == {name: value.tolist() for name, value in trained.items()}


def test_the_exit_sends_edits_but_not_what_a_later_optimizer_made(keras, models, client, compiled):
    model = models.steps(compiled(), 0, 1)
    model.set_weights([-weight for weight in model.get_weights()])
    send_last_edits()
    first = model.optimizer
    models.assert_held(first.job.pull(), model)
    before = snapshot(client)
    models.fit(model, "sgd", models.digits(8), 8, compiled_with={"run_eagerly": True})
    send_last_edits()
    first.close()
    assert snapshot(client) == before


def test_async_workers_that_end_on_the_averages_do_not_overshoot_them(models, remote, client):
    pairs = [(remote("SGD", 1.0, use_ema=True, mode="async"), models.vector(0)) for _ in range(3)]
    for optimizer, w in pairs:
        optimizer.build([w])
    for optimizer, _ in pairs * 3:
        optimizer.apply([np.ones(1)])
    for optimizer, w in pairs:
        optimizer.finalize_variable_values([w])
    for optimizer, w in pairs:
        optimizer.close()
        assert -9 < w.numpy() < 0
    assert snapshot(client)[2] == {"w": [-9]}


@pytest.mark.parametrize("call", ["pull_weights", "assign_weights"])
def test_lent_averages_are_not_exchanged_with_the_job(models, remote, call):
    optimizer = remote("SGD", use_ema=True)
    optimizer.apply([np.ones(1)], [models.vector(0)])
    with optimizer.averaged(), pytest.raises(paramd.FailedPreconditionError, match="averaged"):
        getattr(optimizer, call)()


@pytest.mark.parametrize(("dtype", "pulled"), [("float64", "float32"), ("float32", "bfloat16")])
def test_rounding_drops_no_first_gradient(tf, remote, dtype, pulled):
    optimizer = remote("SGD", 1.0, pull_dtype=pulled)
    optimizer.apply([np.ones(1)], [tf.Variable([0.1], dtype=dtype)])
    assert optimizer.job.step == 1


def test_compression_and_diloco_are_refused_by_name(client, remote):
    for key, value in {"compression": "int4", "fragments": 2, "inner_steps": 50}.items():
        with pytest.raises(paramd.InvalidArgumentError, match=f"{key} does not work with Keras"):
            remote("SGD", **{key: value})
    with pytest.raises(AttributeError, match="DiLoCo works only with PyTorch"):
        _ = paramd.keras.DiLoCo
    assert client.list_jobs() == []
