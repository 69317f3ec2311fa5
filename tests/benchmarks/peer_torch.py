"""PyTorch's optimizers and RPC, DeepSpeed's CPUAdam, and FBGEMM's embeddings."""

import contextlib
import multiprocessing

import torch
from contest import timed
from torch.distributed import rpc
from workloads import BATCH_ROWS, DIM, PARAMETERS, batches, free_port, gradient

# What the RPC server holds.
_held = {}


def _optimizer(rule, parameter):
    if rule == "adan":
        from timm.optim import Adan

        return Adan([parameter], foreach=True)
    if rule == "qhm":
        from qhoptim.pyt import QHM

        return QHM([parameter], lr=1e-3, momentum=0.999, nu=0.7)
    if rule == "deepspeed":
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return DeepSpeedCPUAdam([parameter], adamw_mode=False)
    if rule == "sparse_adam":
        return torch.optim.SparseAdam([parameter])
    return torch.optim.Adam([parameter], fused=True)


def kernel(rule, threads):
    torch.set_num_threads(threads)
    parameter = torch.nn.Parameter(torch.from_numpy(gradient(PARAMETERS)))
    parameter.grad = parameter.detach().clone()
    yield timed(_optimizer(rule, parameter).step)


def _join(rank, port, channel):
    # The transport is TCP, and so are both channels: "mpt_uv" uses several connections.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", _transports=["uv"], _channels=[channel]
    )
    rpc.init_rpc(["server", "worker"][rank], rank=rank, world_size=2, rpc_backend_options=options)


def _serve(port, channel, rule, shape):
    _held["weights"] = torch.nn.Parameter(torch.from_numpy(gradient(*shape)))
    _held["optimizer"] = _optimizer(rule, _held["weights"])
    _join(0, port, channel)
    rpc.shutdown()


@contextlib.contextmanager
def _rpc_server(channel, rule, shape):
    port = free_port()
    server = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(port, channel, rule, shape), daemon=True
    )
    server.start()
    _join(1, port, channel)
    yield
    rpc.shutdown()
    server.join()


def _push_pull(gradients):
    _held["weights"].grad = gradients
    _held["optimizer"].step()
    return _held["weights"].detach()


def _look_up(ids):
    return _held["weights"].detach().index_select(0, ids)


def _push_rows(ids, rows):
    weights = _held["weights"]
    weights.grad = torch.sparse_coo_tensor(ids[None], rows, weights.shape, check_invariants=False)
    _held["optimizer"].step()


def rpc_dense(channel):
    gradients = torch.from_numpy(gradient(PARAMETERS))
    with _rpc_server(channel, "adan", [PARAMETERS]):
        yield timed(lambda: rpc.rpc_sync("server", _push_pull, (gradients,)), 5)


def rpc_sparse(channel, rows):
    drawn, gradients = batches(rows), torch.from_numpy(gradient(BATCH_ROWS, DIM))

    def step():
        ids = torch.from_numpy(next(drawn))
        rpc.rpc_sync("server", _look_up, (ids,))
        rpc.rpc_sync("server", _push_rows, (ids, gradients))

    with _rpc_server(channel, "sparse_adam", [rows, DIM]):
        yield timed(step, 15)


def fbgemm(rows):
    """In this process, with no network and no index: ids are positions."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    table = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    )
    drawn, gradients = batches(rows), torch.from_numpy(gradient(BATCH_ROWS, DIM))
    offsets = torch.arange(BATCH_ROWS + 1)
    yield timed(lambda: table(torch.from_numpy(next(drawn)), offsets).backward(gradients), 25)
