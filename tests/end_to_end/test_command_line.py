"""The paramd program."""

import json
import os
import subprocess

import numpy as np
import pytest
from support.common import reserved_address, run_paramd, serving

import paramd
from paramd.local_cluster import server_program

HALVING = {"type": "exponential", "gamma": 0.5}


@pytest.fixture
def job(client):
    job = client.open_job(
        "ratings",
        optimizer={"type": "adan", "lr": 8},
        schedule=HALVING,
        groups=[
            {"name": "tables", "match": "users", "optimizer": "rowwise_adagrad", "schedule": {}}
        ],
        dense={"w": np.zeros((1000, 300))},
        tables={"users": {"dim": 4}},
        mode={"type": "sync", "workers": 1},
    )
    job.push(sparse={"users": ([1, 2, 3], np.ones((3, 4)))})
    return job


@pytest.fixture
def ask(client):
    def run(*arguments):
        done = run_paramd(*arguments, env=os.environ | {"PARAMD_ADDRESS": client.address})
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.mark.usefixtures("job")
def test_status(ask):
    lines = [" ".join(line.split()) for line in ask("status").splitlines()]
    assert "job ratings: step 1, sync with 1 worker, 300,012 parameters, 5.7 MiB" in lines
    assert "default adan exponential 4" in lines
    assert "w tensor [1000, 300] default 300,000 5.7 MiB" in lines
    assert any(line.startswith("users table [3, 4] tables 12 ") for line in lines)
    assert any(" worker 0 1 " in line for line in lines)

    [status] = json.loads(ask("status", "ratings", "--json"))["jobs"]
    assert (status["step"], status["rates"]) == (1, {"default": 4, "tables": 0.01})
    assert (status["parameters"], status["tensors"][0]["shape"]) == (300_012, [1000, 300])


def test_lr(ask, job):
    assert ask("lr") == "step\tdefault\ttables\n1\t4\t0.01\n"
    assert ask("lr", "--step=2e0", "--count=2", "--group=default") == "step\tdefault\n2\t2\n3\t1\n"
    assert json.loads(ask("lr", "ratings", "--json"))["groups"]["default"]["rates"] == [4]
    assert len(job.describe().workers) == 1


def test_lr_watch(client, job):
    command = [server_program(), "lr", "--watch", "--json", "--address", client.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["step"] == 1
            job.skip()
            assert json.loads(watcher.stdout.readline())["groups"]["default"]["rates"] == [2]
        finally:
            watcher.kill()


def test_lr_of_a_file_needs_no_server(tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps({"optimizer": {"lr": 8}, "schedule": HALVING}), "utf-8-sig")
    assert run_paramd("lr", "--config", path, "--count=2").stdout == "step\tdefault\n0\t8\n1\t4\n"
    missing = run_paramd("lr", "--config", tmp_path / "other.json")
    assert missing.returncode == 1
    assert "No such file" in missing.stderr


def test_delete(client, ask, job):
    ask("delete", job.name)
    assert "no jobs" in ask("status")
    again = run_paramd("delete", job.name, "--address", client.address)
    assert again.returncode == 1
    assert "unknown job 'ratings'" in again.stderr


@pytest.mark.parametrize("command", ["serve", "status", "lr", "delete"])
def test_help(command):
    done = run_paramd(command, "--help")
    assert done.returncode == 0
    assert f"paramd {command}" in done.stdout


# Each is refused before any socket is opened.
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--listen=0.0.0.0:7070"], "add --insecure"),
        (["--listen=7070"], "not of the form HOST:PORT"),
        (["--shard=1"], "needs --peers"),
        (["--shard=2", "--peers=127.0.0.1:1,127.0.0.1:2"], "must be 0 to 1"),
        (["--peers=127.0.0.1:1,127.0.0.1:1"], "twice"),
        (["--memory-limit=-1GiB"], "is not a size"),
        (["--threads=0"], "--threads"),
        (["--instruction-set=MMX"], "has no 'MMX'"),
    ],
)
def test_bad_flags(flags, complaint):
    done = run_paramd("serve", *flags)
    assert done.returncode > 0
    assert complaint in done.stderr


def test_flags_can_come_from_the_environment():
    with reserved_address() as address:
        variables = {
            "PARAMD_LISTEN": address,
            "PARAMD_MEMORY_LIMIT": "1.5GiB",
            "PARAMD_THREADS": "9",
        }
        with serving("--threads=3", env=os.environ | variables):
            [shard] = paramd.connect(address).describe_shards()
    assert (shard.memory_limit_bytes, shard.threads) == (3 * 2**29, 3)


def test_two_servers_cannot_share_a_port(clusters):
    done = run_paramd("serve", "--listen", clusters[1].address)
    assert done.returncode == 1
    assert done.stderr.startswith(f"paramd: cannot listen on {clusters[1].address}")


def test_a_shard_of_another_cluster_is_refused(clusters):
    with reserved_address() as own:
        done = run_paramd("serve", "--shard=1", f"--peers={clusters[3].address},{own}")
    assert done.returncode == 1
    assert "but this shard has" in done.stderr


def test_shards_start_in_any_order():
    with reserved_address() as first, reserved_address() as second:
        peers = f"--peers={first},{second}"
        with serving(peers, "--shard=1") as follower:
            assert any("waiting for shard 0" in line for line in follower.stderr)
            with serving(peers):
                assert len(paramd.connect(second).describe_shards()) == 2
