"""The floor: the same bytes to another process and back over TCP, and nothing else."""

import multiprocessing
import socket

from contest import timed
from workloads import PARAMETERS, gradient


def _echo(server, size):
    buffer = bytearray(size)
    with server.accept()[0] as connection:
        while connection.recv_into(buffer, size, socket.MSG_WAITALL) == size:
            connection.sendall(buffer)


def echo():
    sent, received = gradient(PARAMETERS), gradient(PARAMETERS)
    with socket.create_server(("127.0.0.1", 0)) as server:
        other = multiprocessing.get_context("spawn").Process(
            target=_echo, args=(server, sent.nbytes), daemon=True
        )
        other.start()
        with socket.create_connection(server.getsockname()) as connection:

            def step():
                connection.sendall(sent)
                assert (
                    connection.recv_into(received, sent.nbytes, socket.MSG_WAITALL) == sent.nbytes
                )

            yield timed(step)
        other.join()
