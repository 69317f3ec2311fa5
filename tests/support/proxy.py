"""A loopback TCP proxy that loses or delays data when it is told to."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, target, delay=0, only_grpc=False):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self.delay, self._only_grpc = delay, only_grpc
        self.swallow_replies = False
        self.swallow_requests = False
        self.sent = self.received = 0
        """Bytes from its clients, and for them."""
        self.cut_after_receiving = self.longest_request = None
        self._counting = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Breaks the present connections. New ones pass everything."""
        # The lock keeps the first bytes of a new one from being swallowed.
        with self._counting:
            broken, self._sockets = self._sockets, []
            for one in broken:
                with contextlib.suppress(OSError):
                    one.shutdown(socket.SHUT_RDWR)
            self.swallow_replies = self.swallow_requests = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            self._sockets += [near, far]
            for ends in ((near, far, "swallow_requests"), (far, near, "swallow_replies")):
                ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _count(self, size, switch):
        """Returns whether the connection goes on."""
        with self._counting:
            if switch == "swallow_requests":
                self.sent += size
                return True
            self.received += size
            if self.cut_after_receiving is None or self.received < self.cut_after_receiving:
                return True
            self.cut_after_receiving = None
            return False

    def _relay(self, source, sink, switch):
        is_request = switch == "swallow_requests"
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self._only_grpc and data.startswith(b"paramd"):
                    break
                time.sleep(self.delay)
                if self.longest_request and len(data) > self.longest_request and is_request:
                    break
                if not self._count(len(data), switch):
                    break
                if not getattr(self, switch):
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
