"""A set of objects that keeps none of them alive."""

import weakref
from typing import TypeVar

_Item = TypeVar("_Item")


class WeakRegistry(weakref.WeakValueDictionary[int, _Item]):
    """Unlike a WeakSet it goes by identity, and may be listed while another thread adds to it."""

    def add(self, item: _Item) -> None:
        self.setdefault(id(item), item)

    def discard(self, item: _Item) -> None:
        self.pop(id(item), None)

    def alive(self) -> list[_Item]:
        return [item for reference in self.valuerefs() if (item := reference()) is not None]
