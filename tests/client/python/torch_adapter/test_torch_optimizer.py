"""What real models and training loops do to an optimizer."""

import copy
from functools import partial

import pytest
import safetensors.torch
import torch
from support.common import together
from support.torch_models import (
    assert_models_match,
    assert_twins_match,
    images,
    loss_of,
    normed,
    seeded,
    small,
    train,
    twins,
)
from torch import nn
from torch.optim import lr_scheduler

import paramd
import paramd.torch


def two_groups(model):
    return [
        {"params": model[1].parameters(), "foreach": False},
        {"params": []},
        {"params": model[3].parameters(), "lr": 0.02, "weight_decay": 0.0, "name": "head"},
    ]


def test_groups_have_their_own_settings(place):
    pair = twins(small, place, two_groups, lr=0.005, weight_decay=0.1)
    for model, optimizer in pair:
        train(model, optimizer, 10)
    assert_twins_match(pair)
    assert pair[1][1].last_result.rates == {"default": 0.005, "head": 0.02}


def test_a_group_with_another_rule_has_that_rules_defaults(place):
    local, remote = seeded(small), seeded(small)
    first = torch.optim.AdamW(local[1].parameters(), lr=0.01, weight_decay=0.5)
    second = torch.optim.Adagrad(local[3].parameters(), lr=0.01)
    groups = [
        {"params": remote[3].parameters(), "type": "adagrad"},
        {"params": remote[1].parameters()},
    ]
    optimizer = paramd.torch.AdamW(groups, lr=0.01, weight_decay=0.5, **place)
    for step in range(6):
        if step == 3:
            second.param_groups[0]["weight_decay"] = optimizer.param_groups[0]["weight_decay"] = 0.1
        second.zero_grad()
        train(local, first, [step], after=second.step)
        train(remote, optimizer, [step])
    assert_models_match(remote, local)


def test_names_are_text_however_many_and_odd(place):
    names = [f"layer.{i}.(a|b)* é [x]" for i in range(2000)]
    params = [(name, nn.Parameter(torch.zeros(1))) for name in ["layer", *names]]
    optimizer = paramd.torch.SGD([{"params": params[:1]}, {"params": params[1:]}], **place)
    groups = {name: tensor.group for name, tensor in optimizer.job.describe().tensors.items()}
    assert groups == {"layer": "default"} | dict.fromkeys(names, "group-1")


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1)
        self.wide = nn.Conv2d(4, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(128, 10).t() / 10)
        self.first, self.tied = nn.Linear(10, 10), nn.Linear(10, 10)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(10, 10).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        unaligned = torch.frombuffer(bytearray(5), dtype=torch.float32, offset=1)
        self.scalar = nn.Parameter(unaligned.fill_(1).reshape(()))
        self.empty = nn.Parameter(torch.zeros(0, 3))

    def forward(self, inputs):
        hidden = self.wide(self.conv(inputs)).flatten(1) @ self.transposed.t()
        return self.frozen(self.tied(self.first(hidden).tanh())) * self.scalar + self.empty.sum()


def test_tied_frozen_unused_and_strided_parameters(place):
    pair = twins(Awkward, place, lr=0.003)
    places = [(p.data_ptr(), p.stride()) for p in pair[1][0].parameters()]
    for model, optimizer in pair:
        train(model, optimizer, 8)
        model.frozen.requires_grad_(True)
        train(model, optimizer, range(8, 12))
    assert_twins_match(pair)
    assert [(p.data_ptr(), p.stride()) for p in pair[1][0].parameters()] == places


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_server_keeps_float32_weights_for_any_type(place, dtype):
    weight = nn.Parameter(torch.ones(3, dtype=dtype))
    optimizer = paramd.torch.SGD([("w", weight)], lr=2**-13, **place)
    # Each step alone would round away in 16 bits.
    train(weight, optimizer, 64, lambda weight, step: weight.sum())
    assert weight.dtype == dtype
    assert weight.tolist() == [1 - 2**-7] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_parameters_on_a_gpu(place):
    pair = twins(lambda: normed().cuda(), place, rule="SGD", lr=0.1, momentum=0.9)
    for model, optimizer in pair:
        train(model, optimizer, 10)
    assert_twins_match(pair)


def test_accumulation_here_or_on_the_server_and_closures(place):
    local, remote = seeded(small), seeded(small)
    here = torch.optim.AdamW(local.parameters())
    there = paramd.torch.AdamW(remote, mode={"accumulate": 2}, **place)

    def closure(first):
        there.zero_grad()
        losses = [loss_of(remote, images(step)) for step in (first, first + 1)]
        for loss in losses:
            loss.backward()
        return losses[0]

    for first in range(0, 20, 4):
        train(
            local, here, [0], lambda m, _, a=first: sum(loss_of(m, images(a + i)) for i in range(4))
        )
        assert there.step(partial(closure, first)) > 0
        assert not there.last_result.applied
        there.step(partial(closure, first + 2))
    assert_models_match(remote, local)


