"""The graph that is being traced, which already holds the forward pass, and calls out of it."""

import contextlib
import signal
from collections.abc import Iterator

import tensorflow as tf

from paramd import _core
from paramd.errors import Error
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


def is_gradient_of_loop() -> bool:
    """Whether this graph is the backward pass of the body of a `tf.while_loop`."""
    return hasattr(tf.compat.v1.get_default_graph(), "while_op_needs_rewrite")


@contextlib.contextmanager
def ended_by_ctrl_c() -> Iterator[None]:
    """Ctrl-C ends a graph's wait for a server, so that the main thread can raise it.

    The block ends without an error, which TensorFlow would raise in place of KeyboardInterrupt.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _core.heed_ctrl_c()
    try:
        yield
    except Error:
        if not _core.is_ctrl_c_pending():
            raise
    finally:
        _core.ignore_ctrl_c()
