"""Buffers keep their type and their bits, and may be declared anew."""

import shutil
import threading
from functools import partial

import grpc
import ml_dtypes
import numpy as np
import pytest
import safetensors
from support.common import BLOCK, ROOT, together
from support.recipes import rich_job
from support.stock_client import StockWorker, Stub

import paramd

LARGE = 1146858071
SMALL_FLOATS = ["float16", "bfloat16", *(n for n in dir(ml_dtypes) if n.startswith("float8_"))]
TYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float32", "float64", "longdouble", "complex64", "complex128", "clongdouble"),
    *SMALL_FLOATS,
]
RECIPE = {"optimizer": {"type": "sgd", "lr": 1}, "dense": {"w": [0.0]}}


def any_bits(rng, dtype, *shape):
    """NaNs with payloads, denormals and infinities are among them."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 2 if dtype == "bool" else 256, size, np.uint8).view(dtype).reshape(shape)


def every_buffer(seed):
    rng = np.random.default_rng(seed)
    shapes = [(), (0, 3), (7,), (3, 331)]
    buffers = {f"{t}{shape}": any_bits(rng, t, *shape) for t in TYPES for shape in shapes}
    for dtype in ("uint8", "bfloat16", "float32", "int64"):
        count = 3 * BLOCK * 4 // np.dtype(dtype).itemsize + 1
        buffers[f"long {dtype}"] = any_bits(rng, dtype, count)
    return buffers


def exactly(arrays):
    return {n: (a.dtype, a.shape, hash(a.tobytes())) for n, a in arrays.items() if n != "w"}


@pytest.mark.parametrize("wire", ["bfloat16", "float16"])
def test_every_type_keeps_its_bits_on_a_narrow_wire(new_job, wire):
    first, second = every_buffer(0), every_buffer(1)
    job = new_job(dense={"w": [0.0]}, buffers=first, push_dtype=wire, pull_dtype=wire)
    weights = job.pull()
    assert exactly(weights) == exactly(first)
    job.assign(second)
    job.push_pull({"w": [1]}, out=weights, loss_scale=4)
    assert exactly(weights) == exactly(job.push_pull({"w": [1]}).weights) == exactly(second)
    tensors = job.describe().tensors
    assert {n: (t.dtype, t.parameters) for n, t in tensors.items() if t.buffer} == {
        name: (array.dtype.name, array.size) for name, array in first.items()
    }


def test_they_outlast_kills_checkpoints_other_shard_counts_and_exports(stored, tmp_path):
    cluster, client = stored(3)
    job = client.open_job("j", **RECIPE, buffers=every_buffer(0))
    job.checkpoint()
    job.assign(every_buffer(1))
    # Each takes the shape and type of the one after it.
    names, arrays = list(every_buffer(2)), list(every_buffer(2).values())
    expected = dict(zip(names, arrays[1:] + arrays[:1], strict=True))
    job.replace_buffers(expected)
    cluster.kill()
    cluster.restart()
    assert exactly(job.pull()) == exactly(expected)
    assert exactly(client.open_checkpoint("j", job.checkpoint()).pull()) == exactly(expected)
    job.close()
    cluster.close()

    _, client = stored(2)
    assert exactly(client.open_job("j").pull()) == exactly(expected)
    fork = client.open_job("fork", **RECIPE, buffers=every_buffer(0), from_checkpoint=("j", 0))
    assert exactly(fork.pull()) == exactly(expected)
    for which in ("latest", None):
        [path] = client.export("j", tmp_path / str(which), checkpoint=which).files
        copy = client.open_job(str(which), optimizer="sgd", from_weights=path)
        assert exactly(copy.pull()) == exactly(expected)
    files = dict(safetensors.deserialize(path.read_bytes()))
    assert all(bytes(files[name]["data"]) == array.tobytes() for name, array in expected.items())
    kinds = {a.dtype.name: (files[n]["dtype"], files[n]["shape"]) for n, a in expected.items()}
    assert [kinds[name][0] for name in ("bool", "bfloat16", "uint16", "complex64")] == [
        *("BOOL", "BF16", "U16", "C64")
    ]
    assert kinds["complex128"] == ("U8", [3, 331, 16])


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_conversions_agree_with_ml_dtypes(clients, dtype):
    width = np.dtype(dtype).itemsize
    every = np.arange(256**width, dtype=f"u{width}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = every.astype(np.float32)
    finite = np.unique(wide[np.isfinite(wide)])
    # E8M0 has no even mantissa for a tie to go to, and ml_dtypes rounds denormal floats up for it.
    normal = finite[1:] if dtype == "float8_e8m0fnu" else finite
    gaps = np.diff(normal)
    between = np.concatenate([normal[:-1] + gaps * part for part in (0, 0.25, 0.5, 0.75)])
    buffers = {"all": every, "rounded": np.zeros(between.size, dtype)}
    job = clients[1].open_job("j", **RECIPE, buffers=buffers)
    out = job.pull(out={"all": np.empty(every.size, np.float32)})
    np.testing.assert_array_equal(out["all"], wide)
    job.assign({"rounded": between})
    assert job.pull()["rounded"].tobytes() == between.astype(dtype).tobytes()


def test_other_types_are_converted_unless_an_integer_would_change(new_job):
    buffers = {"n": [LARGE], "byte": np.uint8([1]), "flag": [True], "x": [0.1], "z": [1j]}
    job = new_job(dense={"w": [0.0]}, buffers=buffers)
    out = {name: np.empty(1, np.float32) for name in ("n", "flag", "x")}
    assert [a[0] for a in job.pull(out=out).values()] == [np.float32(v) for v in (LARGE, 1, 0.1)]
    job.assign({"n": [2.0**62], "byte": [255.0], "flag": [0], "x": [3], "z": np.float32([2])})
    expected = {"w": [0], "n": [2**62], "byte": [255], "flag": [False], "x": [3], "z": [2]}
    for name, value in [
        *(("n", value) for value in (0.5, np.nan, np.inf, 2**63, 2.0**63, 1j)),
        *(("byte", 256), ("byte", -1), ("flag", 2), ("x", 1j)),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=f"'{name}' is .* is no value of"):
            job.assign({"w": [5], name: [value]})
    for name, dtype in [("n", "int32"), ("z", "float32"), ("w", "float64")]:
        with pytest.raises(paramd.InvalidArgumentError, match=f"into an array of {dtype}"):
            job.push_pull({"w": [1]}, out={name: np.empty(1, dtype)})
    for value in (["text"], [None], np.zeros(1, "datetime64[s]"), np.zeros(1, ml_dtypes.int4)):
        with pytest.raises(paramd.InvalidArgumentError, match=r"'odd'.*dtype"):
            job.extend(buffers={"odd": value})
    with pytest.raises(paramd.FailedPreconditionError, match=r"dense\.w"):
        job.replace_buffers({"w": [1]})
    assert {name: array.tolist() for name, array in job.pull().items()} == expected
    job.assign({"n": np.array([[LARGE, 0]], ">i8")[:, 0]})
    assert job.pull("n")["n"] == LARGE


def test_a_worker_with_an_old_layout_follows_a_buffer_that_is_declared_anew(client, new_job):
    job = new_job(dense={"w": [0.0]}, buffers={"b": np.zeros(0, np.float32)})
    other = client.open_job(job.name)
    for values in (np.float32([1, 2]), np.int32([1, LARGE]), np.arange(BLOCK * 2), np.bool_(1)):
        job.extend(buffers={"b": values})
        job.extend(buffers={"b": np.zeros_like(values)})
        assert exactly(other.pull("b")) == exactly({"b": values})
    job.replace_buffers({"b": np.float32([1, 2]), "new": LARGE})
    other.assign({"b": np.int32([3, 4])})
    assert exactly(job.pull("b")) == exactly({"b": np.float32([3, 4])})
    job.replace_buffers({"b": np.int32([5, 6])})
    out = other.push_pull({"w": [1]}, out={"b": np.empty(2, np.float32)}).weights
    assert (out["b"].tolist(), job.step, other.pull()["new"]) == ([5, 6], 1, LARGE)
    job.replace_buffers({"b": [1]})
    with pytest.raises(paramd.InvalidArgumentError, match=r"'b' has shape \[1\]"):
        other.assign({"b": np.int32([7, 8])})


def test_workers_that_keep_declaring_a_buffer_never_show_a_broken_one(client, new_job):
    forms = [np.full(BLOCK * 2, 1.5, "f"), np.full(BLOCK * 2, 7, "i"), np.full(5, 9), np.ones(0)]
    job = new_job(buffers={"b": forms[0]})
    done = threading.Event()

    def write(first):
        worker = client.open_job(job.name)
        for turn in range(first, first + 20):
            worker.replace_buffers({"b": forms[turn % 4]})
        done.set()

    def read():
        while not done.is_set():
            assert exactly(job.pull()) in [exactly({"b": form}) for form in forms]

    together(partial(write, 0), partial(write, 1), read)
    job.replace_buffers({"b": forms[2]})
    assert job.describe().tensors["b"].memory_bytes <= 64


def test_a_script_rejoins_after_its_buffers_have_changed(client):
    recipe = RECIPE | {"buffers": {"grown": np.zeros(1), "kept": [1]}}
    job = client.open_job("j", **recipe)
    changed = {"grown": np.arange(3), "added": np.array(True)}
    job.replace_buffers(changed)
    recipe["buffers"] |= {"brought": [LARGE]}
    assert "brought" not in client.open_job("j", **recipe, role="observer").pull()
    expected = changed | {"kept": np.array([1]), "brought": np.array([LARGE])}
    assert exactly(client.open_job("j", **recipe).pull()) == exactly(expected)
    with pytest.raises(paramd.FailedPreconditionError, match=r"dense\.w is \[1\] in the job"):
        client.open_job("j", optimizer=RECIPE["optimizer"], buffers={"w": [0.0]})


def test_buffers_that_were_stored_as_float32_take_the_declared_type(stored, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "data")
    cluster, client = stored(2)
    fork = client.open_job("fork", **rich_job(200), from_checkpoint=("j", "three"))
    jobs = together(*[partial(client.open_job, "j", **rich_job(200))] * 2)
    for job in (fork, *jobs):
        assert exactly(job.pull("mask")) == exactly({"mask": np.array([-np.inf, 0])})
    jobs[0].assign({"mask": [0.1, 1e300]})
    cluster.kill()
    cluster.restart()
    assert client.open_job("j", **rich_job(200)).pull()["mask"].tolist() == [0.1, 1e300]


def test_a_stock_client_reads_and_writes_buffers_as_words(clusters, client):
    untyped = {"counts": [5, LARGE], "halves": [0.5, 1], "plain": [1 / 3, 2]}
    tensors = [{"name": name, "shape": [2], "buffer": True} for name in untyped]
    spec = {"optimizer": {"type": "sgd"}, "tensors": tensors}
    worker = StockWorker(client.address, "j", spec=spec)
    for name, values in untyped.items():
        worker.write(name, np.float32(values), assign={})
    declared = {"counts": [0, LARGE], "halves": [0, 0], "plain": np.zeros(2, np.float32)}
    job = client.open_job("j", optimizer="sgd", buffers=declared)
    expected = {name: np.float32(values) for name, values in untyped.items()}
    assert exactly(job.pull()) == exactly(expected | {"counts": np.array([5, LARGE])})
    assert worker.pull("plain", np.empty(2, "f")).tolist() == expected["plain"].tolist()

    def write(values, **options):
        form = {"name": "counts", "shape": values.shape, "dtype": values.dtype.name}
        words = np.frombuffer(values.tobytes() + bytes(-values.nbytes % 4), "<f4")
        worker.write("counts", words, assign={"buffers": [form], **options})

    write(np.array([-1, 2**62 + 1]))
    assert worker.pull("counts", np.empty(4, "f")).view("<i8").tolist() == [-1, 2**62 + 1]
    write(np.int8([1, 2, 3]), declare=True)
    assert exactly(job.pull("counts")) == exactly({"counts": np.int8([1, 2, 3])})


def test_a_stock_client_cannot_write_a_buffer_as_what_it_is_not(clients):
    job = clients[1].open_job("j", **RECIPE, buffers={"n": np.int32([1]), "x": np.float32([1])})
    stub = Stub(clients[1].address)
    [piece] = stub.Pull(job="j", selection={"names": ["n"], "type": 2}).weights
    assert (piece.type, piece.dtype, piece.data) == (4, "int32", b"\1\0\0\0")
    form = {"name": "n", "shape": [1], "dtype": "int32"}
    for options, fields, complaint in [
        ({}, {}, "must list it"),
        ({"buffers": [form | {"dtype": "uint32"}]}, {}, "int32' in the job"),
        ({"buffers": [form]}, {"type": 2, "data": bytes(2)}, "travels as words"),
        ({"buffers": [form | {"dtype": "text"}], "declare": True}, {}, "not dtype 'text'"),
        ({"buffers": [form | {"shape": [-1]}], "declare": True}, {}, "negative size"),
        ({"buffers": [form | {"shape": [2**43]}], "declare": True}, {}, "buffer 'n'"),
        ({"buffers": [form | {"shape": [2]}], "declare": True}, {}, "incomplete"),
        ({"buffers": [form, {"name": "x"}], "declare": True}, {}, "does not carry"),
        ({"buffers": [form, {"name": "w"}], "declare": True}, {}, "not a buffer"),
    ]:
        with pytest.raises(grpc.RpcError, match=complaint):
            stub.Assign(job="j", dense=[{"name": "n", "data": bytes(4)} | fields], options=options)

    # Staged as float32, and committed after the buffer has become something else.
    worker = StockWorker(clients[1].address, "j")
    streams = worker.begin("x", assign={}, confirm=True)
    assert next(streams[0].call).HasField("reserved")
    receipts = worker.stage(streams, "x", np.float32([2]))
    job.replace_buffers({"x": np.arange(1000)})
    with pytest.raises(grpc.RpcError, match="int64' in the job"):
        worker.commit(streams, receipts)
    assert exactly(job.pull()) == exactly({"n": np.int32([1]), "x": np.arange(1000)})
