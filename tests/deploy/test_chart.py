"""Quick checks of the chart, which need no cluster."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.common import ROOT, run_paramd

CHART = ROOT / "deploy/helm/paramd"
ALL_OPTIONS = ["--values", Path(__file__).with_name("all-options.yaml")]

pytestmark = pytest.mark.skipif(shutil.which("helm") is None, reason="helm is not installed")


def helm(*arguments):
    return subprocess.run(["helm", *arguments], capture_output=True, text=True, check=False)


def render(*options, release="paramd"):
    ended = helm("template", release, CHART, "--namespace=training", *options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.parametrize("options", [[], ALL_OPTIONS], ids=["defaults", "all-options"])
def test_the_chart_passes_lint(options):
    ended = helm("lint", "--strict", CHART, *options)
    assert ended.returncode == 0, ended.stdout


def test_the_chart_has_the_version_of_the_program():
    version = run_paramd("--version").stdout.split()[1]
    assert set(re.findall(r'image: ".*:(.*)"', render(*ALL_OPTIONS))) == {version}


def test_every_variable_of_the_deployments_is_one_that_the_program_reads():
    manual = run_paramd("serve", "--help").stdout + run_paramd("status", "--help").stdout
    known = set(re.findall(r"PARAMD_\w+", manual))
    files = [ROOT / "deploy/compose.yaml", ROOT / "Dockerfile"]
    # CMake's options begin with -D.
    text = render(*ALL_OPTIONS) + "".join(path.read_text() for path in files)
    assert set(re.findall(r"\bPARAMD_\w+", text)) - known == set()


def test_the_grace_period_outlasts_the_last_checkpoint():
    manifests = render("--set=stopTimeout=900")
    assert 'PARAMD_STOP_TIMEOUT, value: "900"' in manifests
    assert "terminationGracePeriodSeconds: 930" in manifests


def test_long_releases_that_begin_alike_get_names_of_their_own():
    names = [
        set(
            re.findall(r"^  name: (.*)", render(*ALL_OPTIONS, release="a" * 52 + end), re.MULTILINE)
        )
        for end in "bc"
    ]
    assert not names[0] & names[1]
    # A Job's pods add their index to its name.
    assert max(map(len, names[0])) + len("-9999") <= 63


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("shards=0", "shards"),
        ("shard=3", "shard"),
        ("tls.mutual=true", "tls.mutual needs tls.existingSecret"),
        ("tls.mutual=true,tls.existingSecret=s,worker.enabled=true", "worker.tlsSecret"),
    ],
)
def test_bad_values_are_refused(settings, message):
    ended = helm("template", "paramd", CHART, "--set", settings)
    assert ended.returncode != 0
    assert message in ended.stderr
