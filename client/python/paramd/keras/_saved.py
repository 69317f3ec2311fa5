"""An optimizer's state outside its job, and its form in a file."""

import dataclasses
import io
import json
import zlib
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from paramd._adapter.snapshots import Reference
from paramd._adapter.table_loading import TableState
from paramd._arrays import Floats, Ids
from paramd.errors import InvalidArgumentError
from paramd.keras._rule import Rule
from paramd.keras._table import Remote

if TYPE_CHECKING:
    from paramd.keras._replica import Replica

Slots = dict[str, NDArray[Any]]

HEADER = "paramd"
_FORMAT = 1
_SUM = "gradient_sum"
_SUM_IDS = "gradient_ids"
_NOT_IN_HEADER = ("sums", "sum_ids", "large", "is_dispensable")


def checksums(weights: Iterable[Floats]) -> list[int]:
    return [zlib.crc32(weight.tobytes()) for weight in weights]


@dataclass
class Saved:
    """Variables are known by their places, as in Keras."""

    step: int
    tensors: list[Slots] = field(default_factory=list)
    """Without any, all start afresh. Those of a table have "ids"."""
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
    sum_ids: dict[int, Ids] = field(default_factory=dict)
    """For those of `sums` that are a table's rows."""
    large: dict[int, Reference | Remote] = field(default_factory=dict)
    """In place of `tensors`, for tables beyond their `max_carried_bytes`."""
    is_dispensable: bool = False
    """Whether the rule has no state, so that what does not fit may be dropped."""

    @property
    def has_tables(self) -> bool:
        return bool(self.large) or any("ids" in slots for slots in self.tensors)

    def fixed(self, *, for_good: bool) -> Self:
        """The same, with nothing that still changes with a job."""
        fixed = dataclasses.replace(self, tensors=list(self.tensors), large={})
        for index, place in self.large.items():
            state = place.large_state(for_good=for_good) if isinstance(place, Remote) else place
            if isinstance(state, Reference):
                fixed.large[index] = state
            else:
                fixed.tensors[index] = state
        return fixed

    def table_state(self, index: int) -> TableState | Remote:
        """It may have been saved for the matrix of Keras's layer."""
        slots = self.tensors[index] if self.tensors else {}
        if index in self.large or "ids" in slots:
            return self.large.get(index, slots)
        arrays = [array for name, array in slots.items() if name != "updates"]
        return slots | {"ids": np.arange(len(arrays[0]))} if arrays and slots["updates"] else {}

    def write(self, store: MutableMapping[str, Any]) -> None:
        """Of one that is `fixed`."""
        names = [key.name for key in fields(self) if key.name not in _NOT_IN_HEADER]
        header = {name: getattr(self, name) for name in names}
        header["tensors"] = []
        if self.large:
            header["large"] = [
                [index, place.saved()]
                for index, place in self.large.items()
                if isinstance(place, Reference)
            ]
        for index, slots in enumerate(self.tensors):
            arrays = dict(slots)
            updates = 0 if "ids" in slots else int(arrays.pop("updates", 0))
            arrays |= {_SUM: self.sums[index]} if index in self.sums else {}
            arrays |= {_SUM_IDS: self.sum_ids[index]} if index in self.sum_ids else {}
            header["tensors"].append([updates, list(arrays)])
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
            large = {index: Reference(**keys) for index, keys in header.pop("large", ())}
            saved = cls(**header, large=dict(large))
            for index, (updates, names) in enumerate(listed):
                slots = {name: np.asarray(store[f"{index}.{name}"]) for name in names}
                if _SUM in slots:
                    saved.sums[index] = slots.pop(_SUM)
                if _SUM_IDS in slots:
                    saved.sum_ids[index] = slots.pop(_SUM_IDS)
                saved.tensors.append({"updates": np.array(updates)} | slots)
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

    def fit_to(self, replica: "Replica") -> None:
        """Fails unless the state is for such variables, or can be dropped."""
        try:
            self._check_shapes(replica.places, replica.shapes, replica.tables)
        except InvalidArgumentError:
            if not self.is_dispensable:
                raise
            self.tensors, self.large = [], {}

    def _check_shapes(
        self, names: Sequence[str], shapes: Sequence[tuple[int | None, ...]], tables: Container[str]
    ) -> None:
        if self.tensors and len(self.tensors) != len(names):
            raise InvalidArgumentError(
                f"the saved optimizer state is of {len(self.tensors)} variables, but this "
                f"optimizer has {len(names)}"
            )
        for index, slots in enumerate(self.tensors):
            is_listed = index in self.large or "ids" in slots
            if is_listed and names[index] not in tables:
                raise InvalidArgumentError(
                    f"the saved optimizer state of {names[index]!r} is that of a paramd embedding; "
                    "load the weights before the model is compiled"
                )
            sums = {_SUM: self.sums[index]} if index in self.sums else {}
            # The client checks a table's own state, and the matrix of any ids may be of any length.
            for slot, array in ({} if is_listed else slots | sums).items():
                # Row-wise Adagrad has a sum for each row, which the server checks.
                is_by_row = slot == "sum" and array.ndim <= 1 and "rowwise" in self.kind
                skipped = int(shapes[index][:1] == (None,))
                fits = array.shape[skipped:] == shapes[index][skipped:]
                if slot != "updates" and not is_by_row and not fits:
                    raise InvalidArgumentError(
                        f"{names[index]!r} has shape {list(shapes[index])}, but its saved {slot} "
                        f"has shape {list(array.shape)}"
                    )


class CheckpointEntry(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Puts the arrays that `save` stores into a `tf.train.Checkpoint`."""

    def __init__(
        self, save: Callable[[dict[str, Any]], None], load: Callable[[Mapping[str, Any]], None]
    ) -> None:
        self._save, self._load = save, load

    def serialize(self) -> bytes:
        store: dict[str, Any] = {}
        self._save(store)
        np.savez(archive := io.BytesIO(), **store)
        return archive.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        with np.load(io.BytesIO(string_value)) as store:
            self._load(store)
