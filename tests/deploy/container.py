"""A container made with bubblewrap: PID 1, not root, on a read-only root, on a host of Network."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from support.common import ROOT

from deploy.network import ROUTER
from paramd.local_cluster import server_program

USER = 10001
DOCKERFILE = ROOT / "Dockerfile"


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


@dataclass
class Image:
    files: dict[str, Path]
    environment: dict[str, str]
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    health_check: list[str] = field(default_factory=list)

    @classmethod
    def built(cls, name, stack):
        """One that scripts/check-image has built."""
        container = buildah("from", "--pull-never", name)
        stack.callback(buildah, "rm", container)
        root = Path(buildah("mount", container))
        config = json.loads(buildah("inspect", "--type=image", name))["Docker"]["config"]
        assert config["User"] == f"{USER}:{USER}"
        # The entries of /etc go in one by one, so that more can be mounted beside them.
        paths = [*root.iterdir(), *(root / "etc").iterdir()]
        left_out = {"dev", "etc", "proc", "sys", "hosts", "resolv.conf"}
        return cls(
            {f"/{path.relative_to(root)}": path for path in paths if path.name not in left_out},
            dict(variable.split("=", 1) for variable in config["Env"]),
            config.get("Entrypoint") or [],
            config.get("Cmd") or [],
            config.get("Healthcheck", {}).get("Test", [])[1:],
        )

    @classmethod
    def of_checkout(cls, folder):
        """This checkout's server, Python and examples, laid out as in the images."""
        (folder / "bin").mkdir(parents=True)
        for name, command in {
            "paramd": server_program(),
            "python": sys.executable,
            "torchrun": f"{sys.executable} -m torch.distributed.run",
        }.items():
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        (folder / "passwd").write_text(f"paramd:x:{USER}:{USER}::/tmp:/bin/sh\n")
        system = ["usr", "bin", "lib", "lib64", "etc/alternatives", "etc/ld.so.cache"]
        packages = [Path(path) for path in sys.path if path.endswith("site-packages")]
        paths = [*(Path("/", name) for name in system), ROOT, *packages]
        files = {str(path): path for path in paths if path.exists()} | {
            "/etc/passwd": folder / "passwd",
            "/opt/paramd/bin": folder / "bin",
            "/opt/paramd/examples": ROOT / "examples",
        }
        settings = re.search(r"^ENV (PARAMD_LISTEN=.*)", DOCKERFILE.read_text(), re.MULTILINE)[1]
        variables = dict(setting.split("=") for setting in settings.split())
        return cls(files, variables | {"PATH": "/opt/paramd/bin:/usr/bin"})


def make_volume(path):
    path.mkdir(parents=True, exist_ok=True)
    os.chown(path, USER, USER)
    return path


class Container:
    def __init__(
        self,
        image,
        host,
        command,
        *,
        log,
        environment=(),
        volumes=(),
        read_only=(),
        temporary=(),
        hostname="container",
        search=None,
    ):
        self.log = log
        self._environment = image.environment | dict(environment)
        etc = Path(tempfile.mkdtemp(dir=log.parent))
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n{host.address} {hostname}\n")
        searching = f"search {search}\noptions ndots:5\n" if search else ""
        (etc / "resolv.conf").write_text(f"nameserver {ROUTER}\n{searching}")
        fixed = image.files | {f"/etc/{path.name}": path for path in etc.iterdir()}
        fixed |= dict(read_only)

        mounts = ["--proc", "/proc", "--dev", "/dev"]
        places = {place: ["--ro-bind", path] for place, path in fixed.items()}
        places |= {
            place: ["--symlink", to.readlink()] for place, to in fixed.items() if to.is_symlink()
        }
        places |= {place: ["--bind", path] for place, path in dict(volumes).items()}
        places |= {place: ["--perms", "1777", "--tmpfs"] for place in ["/dev/shm", *temporary]}
        # Outer ones first, since the checkout may lie in /tmp.
        for place in sorted(places):
            # bubblewrap would make these for root alone.
            for parent in reversed(Path(place).parents[:-1]):
                mounts += ["--dir", parent]
            mounts += [*places[place], place]
        reading, writing = os.pipe()
        alone = ["--unshare-pid", "--as-pid-1", "--unshare-uts", "--hostname", hostname]
        wrapping = ["bwrap", *alone, *mounts, "--remount-ro", "/", "--info-fd", str(writing)]
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [
                    "nsenter",
                    f"--net=/run/netns/{host.namespace}",
                    *wrapping,
                    *self._as_user(command),
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                cwd="/",
            )
        os.close(writing)
        with os.fdopen(reading) as information:
            self._pid = json.load(information)["child-pid"]

    def _as_user(self, command):
        dropping = [f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--no-new-privs"]
        variables = [f"{name}={value}" for name, value in self._environment.items()]
        return ["setpriv", *dropping, "env", "-i", *variables, *command]

    def entering(self, *command):
        """The command line that runs this inside the container."""
        places = ["--mount", "--net", "--pid", "--uts", "--root", "--wd"]
        return ["nsenter", f"--target={self._pid}", *places, *self._as_user(command)]

    def run(self, *command):
        return subprocess.run(
            self.entering(*command), capture_output=True, text=True, timeout=120, check=False
        )

    @property
    def status(self):
        return self._process.poll()

    def wait(self, seconds):
        return self._process.wait(seconds)

    def stop(self, grace_seconds):
        """Sends SIGTERM, and SIGKILL after the grace period. Returns the exit status."""
        if self.status is None and grace_seconds > 0:
            os.kill(self._pid, signal.SIGTERM)
        try:
            return self.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            os.kill(self._pid, signal.SIGKILL)
            return self.wait(30)