@pytest.mark.parametrize("scale", [2.0**10, 2.0**50])
@pytest.mark.parametrize("clips", [False, True])
def test_a_grad_scaler_unscales_and_skips(place, clips, scale):
    pair = twins(small, place, rule="SGD", lr=0.1)
    for model, optimizer in pair:
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, images(step)) * (torch.inf if step == 2 else 1)).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == scale / 2
    assert_twins_match(pair)
    assert pair[1][1].job.step == 5


@pytest.mark.parametrize("push_dtype", ["float32", "float16"])
@pytest.mark.parametrize("repeats_backward", [False, True])
def test_a_step_that_raised_leaves_the_loss_scale_alone(place, push_dtype, repeats_backward):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = paramd.torch.SGD([("w", weight)], lr=1.0, push_dtype=push_dtype, **place)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(weight.sum()).backward()
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(paramd.InvalidArgumentError, match="rate"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = 1
    if repeats_backward:
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert weight.item() == -1


def test_a_float16_gradient_is_unscaled_where_it_cannot_underflow(place):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = paramd.torch.SGD([("w", weight)], lr=1.0, push_dtype="float16", **place)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for factor in (2.0**-30, torch.inf):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), optimizer.job.step) == (-(2.0**-30), 1)


def test_a_skipped_step_does_not_stall_the_other_rank(place):
    models = [seeded(small) for _ in range(3)]
    train(models[2], torch.optim.SGD(models[2].parameters(), lr=0.1), 1)

    def work(rank):
        optimizer = paramd.torch.SGD(models[rank], lr=0.1, rank=rank, world_size=2, **place)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(models[rank], images(0)) * (torch.nan if rank else 1)).backward()
        scaler.step(optimizer)

    together(partial(work, 0), partial(work, 1))
    for model in models[:2]:
        assert_models_match(model, models[2])


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    "from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 5),
    "also cycles betas": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.01, 0, 0.03], 12),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_an_lr_scheduler_takes_effect(place, scheduler):
    pair = twins(small, place, two_groups, lr=0.01)
    for model, optimizer in pair:
        train(model, optimizer, 10, after=SCHEDULERS[scheduler](optimizer).step)
    assert_twins_match(pair)


def test_settings_changed_by_hand_take_effect(place):
    pair = twins(small, place, lr=0.01)
    for model, optimizer in pair:
        train(model, optimizer, 3)
        optimizer.param_groups[0].update(lr=0.002, weight_decay=0.5)
        train(model, optimizer, 3)
    assert_twins_match(pair)


def test_the_servers_schedule_shows_in_the_group_and_excludes_a_scheduler(place):
    model = seeded(small)
    schedule = {"type": "exponential", "gamma": 0.5}
    optimizer = paramd.torch.SGD(model, lr=1.0, schedule=schedule, **place)
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, 2)
    optimizer.load_state_dict(saved)
    train(model, optimizer, 1)
    assert optimizer.param_groups[0]["lr"] == 1
    train(model, optimizer, 2)
    assert optimizer.param_groups[0]["lr"] == 0.25
    lr_scheduler.StepLR(optimizer, 100)
    with pytest.raises(paramd.FailedPreconditionError, match="use one or the other"):
        train(model, optimizer, 1)
    assert optimizer.job.step == 3


def test_buffers_reach_the_evaluator_a_new_worker_and_the_export(place, tmp_path):
    def make():
        model = normed()
        model.register_buffer("large", torch.tensor(2**40 + 1))
        model.register_buffer("scratch", torch.zeros(2), persistent=False)
        return model

    model = seeded(make)
    optimizer = paramd.torch.Adan(model.named_parameters(), **place)
    train(model, optimizer, 5)
    evaluator, joiner, exported = (seeded(make, seed) for seed in (1, 2, 3))
    paramd.torch.load_weights(evaluator, optimizer.client.open_job(place["job"], role="observer"))
    paramd.torch.Adan(joiner.parameters(), **place)
    (path,) = optimizer.client.export(place["job"], tmp_path).files
    exported.load_state_dict(safetensors.torch.load_file(path))
    assert model[2].num_batches_tracked == 5
    for other in (evaluator, joiner, exported):
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(paramd.InvalidArgumentError, match="the model lacks"):
        paramd.torch.load_weights(small(), optimizer.job)


def test_groups_find_their_model_and_so_its_buffers(place):
    model = seeded(normed)
    groups = [{"params": [p for p in model.parameters() if p.ndim == rank]} for rank in (1, 2)]
    optimizer = paramd.torch.AdamW(groups, **place)
    train(model, optimizer, 2)
    evaluator = seeded(normed, 1)
    paramd.torch.load_weights(evaluator, optimizer.job)
    assert_models_match(evaluator, model)
    evaluator.register_buffer("extra", torch.zeros(1))
    with pytest.warns(paramd.ConfigWarning, match="'extra'"):
        paramd.torch.load_weights(evaluator, optimizer.job)


