"""Real torchrun agents on loopback, each with one worker that steps until it is told to stop."""

import json
import os
import signal
import subprocess
import sys

from support.common import eventually

# Follows a program that defines `optimizer` and `step()`.
_LOOP = """
import json, os, pathlib, time
folder, rank = pathlib.Path(__file__).parent, os.environ["RANK"]
opening = {
    "agent": os.getppid(),
    "rank": int(rank),
    "size": int(os.environ["WORLD_SIZE"]),
    "restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
    "created": optimizer.job.created,
    "step": optimizer.job.step,
}
with open(folder / "openings", "a") as file:
    print(json.dumps(opening), file=file)
deadline = time.monotonic() + 250
while not (folder / "finish").exists() and time.monotonic() < deadline:
    if (folder / f"fail-{rank}").exists():
        (folder / f"fail-{rank}").unlink()
        os._exit(1)
    step()
    with open(folder / "steps", "a") as file:
        print(optimizer.last_result.step, optimizer.last_result.workers, file=file)
    time.sleep(0.05)
"""


class Launch:
    def __init__(self, folder, program, options, flags, store=None):
        folder.mkdir()
        (folder / "train.py").write_text(f"OPTIONS = {options!r}\n{program}{_LOOP}")
        for name in ("openings", "steps", "log"):
            (folder / name).touch()
        self._folder, self._flags, self._store, self._agents = folder, flags, store, []

    def add_agent(self):
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        command += [f"--log-dir={self._folder / 'logs'}", *self._flags]
        variables = {}
        if self._store is not None:
            command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self._store}"]
            settings = f"is_host={int(not self._agents)},last_call_timeout=1,keep_alive_interval=1"
            command.append(f"--rdzv-conf={settings}")
        if "--nnodes=1:2" in self._flags:
            # With a shared store, torchrun leaves an agent that joins late waiting for its address.
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with (self._folder / "log").open("a") as log:
            agent = subprocess.Popen(
                [*command, self._folder / "train.py"], env=os.environ | variables, stderr=log
            )
        self._agents.append(agent)
        return agent

    def remove_agent(self):
        agent = self._agents.pop()
        agent.send_signal(signal.SIGTERM)
        try:
            agent.wait(60)
        finally:
            agent.kill()

    def fail_rank(self, rank):
        (self._folder / f"fail-{rank}").touch()

    def rank_of_agent(self, number):
        pid = self._agents[number].pid
        return [opening["rank"] for opening in self.openings() if opening["agent"] == pid][-1]

    def await_steps(self, workers):
        """Returns the job's step once it has made some more of so many ranks."""
        before = len(self._lines("steps"))

        def made():
            assert all(agent.poll() is None for agent in self._agents)
            steps = [line.split() for line in self._lines("steps")[before:]]
            return [int(step) for step, count in steps if int(count) == workers]

        eventually(lambda: len(made()) >= 6, seconds=120)
        return max(made())

    def finish(self):
        (self._folder / "finish").touch()
        assert [agent.wait(60) for agent in self._agents] == [0] * len(self._agents)

    def openings(self):
        return [json.loads(line) for line in self._lines("openings")]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        while self._agents:
            self.remove_agent()
        print((self._folder / "log").read_text())

    def _lines(self, name):
        return (self._folder / name).read_text().split("\n")[:-1]
