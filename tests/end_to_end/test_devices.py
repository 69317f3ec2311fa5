"""Servers with --device cuda. The GPU is simulated, but all code above it is the real one."""

import contextlib
import os
import re

import grpc
import numpy as np
import pytest
import test_golden
import test_properties
from support import states
from support.common import (
    SPANNING,
    assert_same_bits,
    eventually,
    normal,
    reserved_address,
    run_paramd,
    serving,
)
from support.own_network import cover, in_own_network
from support.recipes import assert_same_weights, gradient, rich_job, train, weights
from support.stock_client import Stub
from support.web import Site

import paramd
from paramd.local_cluster import server_program

MIB = 2**20
SIMULATED = server_program().resolve().with_name("paramd_simulated")


@contextlib.contextmanager
def gpu_cluster(shards, *flags, gpu_bytes=2048 * MIB, data_dir=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARAMD_SERVER", str(SIMULATED))
        patch.setenv("PARAMD_SIMULATED_GPU_BYTES", str(gpu_bytes))
        cluster = paramd.LocalCluster(shards, data_dir, flags=["--device=cuda", *flags])
    with cluster:
        yield cluster


@pytest.fixture(scope="module")
def clusters():
    """Puts `client` and `new_job` on GPUs, in this file."""
    with gpu_cluster(1) as one, gpu_cluster(3) as three:
        yield {1: one, 3: three}


def test_every_shard_is_on_the_gpu_and_takes_its_limit_from_it(client):
    for shard in client.describe_shards():
        assert shard.instruction_set == "simulated GPU"
        assert 1024 * MIB < shard.memory_limit_bytes < 2048 * MIB


@test_golden.cases("optimizers")
def test_golden_dense(new_job, case):
    # Only a norm makes the cut into blocks matter, and the simulation is slow.
    has_norm = case["optimizer"] in ("lamb", "rowwise_adagrad") or "norm" in str(case["hyper"])
    test_golden.test_dense(new_job, case, spanning=has_norm)


@test_golden.cases("sparse")
def test_golden_sparse(new_job, case):
    test_golden.test_sparse(new_job, case)


@pytest.mark.filterwarnings("ignore::paramd.ConfigWarning")
@pytest.mark.parametrize("seed", range(16))
def test_random_job_follows_the_model(client, new_job, seed):
    test_properties.test_random_job_follows_the_model(client, new_job, seed)


def test_edits_and_loads_give_the_results_of_a_cpu(new_job, stored):
    jobs = [new_job(**states.LOADING_JOB), stored(1)[1].open_job("j", **states.LOADING_JOB)]
    for job in jobs:
        list(states.changes(job))
    states.assert_close_saved(*map(states.save, jobs))


@pytest.mark.parametrize("wire", ["float32", "bfloat16", "float16"])
def test_one_gpu_and_three_give_the_same_bits(clients, wire):
    def train(client):
        rng = np.random.default_rng(0)
        job = client.open_job(
            "bits",
            optimizer="adan",
            dense={"w": normal(rng, SPANNING)},
            tables={"t": {"dim": 5}},
            push_dtype=wire,
        )
        for _ in range(3):
            rows = (rng.integers(50, size=200), normal(rng, 200, 5))
            job.push({"w": normal(rng, SPANNING)}, {"t": rows}, loss_scale=3)
        return np.append(job.pull()["w"], job.lookup("t", np.arange(50)))

    assert_same_bits(train(clients[3]), train(clients[1]))


@pytest.mark.parametrize("wire", ["bfloat16", "float16"])
def test_a_nan_in_a_gradient_that_stays_narrow_is_refused(new_job, wire):
    job = new_job(dense={"w": np.zeros(SPANNING)}, push_dtype=wire)
    with pytest.raises(paramd.InvalidArgumentError, match=f"element {SPANNING - 1} is NaN"):
        job.push({"w": np.append(np.ones(SPANNING - 1), np.nan)})
    assert (job.push_pull({"w": np.ones(SPANNING)}).weights["w"] == -1).all()


def test_pieces_of_one_tensor_must_have_one_data_type(clients):
    job = clients[1].open_job("mixed", optimizer={"type": "sgd", "lr": 1}, dense={"w": np.zeros(4)})
    half = {"name": "w", "type": "DATA_TYPE_FLOAT16", "data": np.float16([1, 2]).tobytes()}
    single = {"name": "w", "data": np.float32([1, 2]).tobytes()}
    stub = Stub(clients[1].address)
    for first, second in ((half, single), (single, half)):
        with pytest.raises(grpc.RpcError, match="'w' have different data types") as caught:
            stub.Push(job="mixed", dense=[first, second | {"offset": 2}])
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    stub.Push(job="mixed", dense=[half, half | {"offset": 2}])
    assert (job.step, job.pull()["w"].tolist()) == (1, [-1, -2, -1, -2])


@pytest.mark.parametrize("shards", [1, 3])
def test_a_full_gpu_refuses_with_the_numbers_and_loses_nothing(clients, shards):
    def begin(client):
        job = client.open_job(
            "grows", optimizer="adan", dense={"w": np.ones(SPANNING)}, tables={"t": {"dim": 256}}
        )
        return job, push(job, 100, 1)

    def push(job, rows, value):
        gradient = (np.arange(rows), np.full((rows, 256), value, np.float32))
        job.push({"w": np.full(SPANNING, value)}, {"t": gradient})
        return read(job)

    def read(job):
        return np.append(job.pull()["w"], job.lookup("t", np.arange(200)))

    refusal = r"needs more memory, but the GPU refused \d+ bytes, with \d+ free"
    # The back end keeps 48 MiB for itself.
    with gpu_cluster(shards, "--memory-limit=1GiB", gpu_bytes=64 * MIB) as cluster:
        client = paramd.connect(cluster.address)
        job, before = begin(client)
        with pytest.raises(paramd.ResourceExhaustedError, match=refusal):
            client.open_job("big", optimizer="adan", dense={"w": np.zeros(shards * MIB)})
        assert client.list_jobs() == ["grows"]
        # Several shards are tried twice, and the first try may still be filling a GPU.
        purpose = "to table 't'" if shards == 1 else r"(to table 't'|staging (\d+ rows|the write))"
        with pytest.raises(paramd.ResourceExhaustedError, match=f"{purpose} {refusal}"):
            push(job, shards * 4000, 5)
        assert (job.step, job.describe().tables["t"].rows) == (1, 100)
        assert_same_bits(read(job), before)

        # The optimizer's state is whole too: it goes on as on a GPU that refused nothing.
        untroubled, _ = begin(clients[1])
        assert_same_bits(push(job, 200, -2), push(untroubled, 200, -2))


@in_own_network
def test_rows_stop_at_the_cgroups_limit_on_host_memory(tmp_path):
    # Versions 2 and 1.
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / "cgroup" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "cgroup" / name).write_text(f"{16 * MIB}\n")
    cover("/sys/fs/cgroup", tmp_path / "cgroup")
    batch = 10_000

    def add_rows(job, first):
        job.push(sparse={"t": (np.arange(first, first + batch), np.ones((batch, 1)))})

    def fill(client):
        job = client.open_job(
            "j", optimizer={"type": "sgd", "lr": 1}, tables={"t": {"dim": 1, "init": "zeros"}}
        )
        with pytest.raises(paramd.ResourceExhaustedError, match="more host memory"):  # noqa: PT012
            for first in range(0, 100 * batch, batch):
                add_rows(job, first)
        return job, job.describe().tables["t"].rows

    with gpu_cluster(1, data_dir=tmp_path / "data") as cluster:
        client = paramd.connect(cluster.address)
        job, rows = fill(client)
        [shard] = client.describe_shards()
        assert shard.memory_limit_bytes > 1024 * MIB
        assert 4 * MIB < shard.memory_used_bytes < 16 * MIB
        assert rows == job.step * batch
        add_rows(job, 0)
        assert job.lookup("t", [0, rows - 1, rows]).ravel().tolist() == [-2, -1, 0]
        job.checkpoint()
        client.delete_job("j")
        assert fill(client)[1] == rows


