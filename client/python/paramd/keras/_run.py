"""An optimizer's training, from batch to batch. It runs in Python, outside any graph."""

import contextlib
import json
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from paramd._arrays import Floats
from paramd.errors import Error, FailedPreconditionError
from paramd.keras import _repeats
from paramd.keras._averages import Averages
from paramd.keras._link import Link
from paramd.keras._replica import Counter, Replica
from paramd.keras._rule import Rule
from paramd.keras._saved import Saved
from paramd.keras._settings import Settings

_log = logging.getLogger("paramd")
_open_runs: weakref.WeakValueDictionary[int, "Run"] = weakref.WeakValueDictionary()


class _LastEdits:
    """Sends the edits that came after the last step, if the optimizer is never closed."""

    def __init__(self, run: "Run", link: Link, replica: Replica) -> None:
        self._finalizer = weakref.finalize(run, self._send, link, replica)
        self.cancel = self._finalizer.detach

    @staticmethod
    def _send(link: Link, replica: Replica) -> None:
        has_crashed = hasattr(sys, "last_value")
        if has_crashed or os.getpid() != link.worker.pid or link.worker.own_server is not None:
            return
        with tf.init_scope():
            try:
                if (changed := replica.changed()) and link.worker.answers_at_once():
                    link.send_changes(changed)
            except Error as error:
                _log.warning("paramd: the model's last changes did not reach the job: %s", error)


