"""Admission and eviction are part of the step order, so a recovery reproduces them."""

import shutil
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.common import ROOT
from support.tables import EVICTING_JOB, churn, evolve, state_of

from paramd.local_cluster import server_program


def undisturbed(client, steps, **options):
    job = client.open_job("undisturbed", **EVICTING_JOB | options)
    evolve(job, range(steps))
    return job


@pytest.mark.parametrize("device", ["cpu", "simulated GPU"])
def test_a_checkpoint_and_the_log_reproduce_them(stored, device, monkeypatch):
    if device != "cpu":
        monkeypatch.setenv(
            "PARAMD_SERVER", str(server_program().resolve().with_name("paramd_simulated"))
        )
    cluster, client = stored(2, flags=[] if device == "cpu" else ["--device=cuda"])
    job = client.open_job("j", **EVICTING_JOB, durability="log")
    for first in range(0, 18, 6):
        evolve(job, range(first, first + 3))
        job.checkpoint()
        evolve(job, range(first + 3, first + 6))
        cluster.restart(first // 6 % 2)
    assert state_of(job) == state_of(undisturbed(client, 18))


def test_idle_steps_and_candidates_move_to_another_shard_count(stored):
    cluster, client = stored(3)
    evolve(client.open_job("j", **EVICTING_JOB), range(6))
    cluster.close()
    _, client = stored(2)
    job, expected = client.open_job("j"), undisturbed(client, 6)
    for step in range(6, 10):
        for one in (job, expected):
            evolve(one, [step])
        assert state_of(job, ["idle"]) == state_of(expected, ["idle"])


def test_a_job_from_a_checkpoint_may_have_other_policies(stored):
    _, client = stored(1)
    job = client.open_job("j", optimizer="sgd", tables={"t": {"dim": 2}})
    churn(job, 0, 500, 100)
    tables = {"t": {"dim": 2, "max_idle_steps": 3}}
    tuned = client.open_job("tuned", tables=tables, from_checkpoint=job.checkpoint())
    tuned.push()
    assert list(state_of(tuned, ["t"])["t"][0]) == list(range(300, 500))


def test_a_checkpoint_is_one_step_while_rows_are_evicted(stored, tmp_path):
    _, client = stored(1)
    tables = {"t": {"dim": 64, "init": "zeros", "max_rows": 40_000}}
    job = client.open_job("j", optimizer={"type": "sgd", "lr": 1}, tables=tables)
    churn(job, 0, 50_000, 10_000)
    pusher = threading.Thread(target=churn, args=(job, 50_000, 1_000_000, 10_000))
    pusher.start()
    try:
        taken = [job.checkpoint(f"tag-{i}") for i in range(4)]
    finally:
        pusher.join()
    for checkpoint in taken:
        client.export("j", tmp_path / "export", checkpoint=checkpoint, overwrite=True)
        saved = load_file(tmp_path / "export/model.safetensors")
        end = checkpoint.step * 10_000
        np.testing.assert_array_equal(np.sort(saved["t.ids"]), np.arange(end - 40_000, end))
        assert (saved["t.rows"] == -1).all()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_stored_fixture_goes_on_as_if_it_had_never_stopped(stored, tmp_path, version):
    shutil.copytree(ROOT / f"tests/fixtures/evicting-format-{version}", tmp_path / "data")
    _, client = stored(2)
    job = client.open_job("j")
    evolve(job, range(6, 9))
    actual, expected = state_of(job), state_of(undisturbed(client, 9))
    for name, (rows, candidates) in expected.items():
        assert (list(actual[name][0]), actual[name][1]) == (list(rows), candidates)
        # Another instruction set may have written it.
        np.testing.assert_allclose(list(actual[name][0].values()), list(rows.values()), atol=1e-5)


def test_an_older_log_evicts_by_the_overhead_that_its_writer_counted(stored, tmp_path):
    """A row of the fixture counted for 52 of its 5200 bytes, and now counts for 32."""
    shutil.copytree(ROOT / "tests/fixtures/capped-format-2", tmp_path / "data")
    cluster, client = stored(2)
    job = client.open_job("j")
    assert job.describe().tables["t"].rows == 100
    churn(job, 400, 400, 40)
    before = state_of(job, ["t"])
    assert len(before["t"][0]) == 162
    cluster.restart()
    assert state_of(job, ["t"]) == before
