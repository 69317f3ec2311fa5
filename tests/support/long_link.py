"""A link with delay and a limited rate, across which the kernel's own TCP runs.

It needs a network of one's own. Packets to FAR go into a tunnel, and come back later with their
addresses swapped, which leaves their checksums right. So dialling FAR reaches what listens on NEAR.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import threading
import time

from support.own_network import ip

NEAR, FAR = "198.51.100.1", "198.51.100.2"
_TUNSETIFF, _TUN_WITHOUT_INFO = 0x400454CA, 0x1001


def _carry(tunnel, port, round_trip, bits_per_second, stop):
    # For each direction. Like a router, it queues for a round trip at most.
    queues, free_at = [collections.deque(), collections.deque()], [0, 0]
    while not stop.is_set():
        due = min((queue[0][0] for queue in queues if queue), default=time.monotonic() + 0.05)
        select.select([tunnel], [], [], max(due - time.monotonic(), 0))
        now = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            for _ in range(256):
                packet = os.read(tunnel, 2**16)
                side = packet[22:24] == port.to_bytes(2)
                if packet[0] != 0x45 or free_at[side] > now + round_trip:
                    continue
                free_at[side] = max(free_at[side], now) + 8 * len(packet) / bits_per_second
                swapped = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
                queues[side].append((free_at[side] + round_trip / 2, swapped))
        for queue in queues:
            while queue and queue[0][0] <= now:
                os.write(tunnel, queue.popleft()[1])


@contextlib.contextmanager
def long_link(port, round_trip, bits_per_second):
    """For a server on that port. Its packets have up to 9,000 bytes."""
    tunnel = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", b"long", _TUN_WITHOUT_INFO))
    ip(f"address add {NEAR} peer {FAR} dev long", "link set long mtu 9000 txqueuelen 20000 up")
    stop = threading.Event()
    carrier = threading.Thread(
        target=_carry, args=(tunnel, port, round_trip, bits_per_second, stop)
    )
    carrier.start()
    try:
        yield
    finally:
        stop.set()
        carrier.join()
        os.close(tunnel)
