"""Keeps a replica and its job alike. It runs in Python, outside any graph."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from paramd._adapter import weight_files
from paramd._adapter.launch import open_worker
from paramd._arrays import Floats
from paramd.job import Sparse
from paramd.keras import _tables
from paramd.keras._replica import Replica
from paramd.keras._saved import Slots
from paramd.state import OptimizerState

_RECHECK_SECONDS = 1

_log = logging.getLogger("paramd")


class Link:
    """Opens the job with the replica's values. Call `pull` or `overwrite` next."""

    def __init__(
        self,
        replica: Replica,
        keys: Mapping[str, Any],
        fallback_keys: Mapping[str, Any] | None,
        launch: Mapping[str, Any],
    ) -> None:
        self._replica = replica
        files = None
        if launch.get("from_weights") is not None:
            files = weight_files.match(launch["from_weights"], replica.model_names())
        declared = _tables.declarations(
            replica.tables, files, has_seed=launch.get("seed") is not None
        )
        self.worker = open_worker(
            optimizer=keys,
            fallback_optimizer=fallback_keys,
            dense=replica.weights(),
            buffers=replica.exact(replica.buffers),
            **(declared.arguments() if replica.tables else {}),
            **{**launch, "from_weights": files},
        )
        self.job = self.worker.job
        if files is not None and files.outside:
            replica.load_outside(self.job.pull(files.outside))
        status = self.job.describe()
        self.tables = _tables.Tables(replica, self.worker, status, files)
        self.applies_each_push = status.config["mode"].get("accumulate", 1) == 1
        self.has_peers = self.worker.is_sync and status.config["mode"]["max_workers"] > 1
        """Whether other ranks may wait for this one."""
        self._expects_others = (
            self.has_peers
            or self.worker.world_size > 1
            or (launch.get("mode") is not None and not self.worker.is_sync)
        )
        self._saw_others_at: float | None = None
        self.has_own_weights = self.job.created and not self.worker.is_given_weights
        """Whether the job was given the replica's, and has taken no push of this worker since."""
        self._opening_step = status.step
        self._sent_keys = dict((self.worker.has_fallback_optimizer and fallback_keys) or keys)
        self._changed_keys: set[str] = set()
        self._sent_own_keys: dict[str, Any] = {}
        self._late_pushes = 0
        self.step = status.step
        """That of the replica's weights."""

    def is_alone(self) -> bool:
        """Whether nobody else trains the job, or is meant to.

        Steps show that better than seats, which evaluators and dead workers have too.
        """
        seen = self._saw_others_at
        if seen is not None and time.monotonic() > seen + _RECHECK_SECONDS:
            self._saw_others_at = time.monotonic() if self.worker.has_other_workers() else None
        return not self._expects_others and self._saw_others_at is None

    def is_behind(self) -> bool:
        """Whether others have stepped since the replica's weights. It asks the server."""
        return self.job.step > self.step

    def is_untrained(self) -> bool:
        """Whether this worker made the job, and nobody has taken a step in it."""
        return self.job.created and self.job.step == self._opening_step

    def pull(self) -> set[str]:
        """Loads the server's weights and buffers. Returns the names of those that changed."""
        # Asked first, since an edit from a step that looks too new could erase an update.
        self.step = self.job.step
        pulled = self.job.pull(self._replica.names)
        own = self._replica.exact(self._replica.buffers)
        differing = self._replica.load(pulled)
        self.tables.follow()
        if retyped := [name for name, value in own.items() if value.dtype != pulled[name].dtype]:
            self.job.replace_buffers(self._replica.exact(retyped))
        return differing

    def overwrite(self) -> None:
        """Gives the job all that the model holds, as an edit: a launch's workers make it once."""
        self.step = self.job.step
        present = self.job.pull(self._replica.names)
        own = self._replica.exact(self._replica.buffers)
        if retyped := {n: value for n, value in own.items() if value.dtype != present[n].dtype}:
            self.job.replace_buffers(retyped)
        own |= self._replica.weights()
        pairs = {name: (present[name], value) for name, value in own.items()}
        self.has_own_weights = self.job.edit(dense=pairs, base_step=self.step)
        self._replica.mark(self._replica.names)

    def assign(self) -> None:
        self.tables.send_loads()
        self.job.assign(self._replica.weights() | self._replica.exact(self._replica.buffers))
        self._replica.mark(self._replica.names)

    def edit(self, pairs: Mapping[str, tuple[Floats, Floats]]) -> None:
        if pairs:
            self.job.edit(dense=pairs, base_step=self.step)

    def send_changes(self, changed: Iterable[str], *, before_push: bool = False) -> None:
        """And the tables that were loaded. The caller marks the rest."""
        self.tables.send_loads(before_push=before_push)
        names, replica = set(changed), self._replica
        if not names:
            return
        edited = replica.weights(name for name in replica.trained if name in names)
        self.edit({name: (replica.marked_weight(name), value) for name, value in edited.items()})
        if self.worker.is_chief and (
            buffers := [name for name in replica.buffers if name in names]
        ):
            self.job.assign(replica.exact(buffers))

    def averages(self) -> dict[str, Floats]:
        return self.job.pull(self._replica.trained, average=True)

    def load_state(
        self, step: int | None, tensors: Mapping[str, Slots], schedules: str = ""
    ) -> None:
        self.job.load_optimizer_state(OptimizerState(step, schedules, dict(tensors), {}))
        # A peer may have made the same load, and gone on.
        self.step = self.step if step is None else self.job.step

    def forget_keys(self) -> None:
        """Has `configure` send all of them."""
        self._sent_keys, self._sent_own_keys = {}, {}

    def configure(self, keys: Mapping[str, Any], own_keys: Mapping[str, Any]) -> None:
        """Sends the keys of the rule that have changed. `own_keys` are the adapter's, and win."""
        released = self._sent_own_keys.keys() - own_keys.keys()
        changes = {
            key: value
            for key, value in keys.items()
            if key not in own_keys and (value != self._sent_keys.get(key) or key in released)
        }
        has_new_own_keys = self.worker.is_chief and own_keys != self._sent_own_keys
        if changes or has_new_own_keys:
            sent = changes | (dict(own_keys) if has_new_own_keys else {})
            self.job.configure(group="default", optimizer=sent)
            self._sent_keys.update(changes)
            self._changed_keys.update(changes)
            if has_new_own_keys:
                self._sent_own_keys = dict(own_keys)

    def push(
        self,
        gradients: Mapping[str, Floats] | None,
        rows: Sparse,
        rate: float | None,
        loss_scale: float,
    ) -> dict[str, Floats]:
        """Pushes, or else skips, and returns the new weights."""
        # New arrays each time, since TensorFlow may keep them as the variables' memory.
        weights = self.job._allocate(self._replica.trained)
        options = {"lr": rate, "loss_scale": loss_scale, "frozen_tables": self.tables.frozen}
        result = self.worker.push(gradients, rows, weights, options)
        if result.step > self.step + 1:
            self._saw_others_at = time.monotonic()
        self.step, self.has_own_weights = result.step, False
        if result.late and (gradients or rows):
            self._late_pushes += 1
            if self._late_pushes.bit_count() == 1:
                _log.warning(
                    "paramd: this worker's gradient came too late and was dropped (%d so far)",
                    self._late_pushes,
                )
        if self.worker.has_lost_pushes:
            # The recovery may have undone what `configure` sent.
            self._sent_keys = {
                key: value
                for key, value in self._sent_keys.items()
                if key not in self._changed_keys
            }
            self._sent_own_keys = {}
        return weights
