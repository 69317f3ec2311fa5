"""Puts a distance between a worker and its shards."""

import contextlib
import math
import queue
import socket
import threading
import time
from dataclasses import dataclass

import paramd

# A client that has seen a quicker round trip takes itself for near, and makes one more.
NEAREST_MS = 4


class Relay:
    """Holds back all that passes to or from a shard for `seconds`, and to a rate each way.

    Unlike a delayed wire, it adds no waits for TCP's window.
    """

    def __init__(self, shard, seconds, bits_per_second=math.inf):
        self.seconds, self._rate = seconds, bits_per_second
        self.bytes = 0
        self._lock = threading.Lock()
        self._free_at = [0, 0]
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._start(self._accept, int(shard.rpartition(":")[2]))

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _start(self, work, *arguments):
        def run():
            with contextlib.suppress(OSError):
                work(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self, port):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for direction, (source, sink) in enumerate([ends, ends[::-1]]):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._start(self._receive, direction, source, held := queue.SimpleQueue())
                self._start(self._send, held, sink)

    def _receive(self, direction, source, held):
        try:
            while data := source.recv(2**20):
                with self._lock:
                    self.bytes += len(data)
                    begins = max(self._free_at[direction], time.monotonic())
                    self._free_at[direction] = ends = begins + 8 * len(data) / self._rate
                held.put((ends + self.seconds, data))
        finally:
            held.put(None)

    def _send(self, held, sink):
        for due, data in iter(held.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@dataclass(frozen=True)
class Link:
    client: paramd.Client
    relays: list
    milliseconds: float

    def round_trips(self, measure):
        """What the distance adds to the ms that `measure` gives, in round trips."""
        times = []
        for milliseconds in (NEAREST_MS + self.milliseconds, NEAREST_MS):
            for relay in self.relays:
                relay.seconds = milliseconds / 2000
            times.append(measure())
        return (times[0] - times[1]) / self.milliseconds


@contextlib.contextmanager
def relayed(cluster, milliseconds):
    """Yields a Link that measures with a round trip of so many ms."""
    with contextlib.ExitStack() as stack:
        relays = [
            stack.enter_context(contextlib.closing(Relay(address, NEAREST_MS / 2000)))
            for address in cluster.addresses
        ]
        yield Link(paramd.connect([relay.address for relay in relays]), relays, milliseconds)
