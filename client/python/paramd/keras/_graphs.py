"""Questions about the graph that is being traced, which already holds the forward pass."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import tensorflow as tf

from paramd.keras import _owners

_OWN_SCOPE = "paramd_load"
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
# These take a predicate or an index before the arguments of their branches.
_BRANCHES = ("If", "Case")


def enclosing() -> list[tf.Graph]:
    """Innermost first, and none when running eagerly."""
    graphs = []
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        graphs.append(graph)
        graph = graph.outer_graph
    return graphs


def trace_again() -> tf.Variable | None:
    """Has `tf.function` discard the trace under way, as it does a first that creates a variable.

    Returns that variable, which must be kept alive, or None if this is not a first trace.
    """
    if not _owners.is_in_first_trace():
        return None
    try:
        return tf.Variable(0.0, trainable=False, name="paramd_trace_again")
    except ValueError:  # The first trace was that of a function further out.
        return None


@contextlib.contextmanager
def own_writes() -> Iterator[None]:
    """Hides the operations inside it from `written`."""
    with tf.name_scope(_OWN_SCOPE):
        yield


def written(variables: Mapping[str, tf.Variable]) -> set[str]:
    """The names of the variables that the operations traced so far may assign."""
    names = {id(variable.handle): name for name, variable in variables.items()}
    found = set()
    for graph in reversed(enclosing()):
        definition = graph.as_graph_def()
        functions = {function.signature.name: function for function in definition.library.function}
        targets = _targets(definition.node, functions)
        for outer, inner in graph.captures:
            if name := names.get(id(outer)):
                names[id(inner)] = name
                if inner.op.name in targets:
                    found.add(name)
    return found


def _targets(nodes: Iterable[Any], functions: Mapping[str, Any]) -> Set[str]:
    """The inputs that these NodeDefs assign, themselves or in the functions that they call."""
    targets = set()
    for node in nodes:
        if _OWN_SCOPE in node.name:
            continue
        if node.op.startswith(_WRITES):
            targets.add(node.input[0])
        arguments = node.input[1:] if node.op.endswith(_BRANCHES) else node.input
        for attribute in node.attr.values():
            for called in (attribute.func, *attribute.list.func):
                if function := functions.get(called.name):
                    inside = _targets(function.node_def, functions)
                    pairs = zip(arguments, function.signature.input_arg, strict=False)
                    targets.update(given for given, taken in pairs if taken.name in inside)
    return targets