def test_a_second_run_has_the_settings_that_it_shows(place):
    model = seeded(small)
    for decay in (5.0, None):
        with paramd.torch.AdamW(model, weight_decay=0.25, **place) as optimizer:
            if decay:
                optimizer.param_groups[0]["weight_decay"] = decay
            train(model, optimizer, 1)
            assert optimizer.job.describe().config["optimizer"]["weight_decay"] == (decay or 0.25)


def test_buffers_are_rank_0s_until_it_leaves(place):
    models = [seeded(normed), seeded(normed)]
    first, second = (
        paramd.torch.SGD(model, rank=rank, world_size=2, **place)
        for rank, model in enumerate(models)
    )
    together(partial(train, models[0], first, [0, 1]), partial(train, models[1], second, [2, 3]))
    assert second.job.pull()["2.running_mean"].tolist() == models[0][2].running_mean.tolist()
    first.close()
    train(models[1], second, 2)
    assert second.job.pull()["2.running_mean"].tolist() == models[1][2].running_mean.tolist()


def test_averaged_weights_are_lent_and_taken_back(place):
    model = seeded(small)
    average = copy.deepcopy(model)
    optimizer = paramd.torch.Adan(model, lr=0.01, average="ema", ema_momentum=0.75, **place)

    def follow():
        for kept, live in zip(average.parameters(), model.parameters(), strict=True):
            kept.data.lerp_(live.data, 0.25)

    train(model, optimizer, 6, after=follow)
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode(), optimizer.averaged():
        assert_models_match(model, average)
    with pytest.raises(paramd.FailedPreconditionError, match="inside"), optimizer.averaged():
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    train(model, optimizer, 1)


def test_autograd_notices_that_a_step_changed_the_weights(place):
    model = seeded(small)
    optimizer = paramd.torch.SGD(model, **place)
    stale = loss_of(model, images(0))
    train(model, optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_refused_step_names_the_parameter_and_training_goes_on(place):
    model = seeded(small)
    optimizer = paramd.torch.SGD(torch.compile(model, backend="eager").parameters(), **place)
    with pytest.raises(paramd.InvalidArgumentError, match=r"tensor '[13]\.\w+'.* is NaN"):
        train(model, optimizer, 1, lambda model, step: loss_of(model, images(0)) * torch.nan)
    assert_models_match(model, seeded(small))
    train(model, optimizer, 1)


@pytest.mark.parametrize(
    ("params", "keys", "complaint"),
    [
        (list, {}, "no parameters"),
        (lambda: nn.LazyLinear(3), {}, "no values yet"),
        (lambda: [nn.Parameter(torch.zeros(1, dtype=torch.cfloat))], {}, "complex"),
        (lambda: [*small().named_parameters(), *small().named_parameters()], {}, "two parameters"),
        (lambda: [{"params": small().parameters(), "maximize": True}], {}, "maximize"),
        (lambda: [{"params": small().parameters(), "lr_scale": 0.5}], {}, "lr_scale"),
        (lambda: [{"params": small().parameters(), "frozen": True}], {}, "frozen"),
        (lambda: [{"params": small().parameters(), "type": "adamm"}], {}, "adamm"),
        (lambda: [{"params": small().parameters(), "type": "sgd", "eps": 1}], {}, "eps"),
        (small, {"weight_decai": 1}, "weight_decay"),
        (small, {"betas": (0.9, 0.99)}, "betas"),
        (small, {"world_size": 2, "if_exists": "replace"}, "run_id"),
    ],
)
def test_a_wrong_argument_is_explained(place, params, keys, complaint):
    with pytest.raises(paramd.InvalidArgumentError, match=complaint):
        paramd.torch.Adan(params(), **keys, **place)


def test_what_cannot_work_says_so(place):
    model = seeded(small)
    optimizer = paramd.torch.AdamW(model, **place)
    extra = nn.Parameter(torch.zeros(1))
    with pytest.raises(paramd.FailedPreconditionError, match="groups are fixed"):
        optimizer.add_param_group({"params": [extra]})
    optimizer.param_groups[0]["params"].append(extra)
    with pytest.raises(paramd.FailedPreconditionError, match="groups are fixed"):
        train(model, optimizer, 1)
    optimizer.param_groups[0]["params"].pop()
    optimizer.param_groups[0]["type"] = "sgd"
    with pytest.raises(paramd.FailedPreconditionError, match="'type'"):
        train(model, optimizer, 1)
    del optimizer.param_groups[0]["type"]
    with pytest.raises(paramd.FailedPreconditionError, match="no average"), optimizer.averaged():
        pass
    train(model, optimizer, 1)


def test_a_momentum_that_a_scheduler_turns_on_is_explained(place):
    model = seeded(small)
    optimizer = paramd.torch.SGD(model, lr=0.1, **place)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
    with pytest.raises(paramd.FailedPreconditionError, match=r"momentum.*from the job's start"):
        train(model, optimizer, 1)
