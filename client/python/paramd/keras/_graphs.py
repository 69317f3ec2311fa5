"""Questions about the graph that is being traced, which already holds the forward pass."""

import tensorflow as tf

from paramd.keras import _owners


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
