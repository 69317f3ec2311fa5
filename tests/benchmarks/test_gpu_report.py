"""The verdicts of scripts/gpu-check, on made-up times."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def report(tmp_path):
    def run(gpu="NVIDIA H100", qhm_speed=0.85, foreach_ms=6, fused_ms=2, device="cuda"):
        speeds = {"adan": 0.9, "adabound": 0.9, "qhm": qhm_speed, "adam": 0.9}
        runs = [
            {"name": f"{rule}/iterations:41", "ours_ms": 2, "peer_ms": 4, "speed": speed}
            for rule, speed in speeds.items()
        ]
        torch = {"device": device, "parameters": 1e9, "ms": {"adan": foreach_ms, "adam": fused_ms}}
        (tmp_path / "ours").write_text(json.dumps({"context": {"gpu": gpu}, "benchmarks": runs}))
        (tmp_path / "torch").write_text(json.dumps(torch))
        command = [sys.executable, Path(__file__).with_name("gpu_report.py"), "ours", "torch"]
        result = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        return result.returncode, result.stdout

    return run


def test_targets_that_are_just_met(report):
    status, text = report()
    assert (status, text.count("  met\n")) == (0, 5)
    assert "copy bandwidth 2.00 TB/s" in text


@pytest.mark.parametrize("miss", [{"qhm_speed": 0.84}, {"foreach_ms": 5.9}, {"fused_ms": 1.9}])
@pytest.mark.parametrize(("gpu", "expected"), [("NVIDIA H100", 1), ("NVIDIA A100", 0)])
def test_a_miss_is_shown_and_fails_only_on_the_target_gpu(report, miss, gpu, expected):
    status, text = report(gpu, **miss)
    assert (status, text.count("MISSED")) == (expected, 1)


@pytest.mark.parametrize("rehearsal", [{"gpu": "simulated GPU"}, {"device": "cpu"}])
def test_a_rehearsal_shows_no_speed(report, rehearsal):
    assert report(**rehearsal) == (
        0,
        "All 5 ratios can be formed. None is shown, as they are not a GPU's.\n",
    )
