"""Where `paramd serve` keeps its data."""

import contextlib
import os
import stat

import numpy as np
import pytest
from support.common import SPANNING, reserved_address, run_paramd, serving

import paramd


def environment(**variables):
    return os.environ | {f"PARAMD_{name}": value for name, value in variables.items()}


def test_shards_in_one_directory_share_the_default_folder_and_resume_from_it(tmp_path):
    with reserved_address() as first, reserved_address() as second:
        for step in (1, 2):
            with contextlib.ExitStack() as stack:
                for shard in (0, 1):
                    place = [f"--peers={first},{second}", f"--shard={shard}"]
                    stack.enter_context(serving(*place, cwd=tmp_path))
                with paramd.connect(first).open_job(
                    "j", optimizer={"type": "sgd", "lr": 1}, dense={"w": np.zeros(SPANNING)}
                ) as job:
                    assert (job.push_pull({"w": np.ones(SPANNING)}).weights["w"] == -step).all()
                    job.checkpoint()
    assert os.listdir(tmp_path) == ["paramd-data"]
    assert stat.S_IMODE((tmp_path / "paramd-data").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("flags", "variables", "folders"),
    [
        (["--in-memory"], {}, []),
        ([], {"IN_MEMORY": "1"}, []),
        # As in the image.
        (["--in-memory"], {"DATA_DIR": "volume"}, []),
        ([], {"DATA_DIR": "volume", "IN_MEMORY": "0"}, ["volume"]),
        (["--data-dir=mine"], {"DATA_DIR": "volume", "IN_MEMORY": "1"}, ["mine"]),
        ([], {"DATA_DIR": "", "IN_MEMORY": ""}, ["paramd-data"]),
    ],
)
def test_either_flag_wins_over_both_variables(tmp_path, flags, variables, folders):
    with (
        reserved_address() as address,
        serving("--listen", address, *flags, cwd=tmp_path, env=environment(**variables)),
    ):
        paramd.connect(address).open_job("j", optimizer="sgd").close()
    assert os.listdir(tmp_path) == folders


@pytest.mark.parametrize(
    ("flags", "variables", "complaint"),
    [
        (["--in-memory", "--data-dir=mine"], {}, "not both"),
        ([], {"DATA_DIR": "volume", "IN_MEMORY": "true"}, "both PARAMD_IN_MEMORY and"),
        ([], {"IN_MEMORY": "maybe"}, "PARAMD_IN_MEMORY must be 1 or 0"),
        (["--data-dir", ""], {}, "--data-dir is empty"),
    ],
)
def test_an_unclear_choice_is_refused(tmp_path, flags, variables, complaint):
    with reserved_address() as address:
        done = run_paramd(
            "serve", "--listen", address, *flags, cwd=tmp_path, env=environment(**variables)
        )
    assert (done.returncode, os.listdir(tmp_path)) == (1, [])
    assert complaint in done.stderr


def test_a_default_folder_that_cannot_be_used_names_the_cause_and_the_ways_out(tmp_path):
    def refusal():
        with reserved_address() as address:
            done = run_paramd("serve", "--listen", address, cwd=tmp_path)
        assert done.returncode == 1
        assert all(way in done.stderr for way in ("paramd-data", "--data-dir", "--in-memory"))
        return done.stderr

    (tmp_path / "paramd-data").write_text("mine")
    assert "cannot make the folder" in refusal()
    assert (tmp_path / "paramd-data").read_text() == "mine"
    (tmp_path / "paramd-data").unlink()
    with reserved_address() as address, serving("--listen", address, cwd=tmp_path):
        paramd.connect(address)
        assert "another server uses" in refusal()


def test_a_local_cluster_stores_only_in_a_folder_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARAMD_DATA_DIR", "elsewhere")
    for options, folders in [({}, []), ({"flags": ["--data-dir=mine"]}, ["mine"])]:
        with paramd.LocalCluster(2, **options) as cluster:
            paramd.connect(cluster.address).open_job("j", optimizer="sgd").close()
        assert os.listdir(tmp_path) == folders
