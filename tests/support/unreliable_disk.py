"""A data folder that fills up, stalls and loses power. unreliable_disk.cc is the servers' side."""

import contextlib
import os
import shutil
import subprocess

from support.common import ROOT


class UnreliableDisk:
    def __init__(self, folder, monkeypatch):
        self.path = folder / "data"
        self._control = folder / "control"
        self.path.mkdir()
        self._environment = {
            "UNRELIABLE_DISK": str(self._control),
            "LD_PRELOAD": str(ROOT / "build/tests/libunreliable_disk.so"),
        }
        self._settle()
        for name, value in self._environment.items():
            monkeypatch.setenv(name, value)

    def full(self, paths):
        return self._rule("full", paths)

    def held(self, paths):
        return self._rule("held", paths)

    def free(self, size):
        return self._rule("free", str(size))

    def size(self, size):
        return self._rule("size", str(size))

    def lose_power(self, draw):
        """Leaves what was synced, and some of what was appended since. No server may be running."""
        synced = {}
        for line in (self._control / "journal").read_text().split("\n")[:-1]:
            key, *rest = line.split("/")
            synced[key] = rest
        root = next(iter(synced))
        shutil.rmtree(self.path)
        self._rebuild(self.path, root, synced, draw)
        self._settle()

    def _rebuild(self, path, key, synced, draw):
        rest = synced.get(key, [])
        if key.startswith("d"):
            path.mkdir()
            for child, name in zip(rest[::2], rest[1::2], strict=True):
                self._rebuild(path / name, child, synced, draw)
        else:
            kept = self._control / key
            content = kept.read_bytes() if kept.exists() else b""
            size = min(int(rest[0]) if rest else 0, len(content))
            path.write_bytes(content[: draw.choice([size, draw.randint(size, len(content))])])

    def _settle(self):
        """Starts a journal in which all that is there now has been synced."""
        shutil.rmtree(self._control, ignore_errors=True)
        self._control.mkdir()
        (self._control / "journal").touch()
        everything = [self.path, *self.path.rglob("*")]
        subprocess.run(["sync", *everything], env=os.environ | self._environment, check=True)

    @contextlib.contextmanager
    def _rule(self, name, paths):
        (self._control / name).write_text(paths)
        try:
            yield
        finally:
            (self._control / name).unlink()
