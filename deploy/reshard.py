#!/usr/bin/env python3
"""Changes the number of shards of a Helm release. It needs helm and kubectl, and deletes no data.

It checkpoints every job, stops the shards, gives each new shard the checkpoint files that it lacks,
and starts the new shards. If it is interrupted, run it again.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

CHART = Path(__file__).resolve().parent / "helm/paramd"
# A file takes its name only when it is whole, so one that is there need not be copied again.
RECEIVE = """
set -e
mkdir -p "${1%/*}"
cat >"$1.part"
[ "$(sha256sum <"$1.part")" = "$2" ] || { echo "$1 arrived damaged" >&2; rm "$1.part"; exit 1; }
sync "$1.part"
mv "$1.part" "$1"
sync -f "$1"
"""


def run(*command: str, **options: Any) -> str:
    ended = subprocess.run(command, stdout=subprocess.PIPE, check=False, **options)
    if ended.returncode != 0:
        sys.exit(f"reshard: {command[0]} failed with status {ended.returncode}")
    return str(ended.stdout.decode())


def is_ready(pod: Any) -> bool:
    conditions = {one["type"]: one["status"] for one in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class Release:
    def __init__(self, name: str, namespace: str | None, timeout: float) -> None:
        self.name = name
        self._timeout = timeout
        scope = ["--namespace", namespace] if namespace else []
        self._kubectl = ["kubectl", *scope]
        self._helm = ["helm", *scope]
        self._selector = f"app.kubernetes.io/instance={name},app.kubernetes.io/component=shard"
        self._check_chart()
        self._pod_prefix = self._stateful_set()["metadata"]["name"]

    def values(self) -> Any:
        return json.loads(run(*self._helm, "get", "values", self.name, "--all", "--output=json"))

    def in_shard(self, shard: int, *command: str, stdin: bool = False) -> list[str]:
        pod = f"{self._pod_prefix}-{shard}"
        return [*self._kubectl, "exec", f"--stdin={str(stdin).lower()}", pod, "--", *command]

    def steps(self) -> dict[str, int]:
        asking = self.in_shard(0, "paramd", "status", "--json", f"--timeout={self._timeout}")
        return {job["name"]: job["step"] for job in json.loads(run(*asking))["jobs"]}

    def checkpoint(self, job: str) -> None:
        run(*self.in_shard(0, "paramd", "checkpoint", f"--timeout={self._timeout}", "--", job))

    def restart(self, shards: int, *, maintenance: bool) -> None:
        settings = f"shards={shards},maintenance={str(maintenance).lower()}"
        run(*self._helm, "upgrade", self.name, str(CHART), "--reuse-values", "--set", settings)
        self._await("the new settings", self._has_seen_settings)
        # kubectl's own wait may never end once a new pod has taken the name of an old one.
        run(*self._kubectl, "delete", "pod", "--selector", self._selector, "--wait=false")
        self._await("the pods", lambda: self._has_ready_pods(shards))

    def _check_chart(self) -> None:
        """Another version of the chart would change the image as well."""
        installed = json.loads(run(*self._helm, "get", "metadata", self.name, "--output=json"))
        line = re.compile(rf"^version: {re.escape(installed['version'])}$", re.MULTILINE)
        if not line.search((CHART / "Chart.yaml").read_text()):
            sys.exit(f"reshard: use the checkout of the release's version, {installed['version']}")

    def _stateful_set(self) -> Any:
        return self._list("statefulset")[0]

    def _list(self, kind: str) -> Any:
        found = run(*self._kubectl, "get", kind, "--selector", self._selector, "--output=json")
        return json.loads(found)["items"]

    def _has_seen_settings(self) -> bool:
        found = self._stateful_set()
        return bool(found["status"].get("observedGeneration") == found["metadata"]["generation"])

    def _has_ready_pods(self, count: int) -> bool:
        """The StatefulSet's own counts include pods that are stopping."""
        pods = self._list("pod")
        return len(pods) == count and all(is_ready(pod) for pod in pods)

    def _await(self, what: str, has_come: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        while not has_come():
            if time.monotonic() > deadline:
                sys.exit(f"reshard: waited {self._timeout:g} s for {what}; see their logs")
            time.sleep(1)


def files_of(release: Release, shard: int) -> set[PurePosixPath]:
    finding = ["find", "/data", "-name", "lost+found", "-prune", "-o"]
    found = run(*release.in_shard(shard, *finding, "-path", "/data/jobs/*", "-type", "f", "-print"))
    return {PurePosixPath(line) for line in found.splitlines()}


def copy(release: Release, path: PurePosixPath, source: int, target: int) -> None:
    print(f"Copying {path} from shard {source} to {target}", flush=True)
    digest = run(*release.in_shard(source, "sh", "-c", 'sha256sum <"$1"', "sh", str(path))).strip()
    receiving = release.in_shard(target, "sh", "-c", RECEIVE, "sh", str(path), digest, stdin=True)
    with subprocess.Popen(
        release.in_shard(source, "cat", str(path)), stdout=subprocess.PIPE
    ) as cat:
        run(*receiving, stdin=cat.stdout)


def spread_checkpoints(release: Release, volumes: int, shards: int) -> None:
    held = [files_of(release, shard) for shard in range(volumes)]
    # Only shard 0 knows which checkpoints count. A volume that was idle may hold others.
    published = {path.parent for path in held[0] if path.name == "manifest.json"}
    sources = {
        path: shard
        for shard, paths in enumerate(held)
        for path in paths
        if path.parent in published and path.suffix == ".safetensors"
    }
    for target in range(shards):
        for path in sorted(sources.keys() - held[target]):
            copy(release, path, sources[path], target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("shards", type=int)
    parser.add_argument("--namespace", "-n")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each stage")
    arguments = parser.parse_args()
    if not 1 <= arguments.shards <= 1024:
        parser.error("the number of shards must be 1 to 1024")

    release = Release(arguments.release, arguments.namespace, arguments.timeout)
    values = release.values()
    before = {} if values["maintenance"] else release.steps()
    for job, step in before.items():
        print(f"Checkpointing {job}, at step {step}", flush=True)
        release.checkpoint(job)

    volumes = max(values["shards"], arguments.shards)
    print("Stopping the shards", flush=True)
    release.restart(volumes, maintenance=True)
    spread_checkpoints(release, volumes, arguments.shards)
    print("Starting the new shards", flush=True)
    release.restart(arguments.shards, maintenance=False)

    after = release.steps()
    for job, step in after.items():
        print(f"{job} is at step {step}")
    if behind := [job for job, step in before.items() if after.get(job, -1) < step]:
        sys.exit(f"reshard: these jobs have gone back; see shard 0's log: {', '.join(behind)}")


if __name__ == "__main__":
    main()
