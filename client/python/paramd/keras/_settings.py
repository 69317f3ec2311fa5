"""The arguments that an optimizer takes beyond Keras's, and which of them a saved model keeps."""

import contextlib
import datetime
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from paramd._adapter.launch import address_text, split_options
from paramd.client import connect
from paramd.errors import InvalidArgumentError

_RULE_KEYS = ("average", "max_decay", "exclude_from_weight_decay")
# Left out are secrets, the rank, and what makes a job anew, which a loaded model would do again.
_SAVED_LAUNCH_KEYS = {
    *("address", "job", "schedule", "mode", "world_size", "seed", "durability", "checkpoints"),
    *("start_step", "timeout", "step_timeout", "lease", "push_dtype", "pull_dtype"),
}
_ONLY_IN_PYTORCH = ("compression", "inner_steps", "fragments", "overlap")
_DEFAULT_RATE = 1e-3


def _base_rate(learning_rate: Any) -> float:
    if isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        peak = getattr(learning_rate, "warmup_target", None)
        return float(peak or learning_rate(keras.ops.zeros((), "int64")) or _DEFAULT_RATE)
    return _DEFAULT_RATE if callable(learning_rate) else float(learning_rate)


def _saved(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, datetime.timedelta) else address_text(value)


@dataclass
class Settings:
    """Held apart from the optimizer, whose dicts and lists Keras would wrap and track."""

    launch: dict[str, Any]
    rule_keys: dict[str, Any]
    base_lr: float
    """The job's `lr`. It stays as the rate moves, so that a saved model can join the job again."""
    model: keras.Layer | None = None
    undecayed_names: list[str] = field(default_factory=list)
    """As `exclude_from_weight_decay` was given them."""
    undecayed: frozenset[str] = frozenset()
    """The tensors that the patterns match."""

    @classmethod
    def take_from(cls, options: dict[str, Any], learning_rate: Any) -> "Settings":
        """Leaves Keras's own arguments in `options`."""
        for key in _ONLY_IN_PYTORCH:
            if options.get(key) is not None:
                raise InvalidArgumentError(
                    f"{key} does not work with Keras; paramd.torch has compression and DiLoCo, "
                    "and push_dtype and pull_dtype halve what Keras sends"
                )
        launch, _ = split_options(options)
        for key in launch:
            del options[key]
        # Keras's own error would print the value.
        for key in options.keys() & inspect.signature(connect).parameters.keys():
            raise InvalidArgumentError(
                f"{key} belongs to the connection; give address=paramd.connect(..., {key}=...)"
            )
        rule_keys = {key: options.pop(key) for key in _RULE_KEYS if key in options}
        base_lr = options.pop("base_lr", None)
        base_lr = _base_rate(learning_rate) if base_lr is None else float(base_lr)
        return cls(launch, rule_keys, base_lr, options.pop("model", None))

    @property
    def has_schedule(self) -> bool:
        return bool(self.launch.get("schedule"))

    def exclude_from_weight_decay(self, tensors: Iterable[str], every: Iterable[str]) -> None:
        given = self.rule_keys.get("exclude_from_weight_decay", [])
        patterns = {f"^{re.escape(name)}$" for name in tensors}
        patterns.update([given] if isinstance(given, str) else given)
        if patterns:
            self.rule_keys["exclude_from_weight_decay"] = sorted(patterns)
        # A pattern that Python cannot read is left for the server to judge.
        with contextlib.suppress(re.error):
            self.undecayed = frozenset(n for n in every if any(re.search(p, n) for p in patterns))

    def config(self) -> Mapping[str, Any]:
        launch = {k: _saved(value) for k, value in self.launch.items() if k in _SAVED_LAUNCH_KEYS}
        return {**launch, **self.rule_keys, "base_lr": self.base_lr}
