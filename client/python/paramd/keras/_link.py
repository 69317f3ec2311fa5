"""The part of a step that talks to the server. It runs in Python, outside any graph."""

import logging
import math
import warnings
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from paramd import _launch, _model_weights
from paramd._arrays import Floats
from paramd.errors import ConfigWarning
from paramd.keras._replica import Replica
from paramd.results import PushResult

# A key that moves with the step is sent again once it is this far off.
_DRIFT = 1e-3

_log = logging.getLogger("paramd")


def _rebased(base: Floats, own: Floats, current: Floats) -> Floats:
    """`current` with as much of the change from `base` to `own` as it does not have yet.

    Sending `own` would undo the peers' steps. Adding the whole change would overshoot, since they
    make much the same one.
    """
    change = own.astype(np.float64) - base
    size = np.vdot(change, change)
    made = np.clip(np.vdot(current - base, change) / size, 0, 1) if size else 1
    return np.asarray(current + (1 - made) * change, np.float32)


class Link:
    """Opens the job with the replica's values. Call `pull` next."""

    def __init__(
        self, replica: Replica, rule: Mapping[str, Any], launch: Mapping[str, Any], start_step: int
    ) -> None:
        self._replica = replica
        files = None
        if launch.get("from_weights") is not None:
            files = _model_weights.match(launch["from_weights"], replica.model_names())
        self.worker = _launch.open_worker(
            optimizer=rule,
            dense=replica.read(replica.trained),
            buffers=replica.read(replica.buffers),
            **{"start_step": start_step, **launch, "from_weights": files},
        )
        self.job = self.worker.job
        if files is not None and files.outside:
            replica.load_outside(self.job.pull(files.outside))
        self._first_step = int(launch.get("start_step", start_step if self.job.created else 0))
        self._sent_keys = dict(rule)
        self._changed_keys: set[str] = set()
        self._sent_step_keys: dict[str, float] = {}
        self._all_are_in_step = self.worker.is_sync
        self._sum: dict[str, Floats] = {}
        self._summed = 0
        self._averaged_at: int | None = None
        self._has_just_refused = False
        self._bases: dict[str, Floats] = {}
        self._late_pushes = 0
        self.step = 0
        self.batches = 0
        """Those that count towards the next push."""
        self.last_result: PushResult | None = None

    @property
    def next_update(self) -> int:
        """The t of the formulas."""
        return max(self.step - self._first_step, 0) + 1

    def pull(self) -> set[str]:
        """Loads the server's weights and buffers. Returns the names of those that changed."""
        pulled = self.job.pull(self._replica.trained + self._replica.buffers)
        differing = self._replica.load(pulled)
        self._replica.mark()
        self._keep_bases(pulled)
        self._averaged_at, self._has_just_refused = None, False
        self.step = self.job.step
        return differing

    def restore(self) -> dict[str, Floats]:
        """Loads the server's buffers, and returns its weights."""
        pulled = self.job.pull(self._replica.trained + self._replica.buffers)
        self._replica.load({name: pulled[name] for name in self._replica.buffers})
        self._keep_bases(pulled)
        return pulled

    def assign(self) -> None:
        self.job.assign(self._replica.read(self._replica.trained + self._replica.buffers))
        self._replica.mark()
        self._averaged_at = None

    def averages(self) -> dict[str, Floats]:
        pulled = self.job.pull(self._replica.trained, average=True)
        return {name: pulled[name] for name in self._replica.trained}

    def end_on_averages(self) -> None:
        self._replica.assign(self.averages())
        self._replica.mark()
        self._averaged_at, self._bases = self.step, {}

    def has_own_weights(self, changed: Set[str]) -> bool:
        """Whether the last forward pass ran on weights from neither the server nor the loop."""
        averaged_at, self._averaged_at = self._averaged_at, None
        is_repeat, self._has_just_refused = self._has_just_refused, False
        rewritten = self._replica.rewritten
        edited = [n for n in self._replica.trained if n in changed and n not in rewritten]
        if edited and not is_repeat:
            self._has_just_refused = True
            warnings.warn(
                f"{edited[0]!r} was changed on this worker, so this gradient is dropped and the "
                "server's weights are loaded; call optimizer.assign_weights() after such a "
                "change to keep it",
                ConfigWarning,
                stacklevel=2,
            )
            return True
        if edited:
            # Refusing a change that comes with every step would stop all training.
            rewritten.update(edited)
            warnings.warn(
                f"weights such as {edited[0]!r} were changed on this worker again, so from now on "
                "their changes count as part of training, and are written to the job",
                ConfigWarning,
                stacklevel=2,
            )
        if averaged_at is None:
            return False
        # In Keras a second `fit` goes on from the averages. That must not undo others' steps.
        if self.job.step != averaged_at:
            _log.warning(
                "paramd: the job has moved on since the last fit ended on its averages, so this "
                "gradient is dropped; call optimizer.pull_weights() before fitting again"
            )
            return True
        if self._leads:
            self.job.assign(self._replica.read(self._replica.trained))
        return False

    def add(self, gradients: Mapping[str, Floats]) -> None:
        """A batch without a gradient counts only in a sync job, so as to keep the peers' pace."""
        self.batches += bool(gradients) or self.worker.is_sync
        self._summed += bool(gradients)
        for name, gradient in gradients.items():
            self._sum[name] = self._sum[name] + gradient if name in self._sum else gradient

    def configure(self, keys: Mapping[str, Any], step_keys: Mapping[str, float]) -> None:
        """Sends the keys of the rule that have changed. `step_keys` are for the next step alone."""
        changes = {
            key: value
            for key, value in keys.items()
            if key not in step_keys and value != self._sent_keys.get(key)
        }
        drifted = {
            key: value
            for key, value in step_keys.items()
            if self._leads
            and not math.isclose(value, self._sent_step_keys.get(key, math.nan), rel_tol=_DRIFT)
        }
        if changes or drifted:
            self.job.configure(optimizer=changes | drifted)
            self._sent_keys.update(changes)
            self._changed_keys.update(changes)
            self._sent_step_keys.update(drifted)

    def push(
        self, rate: float | None, loss_scale: float, changed: Set[str] | None
    ) -> dict[str, Floats]:
        """Sends the mean of what was added, or else skips, and returns the new weights.

        Without `changed`, none of this worker's own values are written to the job.
        """
        gradients, count = self._sum, self._summed
        self._sum, self._summed, self.batches = {}, 0, 0
        base_step = self._write_back(changed) if changed is not None and self._leads else None
        # New arrays each time, since TensorFlow may keep them as the variables' memory.
        weights = self.job._allocate(self._replica.trained)
        if gradients:
            result = self.job.push_pull(
                gradients, out=weights, lr=rate, loss_scale=loss_scale * count, base_step=base_step
            )
        else:
            result = self.job.skip(out=weights)
        self.last_result, self.step = result, result.step
        if result.late and gradients:
            self._late_pushes += 1
            if self._late_pushes.bit_count() == 1:
                _log.warning(
                    "paramd: this worker's gradient came too late and was dropped (%d so far)",
                    self._late_pushes,
                )
        if result.steps_lost or result.pushes_lost:
            # The recovery may have undone what `configure` sent.
            self._sent_keys = {
                key: value
                for key, value in self._sent_keys.items()
                if key not in self._changed_keys
            }
            self._sent_step_keys = {}
        if result.applied:
            if self.worker.is_sync:
                self._all_are_in_step = result.workers >= self.worker.world_size
            projected = self._replica.constrained(weights)
            if projected and self._leads:
                self.job.assign(projected)
            weights.update(projected)
        self._keep_bases(weights)
        return weights

    def _write_back(self, changed: Set[str]) -> int | None:
        """Sends what the loop assigned, for the update to start from as it does in Keras.

        Returns the gradient's step, if a read has made it look newer than it is.
        """
        values = self._replica.read(name for name in self._replica.buffers if name in changed)
        own = {
            name: value
            for name, value in self._replica.read(sorted(self._replica.rewritten)).items()
            if name not in self._bases or not np.array_equal(value, self._bases[name])
        }
        base_step = None
        if not own or self.job.step == self.step:
            values |= own
        elif not self.worker.is_sync and (known := [n for n in own if n in self._bases]):
            current, base_step = self.job.pull(known), self.step
            values |= {n: _rebased(self._bases[n], own[n], current[n]) for n in known}
        if values:
            self.job.assign(values)
        return base_step

    def _keep_bases(self, weights: Mapping[str, Floats]) -> None:
        # Copies, since a variable may take the array as its memory.
        self._bases = {name: weights[name].copy() for name in self._replica.rewritten}

    @property
    def _leads(self) -> bool:
        """What any rank could send is left to rank 0, while that is sure to be there."""
        return not (self.job.rank and self._all_are_in_step)