def serve(*flags):
    """Runs the real program, from which any GPU is hidden."""
    with reserved_address() as address:
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
        return run_paramd("serve", f"--listen={address}", *flags, env=hidden)


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "cuda:3"])
def test_without_a_gpu_the_server_says_why_and_stops(device):
    result = serve(f"--device={device}")
    assert result.returncode == 1
    causes = "has no NVIDIA driver|driver sees no GPU|driver supports CUDA|built without CUDA"
    assert re.search(f"cannot use --device {device}: .*({causes}).*--device cpu", result.stderr)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:x", "cuda0", "cpu:0"])
def test_bad_device(device):
    result = serve(f"--device={device}")
    assert result.returncode == 1
    assert f"--device must be cpu, cuda or cuda:N, but is '{device}'" in result.stderr


@pytest.fixture
def fault(tmp_path, monkeypatch):
    """Servers are on a simulated GPU, whose kernels fail while this file exists."""
    monkeypatch.setenv("PARAMD_SERVER", str(SIMULATED))
    monkeypatch.setenv("PARAMD_SIMULATED_GPU_FAULT_FILE", str(tmp_path / "fault"))
    return tmp_path / "fault"


def test_a_gpu_that_runs_no_kernel_is_found_at_the_start(fault):
    fault.touch()
    result = serve("--device=cuda")
    assert result.returncode == 1
    assert "cannot run a kernel on simulated GPU: the simulated GPU was told" in result.stderr
    assert "listens on" not in result.stderr


