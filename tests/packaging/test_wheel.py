"""The wheel, installed in a new environment outside the checkout."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import numpy as np
import pytest
from support.common import ROOT, program_in, reserved_address, together
from support.machines import needs_etcd

import paramd

# Without a warm ccache the wheel is a whole build.
pytestmark = pytest.mark.timeout(1800)

# What the manylinux standard says that every system has.
SYSTEM_LIBRARY = re.compile(
    r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|z|gcc_s|atomic|stdc\+\+))\.so"
)

TRAIN = """
import numpy, paramd
with paramd.LocalCluster(2) as cluster:
    job = paramd.connect(cluster.address).open_job(
        "j", optimizer={"type": "sgd", "lr": 1}, dense={"w": numpy.zeros(2)}
    )
    assert job.push_pull({"w": [1, -2]}).weights["w"].tolist() == [-1, 2]
"""

USE_OTHERS = """
import grpc, torch, tensorflow as tf
from concurrent.futures import ThreadPoolExecutor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
server = grpc.server(ThreadPoolExecutor(1))
health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
port = server.add_insecure_port("127.0.0.1:0")
server.start()
with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
    assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
server.stop(None).wait()
assert torch.ones(3).sum() == 3
assert tf.function(tf.reduce_sum)(tf.ones(3)) == 3
"""


def run(*command, cwd=None, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PARAMD_SERVER")}
    return subprocess.run(
        command, cwd=cwd, env=inherited | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # The same flags as the build under test, whose objects ccache then has. It has none of nvcc's.
    cache = (ROOT / "build/CMakeCache.txt").read_text()
    [werror] = re.findall(r"^PARAMD_WERROR:\w+=(.*)", cache, re.MULTILINE)
    folder = tmp_path_factory.mktemp("dist")
    output = run(ROOT / "scripts/wheel", folder, PARAMD_WERROR=werror, PARAMD_CUDA="OFF")
    return Path(output.strip())


@pytest.fixture(scope="module")
def prefix(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("an environment")
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "-q", "--no-index", "--no-deps", wheel)
    # Lends it NumPy and the frameworks. The .pth that leads to the checkout is not followed.
    (site_packages(folder) / "lent.pth").write_text(str(Path(np.__file__).parents[1]))
    return folder


def site_packages(prefix):
    return Path(sysconfig.get_path("platlib", "venv", {"base": prefix, "platbase": prefix}))


def python(prefix, program):
    return run(prefix / "bin/python", "-I", "-c", program, cwd=prefix)


def test_it_holds_every_source_and_says_what_it_needs(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        about = message_from_bytes(archive.read(f"paramd-{paramd.__version__}.dist-info/METADATA"))
    sources = ROOT / "client/python"
    assert {str(path.relative_to(sources)) for path in sources.rglob("*.py")} <= names
    assert {
        "paramd/py.typed",
        "paramd/_core.pyi",
        "paramd/_pooling.pyi",
        "paramd/bin/paramd",
    } <= names
    assert not [name for name in names if name.endswith((".a", ".h", ".pyc"))]
    assert "manylinux" in wheel.name
    assert sorted(about.get_all("Provides-Extra")) == ["keras", "torch"]
    required = [line for line in about.get_all("Requires-Dist") if "extra" not in line]
    assert [line.split(">")[0].replace("-", "_") for line in required] == ["ml_dtypes", "numpy"]


def test_it_trains_on_its_own_server_and_imports_no_framework(prefix):
    report = """
import sys
assert not {"torch", "tensorflow", "keras", "grpc"} & sys.modules.keys()
print(paramd.local_cluster.server_program())
"""
    assert python(prefix, TRAIN + report) == f"{site_packages(prefix)}/paramd/bin/paramd\n"


@needs_etcd
def test_it_runs_replicas(prefix):
    assert python(prefix, program_in("docs/replicas.md")) == "2\n"


def test_it_links_only_its_own_libraries_and_those_of_every_system(prefix):
    package = site_packages(prefix) / "paramd"
    [extension] = package.glob("_core*.so")
    for program in (extension, package / "bin/paramd"):
        found = re.findall(r"(\S+) => (.*?)(?: \(0x|$)", run("ldd", program), re.MULTILINE)
        carried = {name for name, path in found if path.startswith(str(prefix))}
        assert any(name.startswith("libgrpc") for name in carried)
        assert [n for n, _ in found if n not in carried and not SYSTEM_LIBRARY.match(n)] == []
        assert not [name for name in carried if re.search("torch|tensorflow|python", name)]
    assert run("nm", "-D", "--defined-only", "-j", extension).split() == ["PyInit__core"]


def test_its_pooling_works_and_needs_neither_grpc_nor_pytorch(prefix):
    [extension] = (site_packages(prefix) / "paramd").glob("_pooling*.so")
    assert not re.search("lib(grpc|protobuf|torch|c10)", run("ldd", extension))
    assert run("nm", "-D", "--defined-only", "-j", extension).split() == ["PyInit__pooling"]
    program = """
import numpy, paramd._pooling
print(*paramd._pooling.deduplicate(numpy.array([7, 3, 7]), None))
"""
    assert python(prefix, program) == "[3 7] [1 0 1]\n"


def test_it_works_before_and_after_torch_tensorflow_and_grpcio(prefix):
    outputs = together(
        lambda: python(prefix, TRAIN + USE_OTHERS + TRAIN + "print('first')"),
        lambda: python(prefix, USE_OTHERS + TRAIN + USE_OTHERS + "print('last')"),
    )
    assert outputs == ["first\n", "last\n"]


def test_the_command_is_the_server_itself(prefix):
    command = prefix / "bin/paramd"
    version = f"paramd {paramd.__version__}"
    assert run(command, "--version", PARAMD_SERVER=str(command)).startswith(version)
    assert run(prefix / "bin/python", "-Im", "paramd", "--version").startswith(version)
    with (
        reserved_address() as address,
        subprocess.Popen([command, "serve", "--in-memory", "--listen", address]) as server,
    ):
        try:
            assert paramd.connect(address).list_jobs() == []
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_a_type_checker_reads_its_types(prefix):
    program = "import paramd; reveal_type(paramd.connect().list_jobs())"
    mypy = [sys.executable, "-m", "mypy", "--python-executable", prefix / "bin/python"]
    assert re.search(
        r'"(builtins\.)?list\[(builtins\.)?str\]"', run(*mypy, "-c", program, cwd=prefix)
    )
