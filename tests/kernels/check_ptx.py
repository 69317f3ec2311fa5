"""Checks what nvcc made of the kernels: check_ptx.py PTXAS FOLDER_OF_KEPT_FILES"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = (Path(__file__).parents[2] / "kernels/rules").glob("*-inl.h")
RULE = re.compile(r"^struct (\w+) \{\n  static constexpr std::string_view kType", re.MULTILINE)
RULES = [rule for source in SOURCES for rule in RULE.findall(source.read_text())]
WIDE = r"\b{}\.global(\.\w+)*\.(v4\.[bfu]32|v2\.[bfu]64)\b"


def faults_in(ptxas, path):
    text = path.read_text()
    architecture = re.search(r"^\.target (\w+)", text, re.MULTILINE)[1]
    with tempfile.NamedTemporaryFile() as cubin:
        command = [ptxas, "--verbose", f"-arch={architecture}", "-o", cubin.name, path]
        report = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr
    usage = r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes"
    local_bytes = {name: sum(map(int, rest)) for name, *rest in re.findall(usage, report)}

    bodies = dict(re.findall(r"\.entry (\w+)\((.*?)^\}\s*(?=^\s*//|^\.|\Z)", text, re.S | re.M))
    updates = [name for name in bodies if "6UpdateE" in name]
    if len(updates) < 18:
        yield f"only {len(updates)} fused passes were found"
    for rule in RULES:
        if not any(f"{len(rule)}{rule}" in name for name in bodies):
            yield f"{rule} has no kernel"
    for name, body in bodies.items():
        if local_bytes[name] > 0:
            yield f"{name} spills or uses local memory"
        slots = re.search(r"RulePasses.*?Li(\d)EE6Update", name)
        if slots:
            arrays = 1 + int(slots[1])
            stores = len(re.findall(WIDE.format("st"), body))
            loads = len(re.findall(r"\bld\.global(\.\w+)*\.v4\.[bf]32\b", body))
            if stores < arrays or loads < arrays + 1:
                yield f"{name} has {loads} wide loads and {stores} wide stores for {arrays} arrays"
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)))
    print(f"{architecture}: {len(bodies)} kernels, at most {registers} registers")


def main():
    paths = sorted(Path(sys.argv[2]).glob("*.ptx"))
    faults = [fault for path in paths for fault in faults_in(sys.argv[1], path)]
    sys.exit("\n".join(faults if paths else ["there is no PTX"]) or 0)


if __name__ == "__main__":
    main()
