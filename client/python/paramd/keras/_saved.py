"""An optimizer's state outside its job, and its form in a file."""

import io
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd._arrays import Floats
from paramd.errors import InvalidArgumentError
from paramd.keras._rule import Rule

Slots = dict[str, NDArray[Any]]

HEADER = "paramd"
_FORMAT = 1
_SUM = "gradient_sum"


def checksums(weights: Iterable[Floats]) -> list[int]:
    return [zlib.crc32(weight.tobytes()) for weight in weights]


@dataclass
class Saved:
    """Variables are known by their places, as in Keras."""

    step: int
    tensors: list[Slots] = field(default_factory=list)
    """Without any, all start afresh."""
    sums: dict[int, Floats] = field(default_factory=dict)
    """The gradients that are being accumulated."""
    batches: int = 0
    summed: int = 0
    schedules: str = ""
    first_step: int = 0
    has_own_averages: bool = False
    has_alternative_rule: bool = False
    kind: str = ""
    """Optimizers of one kind have the same state."""
    rates: str = ""
    """The arguments that `schedules` came from."""
    checksums: list[int] = field(default_factory=list)
    """Of the weights that go with it, in a file from which it can be loaded without them."""

    def write(self, store: MutableMapping[str, Any]) -> None:
        header = {key.name: getattr(self, key.name) for key in fields(self)}
        header.pop("sums")
        header["tensors"] = []
        for index, slots in enumerate(self.tensors):
            arrays = {name: array for name, array in slots.items() if name != "updates"}
            arrays |= {_SUM: self.sums[index]} if index in self.sums else {}
            header["tensors"].append([int(slots.get("updates", 0)), list(arrays)])
            for name, array in arrays.items():
                store[f"{index}.{name}"] = array
        store[HEADER] = np.frombuffer(json.dumps([_FORMAT, header]).encode(), np.uint8)

    @classmethod
    def read(cls, store: Mapping[str, Any]) -> Self:
        try:
            version, header = json.loads(np.asarray(store[HEADER]).tobytes())
            if version != _FORMAT:
                raise InvalidArgumentError("a newer paramd saved this optimizer state")
            listed = header.pop("tensors")
            saved = cls(**header)
            for index, (updates, names) in enumerate(listed):
                slots = {name: np.asarray(store[f"{index}.{name}"]) for name in names}
                if _SUM in slots:
                    saved.sums[index] = slots.pop(_SUM)
                saved.tensors.append(slots | {"updates": np.array(updates)})
        except InvalidArgumentError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the saved optimizer state is damaged: {error}") from error
        return saved

    @classmethod
    def from_keras(
        cls, count: int, arrays: Sequence[NDArray[Any]], rule: Rule, size: int
    ) -> Self | None:
        """From what follows the count and the rate in the variables of Keras's own optimizer.

        Returns None unless they are as many as it has for `size` weights.
        """
        if rule.builtin is None:
            return None
        groups: list[Sequence[str]] = [["average"]] if rule.ema_momentum is not None else []
        groups += [[_SUM]] if rule.batches_per_step > 1 else []
        groups += rule.builtin.slots
        places = [(index, name) for group in groups for index in range(size) for name in group]
        if len(places) != len(arrays):
            return None
        step, batches = divmod(count, rule.batches_per_step)
        tensors: list[Slots] = [{"updates": np.array(step)} for _ in range(size)]
        saved = cls(step, tensors, batches=batches, summed=batches)
        for (index, name), array in zip(places, arrays, strict=True):
            value = np.asarray(array, np.float32)
            if name == _SUM:
                saved.sums |= {index: value} if batches else {}
            else:
                offset = 0 if name == "average" else rule.builtin.offset
                tensors[index][name] = np.asarray(value + np.float32(offset))
        return saved

    def goes_with(self, weights: Iterable[Floats]) -> bool:
        """Half of them will do, since a layer such as SpectralNormalization changes its kernel."""
        pairs = zip(self.checksums, checksums(weights), strict=False)
        return 2 * sum(saved == found for saved, found in pairs) >= len(self.checksums)

    def check_shapes(self, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> None:
        if self.tensors and len(self.tensors) != len(names):
            raise InvalidArgumentError(
                f"the saved optimizer state is of {len(self.tensors)} variables, but this "
                f"optimizer has {len(names)}"
            )
        for index, slots in enumerate(self.tensors):
            sums = {_SUM: self.sums[index]} if index in self.sums else {}
            for slot, array in (slots | sums).items():
                # Row-wise Adagrad has a sum for each row, which the server checks.
                is_by_row = slot == "sum" and array.ndim <= 1 and "rowwise" in self.kind
                if slot != "updates" and not is_by_row and array.shape != shapes[index]:
                    raise InvalidArgumentError(
                        f"{names[index]!r} has shape {list(shapes[index])}, but its saved {slot} "
                        f"has shape {list(array.shape)}"
                    )


class CheckpointEntry(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Puts the state into a `tf.train.Checkpoint`."""

    def __init__(self, save: Callable[[], Saved | None], load: Callable[[Saved], None]) -> None:
        self._save, self._load = save, load

    def serialize(self) -> bytes:
        store: dict[str, Any] = {}
        if (saved := self._save()) is not None:
            saved.write(store)
        np.savez(archive := io.BytesIO(), **store)
        return archive.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        with np.load(io.BytesIO(string_value)) as store:
            if HEADER in store:
                self._load(Saved.read(store))
