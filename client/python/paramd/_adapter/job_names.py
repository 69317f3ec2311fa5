"""Names the job of an optimizer that was given no name, so that no other run finds it."""

import collections
import contextlib
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from paramd._adapter import torchrun
from paramd._adapter.ranks import Placement
from paramd._arguments import text
from paramd.client import Client
from paramd.errors import InvalidArgumentError, ResourceExhaustedError
from paramd.results import CheckpointInfo

_PREFIX = "unnamed-"
_DIGITS = 16

# By run and rank. Every rank makes its optimizers in the same order.
_opened: collections.Counter[tuple[str, int | None]] = collections.Counter()


def check_needs_no_name(arguments: Mapping[str, Any]) -> None:
    """Refuses what looks for an earlier run's job."""
    source = arguments.get("from_checkpoint")
    if source is not None and not isinstance(source, CheckpointInfo | tuple | list):
        raise InvalidArgumentError(
            f"from_checkpoint={source!r} does not say of which job; give job=, or a pair "
            "(job, checkpoint)"
        )
    if arguments.get("if_exists") == "resume" and not arguments.get("run_id"):
        raise InvalidArgumentError("if_exists='resume' does not say which job; give job=")


def of_launch(place: Placement, *, outlives_restarts: bool) -> str:
    """The name that any rank knows from before a restart, or else a fresh one."""
    if outlives_restarts and torchrun.hides_restarts():
        raise InvalidArgumentError(
            "a restart cannot find its job while torchrun keeps no log folder; give job=, or leave "
            "out its --log-dir"
        )
    ranks = place.ranks
    if place.world_size != (1 if ranks is None else ranks.world_size):
        raise InvalidArgumentError(
            f"nothing shows which {place.world_size} workers belong to one launch; give them all "
            "the same job=, such as job='run-1'"
        )
    name_file = torchrun.next_name_file()
    name = name_file.read_text() if name_file is not None and name_file.exists() else ""
    fresh = _PREFIX + uuid.uuid4().hex[:_DIGITS]
    if ranks is None:
        name = name or fresh
    else:
        name = ranks.agree("job", name, lambda known: next(filter(None, known), fresh))
    if name_file is not None:
        # Whole or not at all, since torchrun may kill this process at any time.
        partial = name_file.with_suffix(".partial")
        partial.write_text(name)
        partial.replace(name_file)
    return name


@contextlib.contextmanager
def of_run(run_id: str, rank: int | None) -> Iterator[str]:
    """The name is used up only if the job opens, so that one rank may try again."""
    key = text("run_id", run_id), rank
    yield _PREFIX + torchrun.digest(run_id, _opened[key])[:_DIGITS]
    _opened[key] += 1


@contextlib.contextmanager
def explaining_full_server(client: Client) -> Iterator[None]:
    """Nobody chose their names, so they are easily forgotten until the server is full."""
    try:
        yield
    except ResourceExhaustedError as error:
        left = [name for name in client.list_jobs() if name.startswith(_PREFIX)]
        if not left:
            raise
        raise ResourceExhaustedError(
            f"{error}. Jobs of runs that named none stay until they are deleted, and the server "
            f"has {len(left)}, such as {left[0]!r}; `paramd delete` removes one whose run is over"
        ) from None
