"""Lightning, the Trainer, Accelerate and torch.distributed.checkpoint, on one rank and on two.

Importing them takes most of the time, so one launch runs all of the programs in frameworks/.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.common import reserved_address, together

RESUMED = [
    "lightning_resumed",
    "lightning_resumed_with_averages",
    "lightning_fabric_resumed",
    "trainer_resumed",
    "trainer_resumed_with_an_optimizer_made_first",
    "trainer_resumed_with_tied_weights",
    "accelerate_resumed",
    "distributed_checkpoint_resumed",
]
# Lightning's come first, since its launcher starts the second rank.
PROGRAMS = [
    "lightning_with_one_line_swapped",
    "lightning_stochastic_weight_averaging",
    "lightning_lr_find",
    "lightning_clipping_under_mixed_precision",
    "lightning_fitting_again_from_the_weights_of_a_checkpoint",
    *RESUMED,
    "trainer_loading_the_best_model",
]
CASES = [
    (program, variant)
    for program in PROGRAMS
    for variant in ("dense", "table")
    if (program, variant) != ("trainer_resumed_with_tied_weights", "table")
]

pytestmark = pytest.mark.parametrize("ranks", [1, 2], ids=["1-rank", "2-ranks"])


@pytest.fixture(scope="module")
def results(request, clusters, tmp_path_factory):
    """Gives, for each rank, what a program's runs have ended with."""
    folder = tmp_path_factory.mktemp("frameworks")
    chosen = [i.callspec.params for i in request.session.items if i.module is request.module]

    def launch(ranks):
        wanted = {(one["program"], one["variant"]) for one in chosen if one["ranks"] == ranks}
        if not wanted:
            return
        cases = [case for case in CASES if case in wanted or case == CASES[0]]
        listed = [f"{name}/{one}" for name, variant in cases for one in (variant, "torch")]
        command = [sys.executable, Path(__file__).parent / "frameworks/run.py", folder, str(ranks)]
        command += [f"{clusters[1].address},{clusters[3].address}", *dict.fromkeys(listed)]
        with reserved_address() as store:
            host, port = store.split(":")
            variables = {"MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            variables |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
            done = subprocess.run(
                command, env=os.environ | variables, capture_output=True, text=True, timeout=280
            )
        assert done.returncode == 0, done.stderr[-5000:]

    together(lambda: launch(1), lambda: launch(2))

    def load(program, variant, ranks):
        loaded = [torch.load(folder / f"{program}-{variant}-{ranks}-{r}.pt") for r in range(ranks)]
        for failure in loaded:
            if isinstance(failure, str):
                pytest.fail(failure, pytrace=False)
        return loaded

    return load


def models(runs):
    return {run: ending["model"] for run, ending in runs.items()}


@pytest.mark.parametrize(("program", "variant"), CASES)
def test_it_ends_as_with_pytorchs_optimizer_and_so_does_its_job(results, program, variant, ranks):
    ours, theirs = results(program, variant, ranks), results(program, "torch", ranks)
    for actual, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(models(actual), models(expected), rtol=5e-5, atol=1e-5)
    for ending in ours[0].values():
        if "job" in ending:
            # A job names tied weights from the smallest module that has them all.
            held = {k.removeprefix("transformer."): v for k, v in ending["model"].items()}
            left = {k.removeprefix("transformer."): v for k, v in ending["job"].items()}
            torch.testing.assert_close(left, held, rtol=0, atol=0)


@pytest.mark.parametrize(("program", "variant"), [case for case in CASES if case[0] in RESUMED])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(results, program, variant, ranks):
    for runs in map(models, results(program, variant, ranks)):
        unbroken = runs.pop("unbroken")
        assert list(runs) == ["its job", "a new server", "no named job"]
        torch.testing.assert_close(runs, dict.fromkeys(runs, unbroken), rtol=0, atol=0)
