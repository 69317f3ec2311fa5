"""What a program does to its weights between steps."""

import threading

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.common import together


def held(client, name="j"):
    with client.open_job(name, role="observer") as job:
        return job.pull()


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("size", [2, 2**17])
def test_edits_that_keep_the_norm_count(tf, models, remote, is_traced, size):
    optimizer, w = remote("SGD", 1.0), models.vector(*range(size))
    expected = w.numpy()

    def two_steps():
        for _ in range(2):
            optimizer.apply([tf.ones(size)], [w])

    step = tf.function(two_steps) if is_traced else two_steps
    for edit in (np.copy, np.negative, np.flip, lambda value: np.nextafter(value, np.inf)):
        w.assign(edit(w.numpy()))
        step()
        expected = edit(expected) - 1 - 1
        np.testing.assert_array_equal(w, expected)
    w.value.scatter_add(tf.IndexedSlices([8.0], [1]))
    step()
    expected[1] += 8
    np.testing.assert_array_equal(w, expected - 1 - 1)
    assert optimizer.job.step == 10


def test_the_job_holds_the_best_weights_that_early_stopping_restores(keras, models, remote, client):
    def run(optimizer):
        x, y = models.digits(32)
        stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        model = models.classifier(middle=[keras.layers.BatchNormalization()])
        options = {"epochs": 9, "callbacks": [stopping], "validation_data": (x, (y + 1) % 10)}
        models.fit(model, optimizer, (x, y), 16, **options)
        assert stopping.best_epoch < stopping.stopped_epoch
        return model

    with remote("SGD", 0.5, momentum=0.5) as optimizer:
        model = run(optimizer)
        models.assert_held(held(client), model)
    models.assert_same_weights(model, run(keras.optimizers.SGD(0.5, momentum=0.5)))


def test_checkpoints_and_exports_have_the_edits_but_not_lent_averages(
    models, remote, stored, tmp_path
):
    _, client = stored(1)
    optimizer, w = remote("SGD", 1.0, address=client, use_ema=True), models.vector(0)
    optimizer.apply([np.ones(1)], [w])
    w.assign([5])
    assert client.open_checkpoint("j", optimizer.job.checkpoint()).pull()["w"] == 5
    w.assign([6])
    optimizer.client.export("j", tmp_path / "w.safetensors")
    assert load_file(tmp_path / "w.safetensors")["w"] == 6
    w.assign([7])
    with optimizer.averaged():
        assert w.numpy() == -1
        assert client.open_checkpoint("j", optimizer.job.checkpoint()).pull()["w"] == 7
    optimizer.close()


def test_another_threads_exports_take_no_step_for_an_edit(tf, models, remote, tmp_path):
    optimizer, w, done = remote("SGD", 1.0), models.vector(0), threading.Event()
    optimizer.build([w])
    step = tf.function(lambda: optimizer.apply([tf.ones(1)]))

    def train():
        try:
            for _ in range(300):
                step()
        finally:
            done.set()

    def export():
        while not done.is_set():
            optimizer.client.export("j", tmp_path / "w.safetensors", overwrite=True)

    together(train, export)
    assert w.numpy() == optimizer.job.pull()["w"] == -300


def test_an_earlier_optimizer_of_the_model_does_not_edit_the_job_later(models, remote, client):
    first, second, w = remote("SGD", 1.0), remote("SGD", 1.0), models.vector(0)
    first.apply([np.ones(1)], [w])
    w.assign([5])
    second.apply([np.ones(1)], [w])
    first.close()
    assert held(client)["w"] == w.numpy() == 4


def test_the_lowest_rank_wins_when_sync_ranks_disagree(models, remote):
    def work(rank):
        optimizer, w = remote("SGD", 1.0, rank=rank, world_size=2), models.vector(0)
        optimizer.apply([np.ones(1)], [w])
        w.assign([10 * (rank + 1)])
        optimizer.apply([np.ones(1)], [w])
        return float(w[0])

    assert together(lambda: work(0), lambda: work(1)) == [9, 9]


def test_an_async_edit_or_constraint_erases_no_update(keras, models, remote):
    first, second = (remote("SGD", 1.0, mode="async") for _ in range(2))
    w, other = models.vector(0, 0, constraint=keras.constraints.NonNeg()), models.vector(0, 0)
    first.build([w])
    second.build([other])
    second.apply([np.array([-3.0, 0])])
    w.assign([10, 0])
    first.job.pull()
    first.apply([np.ones(2)])
    assert w.numpy().tolist() == first.job.pull()["w"].tolist() == [12, 0]
