"""Starting from files, timeouts, and torchrun."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.common import eventually, reserved_address
from support.torchrun import Launch

import paramd

LARGE = 1146858071
PROGRAM = """
import keras, paramd.keras
weight = keras.Variable([0.0], name="w")
optimizer = paramd.keras.SGD(1.0, **OPTIONS)
optimizer.build([weight])

def step():
    optimizer.apply([keras.ops.ones(1)])
"""


@pytest.fixture
def model(keras):
    layer = keras.layers.Dense(1, name="head")
    layer.add_weight((), "zeros", "int32", trainable=False, name="seed")
    layer.add_weight((2,), "zeros", trainable=False, name="mask")
    return keras.Sequential([keras.Input((2,)), layer])


def test_from_weights_is_exact_or_refused(client, remote, model, tmp_path):
    state = {
        "head/kernel": np.array([[1], [2]], np.int8),
        "head/bias": np.array([3], np.float16),
        "head/seed": np.array(LARGE, np.int32),
        "head/mask": np.array([0, -np.inf], np.float32),
    }
    path = tmp_path / "w.safetensors"
    save_file({f"model/{name}": value for name, value in state.items()}, path)
    with pytest.raises(paramd.InvalidArgumentError, match=r"4 of the 4 names .* match nothing"):
        remote("SGD", from_weights=path, model=model).pull_weights()
    assert client.list_jobs() == []

    save_file(state, path)
    optimizer = remote("SGD", from_weights=tmp_path, model=model)
    optimizer.pull_weights()
    loaded = {f"head/{weight.name}": weight.numpy().tolist() for weight in model.weights}
    assert loaded == {name: value.tolist() for name, value in state.items()}


def test_ctrl_c_ends_a_fit_that_waits_for_a_shard(stored, remote, model, caplog):
    def press_once_it_waits():
        eventually(lambda: "paramd: waiting" in caplog.text)
        os.kill(os.getpid(), signal.SIGINT)

    def fit():
        model.fit(np.ones((3, 2)), np.ones(3), batch_size=1, verbose=0)

    cluster, _ = stored(1)
    optimizer = remote("SGD", address=cluster, durability="log", timeout=40)
    model.compile(optimizer, loss="mse", jit_compile=False, steps_per_execution=3)
    fit()
    cluster.kill()
    with ThreadPoolExecutor() as pool:
        pool.submit(press_once_it_waits)
        with pytest.raises(KeyboardInterrupt):
            fit()
    cluster.restart()
    fit()
    assert optimizer.job.step == 6


def test_a_timeout_bounds_a_step_and_is_saved(remote, model):
    with paramd.LocalCluster() as cluster:
        optimizer = remote("SGD", address=cluster, timeout=0.5, model=model)
        optimizer.pull_weights()
        cluster.kill()
        with pytest.raises(paramd.UnavailableError, match="retried for 500ms"):
            optimizer.apply([np.ones(weight.shape, "f") for weight in model.trainable_weights])
    assert optimizer.get_config()["timeout"] == 0.5


def test_an_agent_that_joins_torchrun_late_resizes_the_job_and_does_not_replace_it(
    client, tmp_path
):
    options = {"address": client.address, "job": "j", "if_exists": "replace"}
    with (
        reserved_address() as store,
        Launch(tmp_path / "run", PROGRAM, options, ["--nnodes=1:2"], store) as run,
    ):
        run.add_agent()
        step = run.await_steps(workers=1)
        run.add_agent()
        run.await_steps(workers=2)
        run.finish()
    assert [(one["size"], one["created"]) for one in run.openings()] == [
        (1, True),
        *[(2, False)] * 2,
    ]
    assert run.openings()[1]["step"] >= step
    job = client.open_job("j", role="observer")
    assert job.pull()["w"] == -job.step