@pytest.mark.parametrize("training", [False, True])
def test_a_lasting_error_ends_the_shard_and_loses_no_step(fault, tmp_path, training):
    with reserved_address() as address, reserved_address() as http:
        flags = [f"--listen={address}", f"--http-listen={http}", f"--data-dir={tmp_path / 'data'}"]
        with serving(*flags, "--device=cuda") as server:
            job = paramd.connect(address, timeout=2).open_job("j", **rich_job(durability="log"))
            fault.write_text("once")
            eventually(lambda: not fault.exists())
            train(job, range(2))
            job.checkpoint()
            train(job, range(2, 3))
            assert Site(http).get("/healthz").status == 200

            acknowledged = job.step
            fault.touch()
            if training:
                with pytest.raises(paramd.Error):
                    job.push(**gradient(job, 3))
            assert server.wait(20) == 1
            assert "the GPU has failed, so the shard exits" in server.stderr.read()
        assert run_paramd("health", flags[0]).returncode == 1
        with pytest.raises(ConnectionError):
            Site(http).get("/healthz")

        fault.unlink()
        with serving(*flags, "--device=cuda"):
            step = paramd.connect(address).open_job("j").step
            # The push that failed may have reached the log.
            assert acknowledged <= step <= acknowledged + training


def test_a_gpu_has_no_instruction_set():
    result = serve("--device=cuda", "--instruction-set=AVX2")
    assert result.returncode == 1
    assert "--instruction-set needs --device cpu" in result.stderr


def test_a_job_moves_between_back_ends_through_its_checkpoints_and_log(stored, tmp_path):
    cluster, client = stored(3)
    train(client.open_job("j", **rich_job(durability="log")), range(2))
    on_cpu = weights(client.open_job("j"))
    cluster.close()
    with gpu_cluster(2, data_dir=tmp_path / "data") as cluster:
        job = paramd.connect(cluster.address).open_job("j", push_dtype="bfloat16")
        assert_same_weights(weights(job), on_cpu)
        job.push(**gradient(job, 2))
        job.checkpoint()
        job.push(**gradient(job, 3))
        on_gpu = weights(job)
        cluster.kill()
    with gpu_cluster(2, data_dir=tmp_path / "data") as cluster:
        assert_same_weights(weights(paramd.connect(cluster.address).open_job("j")), on_gpu)
    assert_same_weights(weights(stored(1)[1].open_job("j")), on_gpu)