class Run:
    def __init__(self, settings: Settings, counter: Counter) -> None:
        self._settings = settings
        self.counter = counter
        self._replica: Replica | None = None
        self.link: Link | None = None
        self.averages = Averages()
        self.held: Saved | None = None
        """The state while no job has it. The job that is opened next takes it, with the weights."""
        self.is_closed = False
        self.is_lent = False
        """Whether the model holds other weights for a while, which are no edit."""
        self.first_step = 0
        """That at which the state began from nothing."""
        self._has_alternative_rule = False
        self._has_opened = False
        self._sums: dict[str, Floats] = {}
        self._summed = 0
        self._batches = 0
        self._local_updates = _repeats.LocalUpdates()
        self._last_edits: _LastEdits | None = None
        self.stepping = threading.Lock()

    @property
    def replica(self) -> Replica:
        assert self._replica is not None
        return self._replica

    @replica.setter
    def replica(self, replica: Replica) -> None:
        self._replica = replica

    def opened(self) -> Link:
        if self.link is None:
            raise FailedPreconditionError(
                "the job is not open before the first step; optimizer.pull_weights() opens it"
            )
        return self.link

    def count(self, rule: Rule) -> int:
        """Of batches, as in Keras's `_iterations`."""
        if self.held is not None:
            return self.held.step * rule.batches_per_step + self.held.batches
        return self.opened().step * rule.batches_per_step + self._batches

    def in_force(self, rule: Rule) -> Rule:
        return rule.alternative if self._has_alternative_rule and rule.alternative else rule

    def open(self, rule: Rule, count: int) -> set[str]:
        """Returns the names of the weights and buffers that the job changed."""
        held = self.held
        if held is not None:
            held.check_shapes(self.replica.trained, self.replica.shapes)
        link = self.connect(rule, count)
        if held is not None:
            try:
                self._send_state(held)
                link.overwrite()
            except BaseException:
                self._leave()
                raise
            self.held = None
        return link.pull()

    def connect(self, rule: Rule, count: int) -> Link:
        launch = self._settings.launch | ({"if_exists": "resume"} if self._has_opened else {})
        self._make_way()
        rules = [rule]
        may_exist = launch.get("job") and launch.get("if_exists", "resume") == "resume"
        if rule.alternative and self.held and self.held.has_alternative_rule:
            rules = [rule.alternative]
        elif rule.alternative and (may_exist or launch.get("from_checkpoint") is not None):
            rules.append(rule.alternative)
        refusals = []
        for tried in rules:
            try:
                link = Link(self.replica, tried.keys, launch, count // rule.batches_per_step)
                break
            except FailedPreconditionError as error:
                refusals.append(error)
        else:
            raise min(refusals, key=lambda error: len(str(error)))
        self.link, self._has_opened, self._has_alternative_rule = link, True, tried is not rule
        self.first_step = int(launch.get("start_step", self.first_step if link.job.created else 0))
        link.job.before_saving = _weakly(self)
        self._last_edits = _LastEdits(self, link, self.replica)
        _open_runs[id(self)] = self
        return link

    def step(
        self,
        rule: Rule,
        gradients: Mapping[str, Floats],
        slices: _repeats.Slices,
        changed: Iterable[str],
        rate: float | None,
    ) -> dict[str, Floats] | None:
        """Takes a batch. After the last of a step it returns the job's weights.

        A batch without gradients counts only where it must keep the peers' pace.
        """
        link, rule = self.opened(), self.in_force(rule)
        if not gradients and not link.has_peers:
            return None
        repeats = _repeats.among(slices) if _repeats.matter_to(rule) else {}
        is_exact = self._settings.launch.get("pull_dtype", "float32") == "float32"
        repeats = repeats if repeats and is_exact and link.is_alone() else {}
        self.averages.recall()
        is_partial = len(gradients) < len(self.replica.trained) or bool(repeats)
        if is_partial or rule.batches_per_step > 1:
            self._keep_averages(rule, among_peers=rule.batches_per_step > 1)
        sums = self._sums | {
            name: self._sums[name] + gradient if name in self._sums else gradient
            for name, gradient in gradients.items()
        }
        summed, step = self._summed + bool(gradients), link.step
        if self._batches + 1 < rule.batches_per_step:
            self._sums, self._summed, self._batches = sums, summed, self._batches + 1
            if self.averages.own is not None or self.replica.constraints:
                self.replica.assign(self._finish(rule, step, self.replica.weights(), gradients))
            return None

        self._sums, self._summed, self._batches = {}, 0, 0
        # As in Keras, a variable that the last batch leaves out is not updated.
        pushed = {name: sums[name] for name in gradients or sums}
        own_keys = self._own_keys(rule)
        if repeats and (bound := rule.keys["global_clipnorm"]):
            pushed = _repeats.clipped(pushed, repeats, bound * rule.loss_scale)
            own_keys["global_clipnorm"], repeats = 0, {}
        link.configure(rule.keys, own_keys)
        link.send_changes(changed)
        weights = link.push(
            {name: pushed[name] for name in pushed if name not in repeats} if pushed else None,
            None if rate is None else rate * rule.rate_factor,
            rule.loss_scale * summed,
        )
        if link.last_result and link.last_result.applied:
            altered = {}
            if repeats:
                count = max(step - self.first_step, 0)
                altered = self._local_updates.update(link, rule, repeats, weights, count)
            altered |= self._finish(rule, step, weights | altered, pushed)
            link.edit({name: (weights[name], value) for name, value in altered.items()})
            weights |= altered
        return weights

    def move_to(self, rule: Rule, count: int) -> None:
        """For a program that has assigned `iterations`."""
        step, self._batches = divmod(count, rule.batches_per_step)
        if self.held is not None:
            self.held.step, self.held.batches = step, self._batches
        else:
            self._keep_averages(rule, among_peers=True)
            self.opened().load_state(step, {})

    def read_averages(self) -> dict[str, Floats]:
        self.averages.notice_edits()
        if self.averages.own is not None:
            return self.averages.own
        if self.held is None:
            return self.opened().averages()
        weights = self.replica.weights()
        pairs = zip(weights, self.held.tensors, strict=False)
        return weights | {name: slots["average"] for name, slots in pairs if "average" in slots}

    def send_changes(self) -> None:
        """Makes the job hold what the model holds."""
        if self.link is None or self.is_closed or self.is_lent:
            return
        with tf.init_scope():
            changed = self.replica.changed()
            self.link.send_changes(changed)
            self.replica.mark(changed)

    def settle(self) -> None:
        """Makes the job hold all that this worker does, so that it can be saved."""
        self.send_changes()
        self.averages.notice_edits()
        if self.link and not self.is_closed and self.averages.own and self.link.is_alone():
            tensors = self.read_state().tensors
            self.link.load_state(None, dict(zip(self.replica.trained, tensors, strict=True)))

    def settle_between_steps(self) -> None:
        """Another thread may save the job. A step under way sends the edits itself."""
        if self.stepping.acquire(blocking=False):
            try:
                if self.counter.has_arrived():
                    self.settle()
            finally:
                self.stepping.release()

    def load(self, saved: Saved) -> None:
        if self._replica is not None:
            saved.check_shapes(self.replica.trained, self.replica.shapes)
        if self.link is None or self.is_closed:
            self.held, self.averages = saved, Averages()
            return
        self._send_state(saved)
        self.send_changes()

    def close(self) -> None:
        """The state is kept, so that the model can still be saved with it."""
        link = self.link
        if link is None or self.is_closed:
            return
        try:
            if os.getpid() != link.worker.pid:
                return
            has_edits = not self.is_lent and self.replica.changed()
            # Edits are worth waiting for a shard, unless an exception is ending the program.
            if (has_edits and sys.exception() is None) or link.worker.answers_at_once():
                self.send_changes()
                with contextlib.suppress(Error):  # A save will say so.
                    self.settle()
                    self.held = self.read_state()
        finally:
            self._leave()
            self.link, self.is_closed = link, True

    def _leave(self) -> None:
        self._cancel_last_edits()
        _open_runs.pop(id(self), None)
        link, self.link = self.opened(), None
        link.job.before_saving = None
        link.worker.close()

    def _cancel_last_edits(self) -> None:
        if self._last_edits is not None:
            self._last_edits.cancel()

    def _make_way(self) -> None:
        """Deals with this process's earlier optimizers for the same variables or the same job."""
        place = self._settings.place
        for reference in _open_runs.valuerefs():
            if (other := reference()) is None or other.link is None:
                continue
            is_same_job = place is not None and other._settings.place == place
            is_same_model = self.replica.trains_any_of(other.replica)
            if is_same_job or is_same_model:
                other._cancel_last_edits()
            is_one_worker = other.link.worker.world_size == 1 and not any(
                self._settings.launch.get(key) is not None for key in ("mode", "rank")
            )
            # A loaded or copied model must not become one with its original. Each takes the job
            # when it is trained.
            if is_same_job and is_one_worker and (self.held is not None or is_same_model):
                other.settle()
                other.held = other.read_state()
                other._leave()

    def read_state(self) -> Saved:
        state = self.opened().job.optimizer_state()
        assert state.step is not None
        names = self.replica.trained
        tensors = [dict(state.tensors[name]) for name in names]
        self.averages.notice_edits()
        if (own := self.averages.own) is not None:
            for name, slots in zip(names, tensors, strict=True):
                slots["average"] = own[name]
        return Saved(
            state.step,
            tensors,
            {index: self._sums[name] for index, name in enumerate(names) if name in self._sums},
            self._batches,
            self._summed,
            state.schedules,
            self.first_step,
            has_own_averages=own is not None,
            has_alternative_rule=self._has_alternative_rule,
            rates=self._rates(),
        )

    def _send_state(self, saved: Saved) -> None:
        link, names = self.opened(), self.replica.trained
        given = dict(zip(names, saved.tensors or [{} for _ in names], strict=True))
        link.load_state(
            saved.step,
            {name: slots if slots.get("updates") else {} for name, slots in given.items()},
            # As in Keras, the program's schedule wins over the file's.
            saved.schedules if saved.rates == self._rates() else "",
        )
        link.forget_keys()
        self._local_updates.forget_state()
        self._sums = {names[index]: value for index, value in saved.sums.items()}
        self._batches, self._summed = saved.batches, saved.summed
        self.first_step, self.averages = saved.first_step, Averages()
        if saved.has_own_averages:
            self.averages.own = {name: slots["average"] for name, slots in given.items()}

    def _rates(self) -> str:
        given = [self._settings.base_lr, self._settings.launch.get("schedule")]
        return json.dumps(given, sort_keys=True, default=float)

    def _keep_averages(self, rule: Rule, *, among_peers: bool) -> None:
        """Async workers leave them to the server, which alone sees every step."""
        if rule.ema_momentum is None or self.averages.own is not None:
            return
        link = self.opened()
        if (among_peers and link.has_peers) or link.is_alone():
            self.averages.own = link.averages()

    def _own_keys(self, rule: Rule) -> dict[str, object]:
        link = self.opened()
        keys = dict(rule.namesake.keys) if rule.namesake else {}
        # The job's step also counts those before the state began, and those that all ranks skip.
        if "count_steps" in keys and (self.first_step or link.has_peers):
            keys["count_steps"] = False
        if rule.ema_momentum is not None:
            keys["ema_momentum"] = self._ema_momentum(rule, link.step)
            keys["ema_overwrite_frequency"] = rule.overwrite_every * (self.averages.own is None)
        return keys

    def _ema_momentum(self, rule: Rule, step: int) -> float:
        """Keras's average starts at the weights after the first update, the server's before it."""
        return (rule.ema_momentum or 0) if step > self.first_step else 0

    def _finish(
        self, rule: Rule, step: int, weights: Mapping[str, Floats], updated: Iterable[str]
    ) -> dict[str, Floats]:
        """Does what Keras does at the end of each batch. Returns the weights that this changes."""
        altered = {}
        if self.averages.own is not None:
            self.averages.move(weights, self._ema_momentum(rule, step))
            if rule.overwrite_every and (step + 1 - self.first_step) % rule.overwrite_every == 0:
                altered = {name: average.copy() for name, average in self.averages.own.items()}
        for name in self.replica.constraints.keys() & updated:
            value = tf.constant(altered.get(name, weights[name]))
            altered[name] = np.asarray(self.replica.constraints[name](value), np.float32)
        return {n: value for n, value in altered.items() if not np.array_equal(value, weights[n])}


def _weakly(run: Run) -> Callable[[], None]:
    reference = weakref.WeakMethod(run.settle_between_steps)

    def settle() -> None:
        if method := reference():
            method()

    return settle
