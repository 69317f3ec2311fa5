"""A model's buffers reach the job, other workers and exports as they are."""

import pytest
import safetensors.torch
import torch
from support.torch_models import seeded, small, train

import paramd.torch

EXPORTED_TYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


def bits(model):
    return {
        name: (b.dtype, b.shape, b.resolve_conj().flatten().view(torch.uint8).tolist())
        for name, b in model.named_buffers()
    }


def with_buffers(types):
    model = small()
    for number, dtype in enumerate(types):
        drawn = torch.randint(2 if dtype == torch.bool else 256, (3, 5 * dtype.itemsize))
        model.register_buffer(f"b{number}", drawn.to(torch.uint8).view(dtype).t())
    model.register_buffer("positions", torch.arange(4096.0) + torch.rand(()))
    return model


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
@pytest.mark.parametrize(
    "more", [[], [torch.complex128, torch.complex32]], ids=["safetensors", "other"]
)
def test_every_type_reaches_other_models_exactly(place, tmp_path, more):
    models = [seeded(lambda: with_buffers(EXPORTED_TYPES + more), seed) for seed in range(6)]
    model, changed, joiner, evaluator, imported, loaded = models
    optimizer = paramd.torch.SGD(model, pull_dtype="bfloat16", **place)
    for name, buffer in changed.named_buffers():
        getattr(model, name).data.copy_(buffer)
    model.b5 = model.b5.conj()
    train(model, optimizer, 1)
    paramd.torch.SGD(joiner, pull_dtype="bfloat16", **place)
    paramd.torch.load_weights(evaluator, optimizer.job)
    [path] = optimizer.client.export(place["job"], tmp_path).files
    paramd.torch.SGD(imported, from_weights=path, **place | {"job": f"{place['job']}-imported"})
    assert bits(model) == bits(joiner) == bits(evaluator) == bits(imported)
    if more:
        with pytest.raises(RuntimeError, match="size mismatch"):
            loaded.load_state_dict(safetensors.torch.load_file(path))
    else:
        loaded.load_state_dict(safetensors.torch.load_file(path))
        assert bits(loaded) == bits(model)


def test_a_restarted_worker_takes_the_shapes_and_types_that_buffers_have_come_to(place, tmp_path):
    def make():
        model = small()
        model.register_buffer("ranges", torch.zeros(0))
        model.register_buffer("count", torch.zeros(()))
        return model

    model = seeded(make)
    optimizer = paramd.torch.SGD(model, **place)
    for size in (8, 2):
        model.ranges.resize_(size).fill_(size)
        model.count = torch.tensor(2**40 + size + 1)
        train(model, optimizer, 1)
    model.register_buffer("late", torch.ones(1))
    train(model, optimizer, 1)
    del model.late
    restarted, imported = seeded(make), seeded(make)
    paramd.torch.SGD(restarted, **place)
    [path] = optimizer.client.export(place["job"], tmp_path).files
    imported.register_buffer("late", torch.zeros(1))
    paramd.torch.SGD(imported, from_weights=path, **place | {"job": f"{place['job']}-imported"})
    assert imported.late == 1
    del imported.late
    assert bits(restarted) == bits(imported) == bits(model)

    narrow = seeded(make).half()
    narrow.register_buffer("late", torch.zeros(1))
    paramd.torch.load_weights(narrow, optimizer.job)
    assert (narrow.ranges.dtype, narrow.ranges.tolist()) == (torch.float16, [2, 2])


def test_a_worker_sends_only_its_own_changes_whatever_the_job_has_come_to(place):
    models = [seeded(small), seeded(small)]
    for model in models:
        model.register_buffer("b", torch.zeros(2))
    first, second = (paramd.torch.SGD(model, **place) for model in models)
    models[0].b = torch.tensor([1, 2, 3])
    train(models[0], first, 1)
    train(models[1], second, 1)
    assert second.job.pull()["b"].tolist() == [1, 2, 3]
    models[1].b += 0.5
    train(models[1], second, 1)
    assert first.job.pull()["b"].tolist() == [0.5, 0.5]


def test_the_buffers_of_a_module_that_is_swapped_in_reach_the_job(place):
    model = seeded(small).append(torch.nn.Identity())
    optimizer = paramd.torch.SGD(model, **place)
    model[-1] = torch.nn.LazyBatchNorm1d(affine=False)
    train(model, optimizer, 2)
    stored = optimizer.job.pull()
    assert len(list(model.buffers())) == 3
    for name, buffer in model.named_buffers():
        assert stored[name].tolist() == buffer.tolist()


def test_a_constant_that_the_job_has_only_rounded_stays_exact(place):
    model, evaluator = seeded(small), seeded(small)
    exact = {"third": torch.tensor(1 / 3, dtype=torch.float64), "large": torch.tensor(2**40 + 1)}
    for name, value in exact.items():
        model.register_buffer(name, value.float())
        evaluator.register_buffer(name, value.clone())
    paramd.torch.load_weights(evaluator, paramd.torch.SGD(model, **place).job)
    assert (evaluator.third.item(), evaluator.large.item()) == (1 / 3, 2**40 + 1)
