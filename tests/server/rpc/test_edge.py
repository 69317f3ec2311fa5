"""What every call passes through before and after its handler."""

import socket

import grpc
import pytest
from support.common import reserved_address, run_paramd, serving
from support.stock_client import SERVICE

Code = grpc.StatusCode


def failure_of(address, method, messages):
    """Calls any method as a stream of raw bytes."""
    with grpc.insecure_channel(address) as channel:
        call = channel.stream_stream(f"/{SERVICE.full_name}/{method}")(iter(messages), timeout=30)
        with pytest.raises(grpc.RpcError) as caught:
            list(call)
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize("method", list(SERVICE.methods), ids=lambda method: method.name)
def test_a_request_that_is_malformed_or_missing_is_refused(clusters, method):
    address = clusters[1].address
    assert failure_of(address, method.name, [b"\xff"]) == (
        Code.INVALID_ARGUMENT,
        f"shard 0: the request is not a {method.input_type.full_name}",
    )
    assert failure_of(address, method.name, [])[0] == Code.INVALID_ARGUMENT


def test_an_unknown_method_is_unimplemented(clusters):
    assert failure_of(clusters[1].address, "Nothing", [b""])[0] == Code.UNIMPLEMENTED


def test_a_follower_whose_port_is_taken_never_joins():
    with reserved_address() as first, socket.create_server(("127.0.0.1", 0)) as taken:
        peers = f"--peers={first},127.0.0.1:{taken.getsockname()[1]}"
        with serving(peers) as leader:
            assert "listens on" in leader.stderr.readline()
            for _ in range(10):
                follower = run_paramd("serve", peers, "--shard=1")
                assert follower.returncode == 1
                assert "the port is taken" in follower.stderr
            leader.terminate()
            assert "has joined" not in leader.stderr.read()
