"""The build refuses dependencies that run back. These are planted in a project of three layers."""

import subprocess
import sys

import pytest
from support.common import ROOT

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(planted CXX)
include("{ROOT}/cmake/layers.cmake")
include(layers.cmake)
paramd_check_layers()
"""
LAYERS = """
paramd_add_layer(paramd_base common/base)
paramd_add_layer(paramd_leader server/leader PUBLIC paramd_base)
paramd_add_layer(paramd_rpc server/rpc PUBLIC paramd_leader)
"""
BASE, LEADER, RPC = "common/base/base.cc", "server/leader/leader.cc", "server/rpc/rpc.cc"
FILES = {
    "CMakeLists.txt": PROJECT,
    "layers.cmake": LAYERS,
    "proto/a.proto": "",
    "common/base/base.h": "int Base();\n",
    BASE: "int Base() { return 1; }\n",
    "server/leader/leader.h": "int Leader();\n",
    LEADER: '#include "common/base/base.h"\nint Leader() { return Base(); }\n',
    "server/rpc/rpc.h": "int Rpc();\n",
    RPC: '#include "server/leader/leader.h"\nint Rpc() { return Leader(); }\n',
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Builds the project with some text added to its files. Returns the complaints, if it fails."""
    root = tmp_path_factory.mktemp("planted")
    python = f"-DPython_EXECUTABLE={sys.executable}"
    commands = (["cmake", "-B", "build", "-G", "Ninja", python], ["cmake", "--build", "build"])

    def build(added):
        for name in FILES | added:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(FILES.get(name, "") + added.get(name, ""))
        try:
            for command in commands:
                done = subprocess.run(command, cwd=root, capture_output=True, text=True)
                if done.returncode != 0:
                    return " ".join((done.stdout + done.stderr).split())
            return ""
        finally:
            for name in added.keys() - FILES.keys():
                (root / name).unlink()

    return build


def test_dependencies_that_run_down_are_built(build):
    uses_grpc = 'extern "C" void grpc_init();\nvoid Start() { grpc_init(); }\n'
    assert build({RPC: uses_grpc}) == ""


@pytest.mark.parametrize(
    ("added", "complaint"),
    [
        ({BASE: '#include "server/rpc/rpc.h"\n'}, "server/rpc/rpc.h: No such file"),
        (
            {BASE: '#include "../../server/rpc/rpc.h"\n'},
            'paramd_base includes "../../server/rpc/rpc.h", which is not a plain path',
        ),
        (
            {BASE: "int Rpc();\nint Back() { return Rpc(); }\n"},
            "paramd_base uses Rpc() of paramd_rpc, which is not a layer below it",
        ),
        (
            {"layers.cmake": "paramd_add_layer(paramd_a common/base PUBLIC paramd_b)"},
            "paramd_a cannot link paramd_b, which is not a layer below it",
        ),
        (
            {"layers.cmake": "target_link_libraries(paramd_base PRIVATE paramd_rpc)"},
            "paramd_base links a layer that links it",
        ),
        (
            {"layers.cmake": "target_link_libraries(paramd_rpc PRIVATE paramd_base)"},
            "paramd_rpc links paramd_base, but includes nothing from common/base",
        ),
        (
            {"common/base/base.h": '#include "grpc/status.h"\n'},
            "paramd_leader must do without gRPC, but common/base/base.h includes grpc/status.h",
        ),
        (
            {BASE: 'extern "C" void grpc_init();\nvoid Start() { grpc_init(); }\n'},
            "paramd_base must do without gRPC, but uses grpc_init",
        ),
        ({"proto/codec.h": ""}, "proto/codec.h: proto/ is only for .proto files"),
    ],
    ids=["include", "dots", "symbol", "link", "cycle", "unused", "grpc.h", "grpc.so", "proto"],
)
def test_a_planted_dependency_is_refused(build, added, complaint):
    assert complaint in build(added)


def test_the_leader_must_be_pure(build):
    uses = [
        ("a lock", "absl/synchronization/mutex.h", "absl::Mutex().Lock()", "Mutex::Lock"),
        ("a lock", "mutex", "std::mutex().lock()", "pthread_mutex_lock"),
        ("a thread", "thread", "std::thread(Base).join()", "std::thread::join"),
        ("a clock", "absl/time/clock.h", "absl::Now()", "::Now"),
        ("a clock", "chrono", "std::chrono::steady_clock::now()", "steady_clock::now"),
        ("a file", "cstdio", 'std::fopen("a", "r")', "fopen"),
        ("a file", "fstream", 'std::ifstream("a").get()', "basic_ifstream"),
        ("a log", "iostream", "std::cerr << 1", "std::cerr"),
        ("a random device", "random", "std::random_device()()", "std::random_device"),
    ]
    source = "".join(
        f"#include <{header}>\nvoid Use{number}() {{ {code}; }}\n"
        for number, (_, header, code, _) in enumerate(uses)
    )
    complaints = build({LEADER: source}).split("paramd_leader must be pure, but uses ")
    for what, _, _, symbol in uses:
        assert any(line.startswith(what) and symbol in line for line in complaints), symbol
