"""Runs a test in a network of its own, where it may listen anywhere and reaches nobody else."""

import functools
import os
import subprocess
import sys
import tempfile

from support.common import ROOT

# Addresses that the test's own network has, and that are not loopback.
HOST = "192.0.2.1"
HOST_V6 = "[2001:db8::1]"
INSIDE = "IN_OWN_NETWORK"
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
if os.geteuid() != 0:
    UNSHARE.append("--map-root-user")


def ip(*commands, namespace=None):
    assert os.environ.get(INSIDE)
    scope = ["-netns", namespace] if namespace else []
    subprocess.run(["ip", *scope, "-batch", "-"], input="\n".join(commands), text=True, check=True)


def cover(place, path):
    """Puts `path` in the place of a file or folder of the system, for this test alone."""
    assert os.environ.get(INSIDE)
    subprocess.run(["mount", "--bind", path, place], check=True)


def in_own_network(test):
    @functools.wraps(test)
    def run(**fixtures):
        if os.environ.get(INSIDE):
            ip("link set lo up", f"address add {HOST}/32 dev lo")
            ip(f"address add {HOST_V6.strip('[]')}/128 dev lo nodad")
            test(**fixtures)
            return
        name = os.environ["PYTEST_CURRENT_TEST"].rsplit(" ", 1)[0]
        with tempfile.TemporaryDirectory() as folder:
            pytest = ["-m", "pytest", "-q", "-pno:cacheprovider", f"--basetemp={folder}", name]
            is_long = fixtures.get("soak", False)
            if is_long:
                pytest += ["--soak", "--timeout=0", "--capture=no"]
            done = subprocess.run(
                [*UNSHARE, sys.executable, *pytest],
                cwd=ROOT,
                env=os.environ | {INSIDE: "1"},
                capture_output=True,
                text=True,
                timeout=3000 if is_long else 200,
                check=False,
            )
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stdout)

    return run
