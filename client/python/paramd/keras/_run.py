"""An optimizer's training, from batch to batch. It runs in Python, outside any graph."""

import contextlib
import json
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from paramd._adapter.launch import job_location, resumes
from paramd._adapter.training import Training
from paramd._arrays import Floats, Ids
from paramd.errors import Error, FailedPreconditionError
from paramd.keras import _repeats, _table_repeats, _tables
from paramd.keras._averages import Averages
from paramd.keras._link import Link
from paramd.keras._replica import Counter, Replica
from paramd.keras._rule import Rule
from paramd.keras._saved import Saved
from paramd.keras._settings import Settings
from paramd.keras._table import Place, Remote


def _joined(parts: Sequence[tuple[Ids, Floats]]) -> tuple[Ids, Floats]:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([ids for ids, _ in parts]), np.concatenate([rows for _, rows in parts])


class Run(Training):
    """Turns batches into steps, and holds the optimizer's state while no job does."""

    _LIVES_IN_CYCLES = True
    is_superseded = False

    def __init__(self, settings: Settings, counter: Counter) -> None:
        self._settings = settings
        self.counter = counter
        self._replica: Replica | None = None
        self.link: Link | None = None
        self.averages = Averages()
        self.held: Saved | None = None
        """The state while no job has it. The next step gives it to the job, with the weights."""
        self.first_step = 0
        """That at which the state began from nothing."""
        self._has_alternative_rule = False
        self._has_opened = False
        self._sums: dict[str, Floats] = {}
        self._row_sums: dict[str, list[tuple[Ids, Floats]]] = {}
        self._summed = 0
        self._batches = 0
        self._local_updates = _repeats.LocalUpdates()
        self.stepping = threading.Lock()

    @classmethod
    def supersede(cls, variables: Sequence[keras.Variable]) -> None:
        """Another optimizer is about to train these."""
        for run in cls.all_open():
            run.is_superseded |= run.replica.trains_any_of(variables)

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

    @property
    def must_open(self) -> bool:
        """Whether `open` has to come before a step."""
        return not self.is_closed and (self.link is None or self.held is not None)

    def open(self, rule: Rule, count: int) -> set[str]:
        """Gives the job what is held. Returns the names of the weights and buffers that changed."""
        if self.link is not None:
            self._send_held()
        else:
            link = self.connect(rule, count, takes_over=self.held is not None)
            try:
                self._send_held(with_weights=link.job.created or self._has_weights_for_held())
            except BaseException:
                self.leave()
                raise
        link = self.opened()
        loaded = link.pull()
        # The model's own weights may come back rounded.
        return loaded.difference(self.replica.trained) if link.has_own_weights else loaded

    def pull(self, rule: Rule, count: int) -> None:
        """The job wins over what is held, unless it has to be made first."""
        if self.link is None and self.connect(rule, count).job.created:
            self._send_held()
        self.opened().pull()
        if self.held is not None and not self.is_closed:
            self.held, self.averages = None, Averages()

    def assign(self, rule: Rule, count: int) -> None:
        link = self.link or self.connect(rule, count, takes_over=self.held is not None)
        if not self.is_closed:
            self._send_held(with_weights=False)
        link.assign()

    def connect(self, rule: Rule, count: int, *, takes_over: bool = False) -> Link:
        _tables.check_rule(self.replica, rule)
        if self.held is not None:
            self.held.fit_to(self.replica)
        launch = self._settings.launch | ({"if_exists": "resume"} if self._has_opened else {})
        self._take_over(takes_over=takes_over)
        other, fallback_keys = rule.alternative, None
        may_exist = launch.get("job") and resumes(launch)
        if other and self.held and self.held.has_alternative_rule:
            keys = other.keys
        else:
            keys = rule.keys
            if other and (may_exist or launch.get("from_checkpoint") is not None):
                fallback_keys = other.keys
        start = {"start_step": count // rule.batches_per_step}
        self.link = link = Link(self.replica, keys, fallback_keys, start | launch)
        self.worker, self._has_opened = link.worker, True
        self._has_alternative_rule = keys is not rule.keys or link.worker.has_fallback_optimizer
        self.first_step = int(launch.get("start_step", self.first_step if link.job.created else 0))
        self.register(self.flush_between_steps)
        return link

    def step(
        self,
        rule: Rule,
        gradients: Mapping[str, Floats],
        slices: _repeats.Slices,
        rows: _repeats.Slices,
        changed: Iterable[str],
        rate: float | None,
    ) -> dict[str, Floats] | None:
        """Takes a batch. After the last of a step it returns the job's weights.

        `rows` are the gradients of tables. A batch without gradients counts only where it must
        keep the peers' pace.
        """
        _tables.check_rule(self.replica, rule)
        link, rule = self.opened(), self.in_force(rule)
        self.has_stepped, self.is_superseded = True, False
        if not (gradients or rows or link.has_peers):
            return None
        is_exact = link.job._pull_dtype == "float32" and link.applies_each_push
        row_slices = _table_repeats.kept_apart(rule, self.replica.tables, rows)
        matter = (slices or row_slices) and is_exact and _repeats.matter_to(rule)
        every = _repeats.among({**slices, **row_slices}) if matter and link.is_alone() else {}
        repeats: _repeats.Slices = {name: one for name, one in every.items() if name not in rows}
        self.averages.drop_variables()
        is_partial = len(gradients) < len(self.replica.trained) or bool(repeats)
        if is_partial or rule.batches_per_step > 1:
            self._keep_averages(rule, among_peers=rule.batches_per_step > 1)
        sums = self._sums | {
            name: self._sums[name] + gradient if name in self._sums else gradient
            for name, gradient in gradients.items()
        }
        row_sums = self._row_sums | {
            name: [*self._row_sums.get(name, ()), one] for name, one in rows.items()
        }
        summed, step = self._summed + bool(gradients or rows), link.step
        if self._batches + 1 < rule.batches_per_step:
            self._sums, self._summed, self._batches = sums, summed, self._batches + 1
            self._row_sums = row_sums
            if self.averages.own is not None or self.replica.constraints:
                self.replica.assign(self._finish(rule, step, self.replica.weights(), gradients))
            return None

        self._sums, self._row_sums, self._summed, self._batches = {}, {}, 0, 0
        # As in Keras, a variable that the last batch leaves out is not updated.
        updated = {*gradients, *rows} or {*sums, *row_sums}
        pushed = {name: total for name, total in sums.items() if name in updated}
        sparse = {name: _joined(parts) for name, parts in row_sums.items() if name in updated}
        own_keys = self._own_keys(rule)
        if rule.builtin and (clip := _repeats.clip_of(rule)):
            # Sent either way, since an earlier worker may have left it off.
            own_keys[clip] = 0 if every else rule.keys[clip]
        dense = pushed
        if every:
            sparse = {
                n: one if n in every else _table_repeats.added_up(*one) for n, one in sparse.items()
            }
            values = {name: part for name, (_, part) in sparse.items()}
            dense, repeats = _repeats.clipped(pushed | values, repeats, rule)
            sparse = {name: (ids, dense.pop(name)) for name, (ids, _) in sparse.items()}
        link.configure(rule.keys, own_keys)
        link.send_changes(changed, before_push=True)
        tables = {name: self.replica.tables[name] for name in every if name in rows}
        squares = _table_repeats.Squares(link, rule, tables, sparse)
        weights = link.push(
            dense if updated else None,
            squares.pushed,
            None if rate is None else rate * rule.rate_factor,
            rule.loss_scale * summed,
        )
        if (result := link.worker.last_result) and result.applied:
            squares.correct()
            altered = {}
            if repeats:
                count = max(step - self.first_step, 0) + 1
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
        pairs = zip(self.replica.places, self.held.tensors, strict=False)
        kept = {name: slots["average"] for name, slots in pairs if "average" in slots}
        return {name: kept.get(name, weight) for name, weight in weights.items()}

    def table_averages(self) -> dict[str, Place]:
        if self.held is None:
            return self.opened().tables.averages()
        return {
            name: _tables.averages_in(self.replica.tables[name], self.held.table_state(index))
            for index, name in enumerate(self.replica.places)
            if name in self.replica.tables
        }

    def end_on_averages(self) -> None:
        """Among async peers that is no edit, or each would add its difference to the job."""
        link = None if self.is_closed or self.held is not None else self.link
        is_shared = link is not None and not link.worker.is_sync and self._is_trained_by_others()
        self.replica.assign(self.read_averages(), marks=is_shared)

    def has_edits(self) -> bool:
        """Whether there is anything for `send_edits` to send."""
        if self.link is None or self.is_closed or self.is_averaged:
            return False
        return self.held is not None or bool(self.replica.changed() or self.link.tables.loaded())

    def send_edits(self) -> None:
        """Makes the job hold what the model holds."""
        with tf.init_scope():
            if not self.has_edits() or self.may_only_evaluate():
                return
            self._send_held()
            changed = self.replica.changed()
            self.opened().send_changes(changed)
            self.replica.mark(changed)

    def flush(self) -> None:
        """Makes the job hold all that this worker does, so that it can be saved."""
        self.send_edits()
        self.averages.notice_edits()
        link = None if self.is_closed or self.held is not None else self.link
        if link and self.averages.own and link.is_alone() and not self.may_only_evaluate():
            tensors = self.read_state().tensors
            link.load_state(None, dict(zip(self.replica.trained, tensors, strict=True)))

    def flush_between_steps(self) -> None:
        """Another thread may save the job. A step under way sends the edits itself."""
        if self.stepping.acquire(blocking=False):
            try:
                if self.counter.is_up_to_date():
                    self.flush()
            finally:
                self.stepping.release()

    def load(self, saved: Saved) -> None:
        """One that has not stepped may only be there to evaluate, so a trained job has to wait."""
        self.refuse_if_averaged("a state cannot be loaded")
        if self._replica is not None:
            saved.fit_to(self.replica)
        link = None if self.is_closed else self.link
        if link is not None and (self.has_stepped or link.is_untrained()):
            self._send_state(saved, with_rows=True)
            self.held = None
            self.send_edits()
        else:
            self.held, self.averages = saved, Averages()

    def close(self) -> None:
        """The state is kept, so that the model can still be saved with it."""
        link = self.link
        if link is None or self.is_closed:
            return
        try:
            if link.worker.is_forked:
                return
            has_edits = not self.is_superseded and self.has_edits()
            # Edits are worth waiting for a shard, unless an exception is ending the program.
            if (has_edits and sys.exception() is None) or link.worker.is_reachable():
                if has_edits:
                    self.send_edits()
                with contextlib.suppress(Error):  # A save will say so.
                    self._hold_state()
        finally:
            self.leave()
            self.link, self.is_closed = link, True

    def leave(self) -> None:
        link, self.link = self.link, None
        try:
            if link is not None and not link.worker.is_forked:
                link.tables.leave()
        finally:
            super().leave()

    def may_only_evaluate(self) -> bool:
        return super().may_only_evaluate() and not self.opened().is_untrained()

    def _hold_state(self) -> None:
        if self.held is None:
            if not self.is_superseded:
                self.flush()
            self.held = self.read_state()

    def _is_trained_by_others(self) -> bool:
        return self.opened().is_behind() or super()._is_trained_by_others()

    def _take_over(self, *, takes_over: bool) -> None:
        """Deals with this process's earlier optimizers for the same variables or the same job."""
        launch = self._settings.launch
        location = job_location(launch)
        if location is not None and launch.get("mode") is None and launch.get("rank") is None:
            for other in self.all_open():
                if job_location(other._settings.launch) != location or other.worker.world_size > 1:
                    continue
                # A loaded or copied model must not become one with its original. Each takes the
                # job when it is trained.
                if takes_over or other.replica.trains_any_of(self.replica.given):
                    other._hold_state()
                    other.held = other.held and other.held.fixed(for_good=False)
                    other.opened().tables.hold()
                    other.leave()
        self.supersede(self.replica.given)

    def _has_weights_for_held(self) -> bool:
        """False if the state was loaded alone, and goes with the job's weights."""
        held, job = self.held, self.opened().job
        if held is None or not held.checksums or held.goes_with(self.replica.weights().values()):
            return True
        present = job.pull(self.replica.trained)
        if held.goes_with(present[name] for name in self.replica.trained):
            return False
        raise FailedPreconditionError(
            "the optimizer state that was loaded goes with other weights than the model's and "
            f"those of job {job.name!r}; load them too, or call optimizer.assign_weights() to "
            "overwrite the job, or optimizer.pull_weights() to resume it"
        )

    def _send_held(self, *, with_weights: bool = True) -> None:
        if self.held is not None:
            self._send_state(self.held, with_rows=with_weights)
            if with_weights:
                self.opened().overwrite()
            self.held = None

    def read_state(self) -> Saved:
        link, names = self.opened(), self.replica.places
        large = link.tables.large()
        state = link.job.optimizer_state([name for name in names if name not in large])
        assert state.step is not None
        found = state.tensors | state.tables
        tensors = [dict(found.get(name, {})) for name in names]
        rows = {name: _joined(parts) for name, parts in self._row_sums.items()}
        sums = self._sums | {name: values for name, (_, values) in rows.items()}
        self.averages.notice_edits()
        if (own := self.averages.own) is not None:
            for name, slots in zip(names, tensors, strict=True):
                slots["average"] = own[name]
        return Saved(
            state.step,
            tensors,
            {index: sums[name] for index, name in enumerate(names) if name in sums},
            self._batches,
            self._summed,
            state.schedules,
            self.first_step,
            has_own_averages=own is not None,
            has_alternative_rule=self._has_alternative_rule,
            rates=self._rates(),
            sum_ids={names.index(name): ids for name, (ids, _) in rows.items()},
            large={names.index(name): remote for name, remote in large.items()},
        )

    def _send_state(self, saved: Saved, *, with_rows: bool) -> None:
        link, names, tables = self.opened(), self.replica.places, self.replica.tables
        given, states = {}, {}
        for index, name in enumerate(names):
            if name in tables:
                state = saved.table_state(index)
                assert not isinstance(state, Remote)  # Only a closed optimizer holds such.
                states[name] = state
            else:
                given[name] = saved.tensors[index] if saved.tensors else {}
        link.tables.check_states(states)
        link.load_state(
            saved.step,
            {name: slots if slots.get("updates") else {} for name, slots in given.items()},
            # As in Keras, the program's schedule wins over the file's.
            saved.schedules if saved.rates == self._rates() else "",
        )
        link.tables.load_states(states, with_rows=with_rows)
        link.forget_keys()
        self._local_updates.forget_state()
        self._sums, self._row_sums = {}, {}
        for index, value in saved.sums.items():
            if names[index] in tables:
                ids = saved.sum_ids.get(index, np.arange(len(value)))
                self._row_sums[names[index]] = [(ids, value)]
            else:
                self._sums[names[index]] = value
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
        if (among_peers and link.has_peers) or (link.is_alone() and not link.is_behind()):
            self.averages.own = link.averages()

    def _own_keys(self, rule: Rule) -> dict[str, object]:
        link = self.opened()
        keys = dict(rule.builtin.keys) if rule.builtin else {}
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
