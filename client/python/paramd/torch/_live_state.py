"""`optimizer.state`, which reads the job's state when it is asked, and writes changes back."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from paramd.errors import FailedPreconditionError
from paramd.torch._digest import digest
from paramd.torch._job_state import WORKER_KEYS, Entry, JobState, Saved


class _View(MutableMapping[str, Any]):
    """One parameter's. Wrappers such as Lookahead keep keys of their own beside the job's."""

    def __init__(self, live: "LiveState", name: str, extras: Entry) -> None:
        self._live, self._name, self.extras = live, name, extras

    def __getitem__(self, key: str) -> Any:
        holder = self._holder(key)
        if holder is not self.extras and key != "step" and isinstance(holder[key], Tensor):
            holder[key] = holder[key].to(self._live.device(self._name))
        return holder[key]

    def __setitem__(self, key: str, value: Any) -> None:
        holder = self._holder(key)
        # Or a framework that moves each value to the GPU would leave all of them there.
        is_stored = holder is not self.extras and isinstance(value, Tensor)
        holder[key] = value.cpu() if is_stored else value

    def __delitem__(self, key: str) -> None:
        del self._holder(key)[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._live.read(self._name), *self.extras])

    def __len__(self) -> int:
        return len(self._live.read(self._name)) + len(self.extras)

    def clear(self) -> None:
        self.extras.clear()
        self._live.reset(self._name)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _holder(self, key: str) -> Entry:
        is_job_key = key not in self.extras and self._live.is_job_key(self._name, key)
        return self._live.read(self._name) if is_job_key else self.extras


class LiveState:
    """Stands behind `optimizer.state`. A table's is too large to show, so its entry is empty."""

    def __init__(
        self, job_state: JobState, dense: Mapping[str, Tensor], tables: Mapping[str, Tensor]
    ) -> None:
        self._job_state = job_state
        self._dense = dense
        self._parameters = {**dense, **tables}
        self._read: dict[str, Entry] | None = None
        self._digests: dict[str, str] = {}
        self._tables_to_reset: set[str] = set()
        self._tables_looked_at: set[str] = set()
        # Tensors from before a step that the program still holds, with their versions and names.
        self._outdated: list[tuple[weakref.ref[Tensor], int, str]] = []

    def views(self, extras: Mapping[str, Entry]) -> defaultdict[Tensor, Any]:
        views = {p: _View(self, n, extras.get(n, {})) for n, p in self._parameters.items()}
        return defaultdict(dict, views)

    def read(self, name: str) -> Entry:
        if name not in self._dense:
            self._tables_looked_at.add(name)
            return {}
        if self._read is None:
            # Lightning goes through the state while an exception ends the program.
            if not self._job_state.may_read():
                return {}
            with torch.inference_mode(False):
                self._read = self._job_state.read_dense()
            self._digests = {name: digest(entry) for name, entry in self._read.items()}
        return self._read[name]

    def reset(self, name: str) -> None:
        self.read(name).clear()
        self._tables_to_reset |= {name} - self._dense.keys()

    def device(self, name: str) -> torch.device:
        return self._dense[name].device

    def is_job_key(self, name: str, key: str) -> bool:
        if name not in self._dense:
            self._tables_looked_at.add(name)
            return False
        return key in self._job_state.keys[name]

    def split(self, name: str, entry: Mapping[str, Any]) -> tuple[Entry, Entry]:
        """The job's part of an entry, and the rest."""
        if name not in self._dense or not entry:
            return dict(entry), {}
        extras = {
            k: v for k, v in entry.items() if k not in WORKER_KEYS and not self.is_job_key(name, k)
        }
        return {key: value for key, value in entry.items() if key not in extras}, extras

    def extras(self, state: Mapping[Tensor, Any]) -> dict[str, Entry]:
        return {name: state[self._dense[name]].extras for name in self._dense}

    def send_changes(self, state: MutableMapping[Tensor, Any]) -> None:
        """An entry that the program has removed or replaced counts too."""
        self._refuse_outdated_writes()
        replaced = {
            name: self.split(name, state.get(parameter, {}))
            for name, parameter in self._parameters.items()
            if type(state.get(parameter)) is not _View
        }
        changed = {n: e for n, e in (self._read or {}).items() if digest(e) != self._digests[n]}
        if changed and (missed := self._tables_looked_at - self._tables_to_reset - replaced.keys()):
            self.forget()
            raise FailedPreconditionError(
                f"optimizer.state does not show the state of table {min(missed)!r}, so the changes "
                "to the other entries are dropped too; clear() its entry, or change a state_dict()"
            )
        changed |= {name: entry for name, (entry, _) in replaced.items()}
        changed |= {name: {} for name in self._tables_to_reset}
        if changed:
            self._job_state.write(Saved(changed))
        for name, (_, extras) in replaced.items():
            state[self._parameters[name]] = _View(self, name, extras)
        self.forget()

    def forget(self) -> None:
        for name, entry in (self._read or {}).items():
            tensors = [value for value in entry.values() if isinstance(value, Tensor)]
            self._outdated += [(weakref.ref(t), t._version, name) for t in tensors]
        self._read, self._tables_to_reset, self._tables_looked_at = None, set(), set()

    def _refuse_outdated_writes(self) -> None:
        held = [
            (t, version, name) for ref, version, name in self._outdated if (t := ref()) is not None
        ]
        self._outdated = [(weakref.ref(t), t._version, name) for t, _, name in held]
        if written := [name for tensor, version, name in held if tensor._version != version]:
            raise FailedPreconditionError(
                f"a tensor of the state of {written[0]!r} was changed, but it is a copy from "
                "before a step; take it from optimizer.state again"
            )
