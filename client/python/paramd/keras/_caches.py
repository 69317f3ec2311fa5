"""Layers that compute from copies of their weights, which they make in `finalize_state`.

A graph holds such copies as constants, so it goes on using them after the weights are loaded.
"""

import functools
import logging
import weakref
from collections.abc import Mapping, Sequence, Set
from typing import Any

import keras
import tensorflow as tf

from paramd.errors import FailedPreconditionError
from paramd.keras import _graphs, _owners

_log = logging.getLogger("paramd")


def _is_normalization(layer: keras.Layer) -> bool:
    stock, kind = keras.layers.Normalization, type(layer)
    return kind.call is stock.call and kind.finalize_state is stock.finalize_state


def _follow_weights(layer: keras.layers.Normalization) -> None:
    """Has each call make the copies anew, so that a graph reads the variables."""

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call(inputs: Any) -> Any:
        kept = layer.mean, layer.variance
        layer.finalize_state()
        try:
            return type(layer).call(layer, inputs)
        finally:
            # A graph's tensors must not outlive it.
            layer.mean, layer.variance = kept

    layer.call = functools.wraps(layer.call)(call)


class Caches:
    """Keeps the copies of a model's buffers up to date. `names` are the buffers', by their ids."""

    def __init__(self, model: keras.Layer | None, names: Mapping[int, str]) -> None:
        self._layers: list[tuple[keras.Layer, set[str]]] = []
        for layer in _owners.layers_of(model):
            if hasattr(layer, "finalize_state"):
                own = {names[id(weight)] for weight in layer.weights if id(weight) in names}
                self._layers += [(layer, own)] if own else []
        self.names = {name for _, own in self._layers for name in own}
        # Under `fit` the forward pass has been traced by now, with this worker's own copies.
        self._first_graphs = weakref.WeakSet(_graphs.enclosing()[:1])
        self._retrace_variable: tf.Variable | None = None
        if fixed := [layer for layer, _ in self._layers if _is_normalization(layer)]:
            for layer in fixed:
                _follow_weights(layer)
            self._forget_traces(fixed)

    def refresh(self, loaded: Set[str]) -> None:
        """Call it after those buffers were given other values."""
        layers = [layer for layer, own in self._layers if not own.isdisjoint(loaded)]
        for layer in layers:
            layer.finalize_state()
            _log.warning(
                "paramd: layer %r now has the job's statistics in place of this worker's; a "
                "tf.function or tf.data pipeline of your own that has already traced it may keep "
                "the old ones, so call optimizer.pull_weights() before making one",
                layer.name,
            )
        if others := [layer for layer in layers if not _is_normalization(layer)]:
            self._forget_traces(others)

    def redo_trace(self, loaded: Set[str]) -> None:
        """Keeps the graph under way from running, if it has copies of those from before."""
        is_first = any(graph in self._first_graphs for graph in _graphs.enclosing())
        for layer, own in self._layers:
            if own.isdisjoint(loaded) or (_is_normalization(layer) and not is_first):
                continue
            self._retrace_variable = _graphs.trace_again()
            if self._retrace_variable is None:
                raise FailedPreconditionError(
                    f"layer {layer.name!r} was traced with this worker's statistics, which are not "
                    "the job's; build the model and call optimizer.pull_weights() before the "
                    "first step"
                )
            return

    def _forget_traces(self, layers: Sequence[keras.Layer]) -> None:
        for model in _owners.models_with(layers):
            for kind in ("train", "test", "predict"):
                # Not set to None, since a loop that is under way calls it again.
                if getattr(model, f"{kind}_function", None) is not None:
                    getattr(model, f"make_{kind}_function")(force=True)
