"""A direct connection by hand, for what our own client would never send."""

import mmap
import os
import socket
import struct

from google.protobuf import message_factory

from support.stock_client import POOL

HELLO, WELCOME, SHARE, CALL, MESSAGE, STATUS, RELEASE, HEARTBEAT = range(1, 9)
PREFACE = b"paramd-direct/1\n"
# The kind, is_last, is_shared, the slot, the offset in that, and the size.
HEADER = struct.Struct("<BBBBII")
SLOT_BYTES = 2**20 + 2**16


def message(name, /, **fields):
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"paramd.{name}"))(**fields)


class DirectConnection:
    def __init__(self, address, token="", tls=None):
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(PREFACE)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._input = self.socket.makefile("rb")
        self.token = token
        self.descriptor = self.memory = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._input.close()
        self.socket.close()
        if self.descriptor is not None:
            os.close(self.descriptor)

    @property
    def _authorization(self):
        return f"Bearer {self.token}".encode()

    def send(self, kind, body=b"", last=False):
        body = body if isinstance(body, bytes) else body.SerializeToString()
        self.socket.sendall(HEADER.pack(kind, last, 0, 0, 0, len(body)) + body)

    def receive(self):
        """The kind and bytes of the next frame that is not in shared memory. None at the end."""
        try:
            header = self._input.read(HEADER.size)
        except ConnectionResetError:
            return None
        if not header:
            return None
        kind, _, is_shared, _, _, size = HEADER.unpack(header)
        return kind, b"" if is_shared else self._input.read(size)

    def greet(self):
        """The shard's welcome, or None if it hangs up."""
        port = self.socket.getsockname()[1]
        fields = {"authorization": self._authorization, "wants_shared_memory": True, "port": port}
        self.send(HELLO, message("direct.v1.Hello", **fields))
        frame = self.receive()
        return frame and message("direct.v1.Welcome").FromString(frame[1])

    def share(self, offer, secret=None):
        """Whether the shard has sent memory."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local:
            local.bind("")
            local.sendto(secret or offer.secret, b"\0" + offer.socket_name)
            self.send(SHARE)
            assert self.receive()[0] == SHARE
            local.setblocking(False)
            try:
                [self.descriptor] = socket.recv_fds(local, 1, 1)[1]
            except BlockingIOError:
                return False
        self.memory = mmap.mmap(self.descriptor, 0)
        return True

    def begin(self, method):
        fields = {"authorization": self._authorization, "has_shared_memory": bool(self.memory)}
        self.send(CALL, message("direct.v1.Call", method=method, **fields))

    def point_at(self, size, slot=0, offset=0):
        """Says that the call's last message lies in the shared memory."""
        self.socket.sendall(HEADER.pack(MESSAGE, 1, 1, slot, offset, size))

    def status(self):
        """None if the shard hangs up instead."""
        while frame := self.receive():
            if frame[0] == STATUS:
                return message("direct.v1.Status").FromString(frame[1])
        return None

    def call(self, method, request):
        self.begin(method)
        self.send(MESSAGE, request, last=True)
        return self.status()
