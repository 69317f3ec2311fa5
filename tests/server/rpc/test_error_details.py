"""Errors carry their cause as standard status details, which a stock client can read."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf import message_factory
from support.stock_client import SERVICE, Stub

import paramd

RpcStatus, ErrorDetail = (
    message_factory.GetMessageClass(SERVICE.file.message_types_by_name[name])
    for name in ("RpcStatus", "ErrorDetail")
)


def failure_of(method, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        method(**fields)
    return caught.value


def detail_of(error):
    """Checks what gRPC's own readers of status details check."""
    trailer = dict(error.trailing_metadata()).get("grpc-status-details-bin")
    if trailer is None:
        return None
    status = RpcStatus.FromString(trailer)
    assert (status.code, status.message) == (error.code().value[0], error.details())
    (packed,) = status.details
    assert packed.type_url == "type.googleapis.com/paramd.v1.ErrorDetail"
    return ErrorDetail.FromString(packed.value)


@pytest.fixture
def stub(clients):
    stub = Stub(clients[1].address)
    stub.OpenJob(
        job="details", spec={"optimizer": {"type": "sgd"}, "tensors": [{"name": "w", "shape": [1]}]}
    )
    return stub


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([np.nan], "REASON_VALUE_NAN"),
        ([-np.inf], "REASON_VALUE_INFINITE"),
        ([1e30], "REASON_VALUE_TOO_LARGE"),
        ([1, 2], "REASON_UNSPECIFIED"),
    ],
)
def test_a_refused_push_gives_its_reason(stub, values, reason):
    dense = [{"name": "w", "data": np.float32(values).tobytes()}]
    error = failure_of(stub.Push, job="details", dense=dense)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert ErrorDetail.Reason.Name(detail_of(error).reason) == reason


def test_each_shard_names_itself(clients):
    for shard, address in enumerate(Stub(clients[3].address).GetCluster().addresses):
        detail = detail_of(failure_of(Stub(address).DescribeJob, job="absent"))
        assert detail.HasField("shard")
        assert detail.shard == shard


def test_an_error_of_grpc_itself_has_no_detail(stub):
    error = failure_of(stub.DescribeJob, job="x" * 2**24)
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert detail_of(error) is None


def test_our_client_does_not_retry_a_request_that_is_too_large(clients):
    with pytest.raises(paramd.ResourceExhaustedError):
        paramd.connect(clients[1].address, timeout=60).delete_job("x" * 2**24)


def test_our_client_takes_an_answer_of_any_size():
    def answering(method, **fields):
        response = message_factory.GetMessageClass(SERVICE.methods_by_name[method].output_type)
        answer = response(**fields).SerializeToString()
        return grpc.unary_unary_rpc_method_handler(lambda _request, _context: answer)

    server = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    names = ["x" * 2**20] * 17
    handlers = {
        "GetCluster": answering("GetCluster", addresses=[address]),
        "ListJobs": answering("ListJobs", jobs=names),
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
    )
    server.start()
    try:
        assert paramd.connect(address, timeout=30).list_jobs() == names
    finally:
        server.stop(None)


def test_a_name_is_not_taken_for_a_reason(stub):
    dense = [{"name": "is infinity; it must be finite", "data": bytes(4)}]
    error = failure_of(stub.Push, job="details", dense=dense)
    assert detail_of(error).reason == ErrorDetail.REASON_UNSPECIFIED
