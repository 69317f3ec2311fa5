"""What a program changes between steps counts."""

import copy
import gc
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import safetensors.torch
import torch
from support.common import together
from support.torch_models import (
    assert_models_match,
    assert_same_bits,
    assert_twins_match,
    normed,
    seeded,
    small,
    through_a_file,
    train,
    twins,
)
from torch import nn

import paramd
import paramd.torch


def in_job(place, make=small):
    model = seeded(make, 9)
    job = paramd.connect(place["address"]).open_job(place["job"], role="observer")
    paramd.torch.load_weights(model, job)
    return model


def scalar(place, dtype=torch.float32, **options):
    weight = nn.Parameter(torch.ones(2, dtype=dtype))
    return weight, paramd.torch.SGD([("w", weight)], **{"lr": 1.0} | options | place)


def step_by(weight, optimizer, gradient):
    train(weight, optimizer, 1, lambda weight, step: weight.sum() * gradient)


def replace_data(weight):
    weight.data = weight.data.flip(0)


EDITS = {
    "no_grad": torch.no_grad()(lambda weight: weight.clamp_(-0.1, 0.1)),
    "data": lambda weight: weight.data.neg_(),
    "one element": lambda weight: weight.data[3, 4].add_(1),
    "new data": replace_data,
    "numpy": lambda weight: weight.detach().numpy().__imul__(0.5),
    "init": nn.init.eye_,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("when", [[4], range(12)], ids=["once", "always"])
def test_an_edit_counts(place, edit, when):
    pair = twins(small, place, lr=0.01)
    for model, optimizer in pair:
        for step in range(12):
            train(model, optimizer, [step])
            if step in when:
                EDITS[edit](model[3].weight)
    assert_twins_match(pair)


@pytest.mark.parametrize("taken", ["before", "after"])
def test_a_numpy_view_stays_a_view(place, taken):
    weight = nn.Parameter(torch.zeros(2))
    view = weight.detach().numpy() if taken == "before" else None
    optimizer = paramd.torch.SGD([("w", weight)], lr=1.0, **place)
    step_by(weight, optimizer, 1)
    view = weight.detach().numpy() if view is None else view
    for _ in range(70):
        step_by(weight, optimizer, 1)
    view[0] = 5
    weight.data[1] = 7
    step_by(weight, optimizer, 1)
    assert view.tolist() == weight.tolist() == [4, 6]


def from_a_file(tmp_path, **options):
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pt"
    torch.save(torch.ones(2), path)
    return torch.load(path, **options)


MEMORY = {
    "own": lambda tmp_path: torch.ones(2),
    "loaded": from_a_file,
    "mapped": partial(from_a_file, mmap=True),
    "shared": lambda tmp_path: torch.ones(2).share_memory_(),
    "numpy": lambda tmp_path: torch.from_numpy(np.ones(2, np.float32)),
    "part": lambda tmp_path: torch.ones(4)[1:3],
}
USES = [
    nn.Parameter.data_ptr,
    nn.Parameter.share_memory_,
    through_a_file,
    copy.deepcopy,
    pickle.dumps,
    lambda weight: safetensors.torch.save({"w": weight}),
    lambda weight: torch.from_dlpack(weight.detach()),
    lambda weight: weight.data.resize_(64),
]


@pytest.mark.parametrize("memory", MEMORY)
def test_a_parameter_may_lie_in_any_memory_and_be_put_to_any_use(place, tmp_path, memory):
    uses = USES if memory == "own" else USES[:-1]
    weights = [(f"w{i}", nn.Parameter(MEMORY[memory](tmp_path))) for i in range(1 + len(uses))]
    optimizer = paramd.torch.SGD(weights, lr=1.0, **place)
    for step in range(8):
        train(None, optimizer, 1, lambda *_: sum(weight.sum() for _, weight in weights))
        for use, (_, weight) in zip(uses, weights, strict=False):
            if step == 3:
                use(weight)
            if step == 5:
                weight.data[0] = 0
    assert [weight.tolist() for _, weight in weights] == [[-2, -7]] * len(uses) + [[-7, -7]]


def test_a_step_needs_no_copy_of_the_weights_until_a_thread_starts():
    script = """if True:
        import gc, threading, torch, paramd.torch
        weight = torch.nn.Parameter(torch.zeros(2))
        optimizer = paramd.torch.SGD([("w", weight)])
        def is_shared_after(steps):
            for _ in range(steps):
                weight.sum().backward()
                optimizer.step()
            gc.collect()
            return torch._C._is_cow_tensor(weight)
        assert is_shared_after(5)
        done = threading.Event()
        thread = threading.Thread(target=done.wait, daemon=True)
        thread.start()
        assert not is_shared_after(0) and not is_shared_after(70)
        done.set()
        thread.join()
        assert is_shared_after(70)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_threads_may_write_one_parameter_at_once(place):
    weight = nn.Parameter(torch.zeros(4, 2**20))
    optimizer = paramd.torch.SGD([("w", weight)], lr=1.0, **place)
    together(*(partial(lambda row: weight.data[row].add_(row), row) for row in range(4)))
    step_by(weight, optimizer, 1)
    assert weight.mean(1).tolist() == [-1, 0, 1, 2]


def test_parameters_may_share_a_storage_but_no_element(place):
    memory = torch.zeros(2, 2)
    columns = [nn.Parameter(memory[:, i]) for i in range(2)]
    with pytest.raises(paramd.InvalidArgumentError, match="shares its memory"):
        paramd.torch.SGD([*columns, nn.Parameter(memory[1])], **place)
    step_by(columns[1], paramd.torch.SGD(columns, lr=1.0, **place), 1)
    assert memory.tolist() == [[0, -1], [0, -1]]


def test_data_that_was_set_aside_is_not_trained(place):
    weight, optimizer = scalar(place)
    aside, weight.data = weight.data, torch.full([2], 5.0)
    step_by(weight, optimizer, 1)
    assert (aside.tolist(), weight.tolist()) == ([1, 1], [4, 4])


def test_two_optimizers_of_one_parameter_see_each_others_steps(place):
    weight, first = scalar(place)
    second = paramd.torch.SGD([("w", weight)], lr=1.0, **place | {"job": place["job"] + "-2"})
    for optimizer in (first, second, second, first, first, second):
        step_by(weight, optimizer, 1)
    assert weight.tolist() == [-5, -5]


@pytest.mark.parametrize("narrow", [{"dtype": torch.bfloat16}, {"pull_dtype": "bfloat16"}])
def test_an_edit_keeps_the_jobs_digits_of_other_elements(place, narrow):
    weight, optimizer = scalar(place, lr=2**-13, **narrow)
    for step in range(64):
        weight.data[0] = step
        step_by(weight, optimizer, 1)
    assert weight.tolist() == [63, 1 - 2**-7]


def test_a_model_may_change_its_type_but_not_its_shape(place):
    weight, optimizer = scalar(place)
    weight.data = weight.data.double()
    step_by(weight, optimizer, 1)
    weight.data += 3
    step_by(weight, optimizer, 1)
    assert (weight.dtype, weight.tolist()) == (torch.float64, [2, 2])
    weight.data, weight.grad = torch.zeros(3), None
    with pytest.raises(paramd.FailedPreconditionError, match=r"'w' now has shape \[3\]"):
        optimizer.step()


@pytest.mark.parametrize("pullback", ["none", "reset", "pullback"])
def test_lookahead_with_what_it_does_to_the_momentum(place, pullback):
    pair = twins(small, place, rule="SGD", lr=0.1, momentum=0.9)
    for model, optimizer in pair:
        train(model, pytorch_optimizer.Lookahead(optimizer, 3, pullback_momentum=pullback), 10)
    assert_twins_match(pair)


def forget_one(optimizer):
    del optimizer.state[optimizer.param_groups[0]["params"][0]]


def replace_state(optimizer):
    optimizer.state = defaultdict(dict)


STATE_EDITS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "replace": replace_state,
    "clear each": lambda optimizer: [entry.clear() for entry in optimizer.state.values()],
    "forget one": forget_one,
    "in place": lambda optimizer: [entry["exp_avg"].zero_() for entry in optimizer.state.values()],
}


@pytest.mark.parametrize("edit", STATE_EDITS)
def test_the_optimizers_state_can_be_read_and_edited(place, edit):
    pair = twins(small, place, lr=0.01)
    for model, optimizer in pair:
        train(model, optimizer, 3)
        STATE_EDITS[edit](optimizer)
        optimizer.state[model[3].bias]["own"] = torch.ones(1)
        if edit == "in place":
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            assert optimizer.state[model[3].bias]["own"] == 1
        del optimizer.state[model[3].bias]["own"]
        train(model, optimizer, 3)
    assert_twins_match(pair)
    theirs, ours = ([dict(o.state[p]) for p in m.parameters()] for m, o in pair)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("end", ["close", "checkpoint", "export"])
def test_the_job_ends_on_what_the_model_holds(stored, tmp_path, end):
    cluster, client = stored()
    place = {"address": cluster.address, "job": "best"}
    model, best = seeded(normed), seeded(normed, 1)
    optimizer = paramd.torch.Adam(model, **place)
    train(model, optimizer, 2)
    trained = copy.deepcopy(model)
    model.load_state_dict(best.state_dict())
    assert_models_match(in_job(place, normed)[1], trained[1])
    if end == "close":
        optimizer.close()
    elif end == "checkpoint":
        optimizer.job.checkpoint()
        paramd.torch.load_weights(trained, client.open_checkpoint("best"))
        assert_same_bits(trained, best)
    else:
        optimizer.client.export("best", tmp_path / "export")
    assert_same_bits(in_job(place, normed), best)


def test_the_end_of_the_process_counts_as_closing_but_dropping_the_optimizer_does_not(place):
    script = """if True:
        import torch, paramd.torch
        def run(job):
            weight = torch.nn.Parameter(torch.zeros(1))
            optimizer = paramd.torch.SGD([("w", weight)], 1.0, job=job)
            weight.sum().backward()
            optimizer.step()
            weight.data.fill_(5)
            return optimizer
        run("dropped")
        kept = run("kept")
    """
    subprocess.run(
        [sys.executable, "-c", script],
        check=True,
        env=os.environ | {"PARAMD_ADDRESS": place["address"]},
    )
    client = paramd.connect(place["address"])
    assert [client.open_job(job).pull()["w"].item() for job in ("dropped", "kept")] == [-1, 5]


def test_a_model_that_holds_its_optimizer_is_collected(place):
    model = seeded(small)
    model.optimizer = paramd.torch.Adam(model, **place)
    train(model, model.optimizer, 1)
    del model
    gc.collect()
    assert not paramd.connect(place["address"]).describe_job(place["job"]).workers


def test_sharing_one_parameter_with_another_optimizer_loses_no_edit(place):
    model = seeded(small)
    with paramd.torch.SGD(model, **place) as optimizer:
        train(model, optimizer, 1)
        paramd.torch.SGD([("b", model[3].bias)], **place | {"job": place["job"] + "-bias"})
        model[1].weight.data.zero_()
    assert_same_bits(in_job(place), model)


def test_conversions_may_swap_the_tensors(place):
    pair = twins(small, place)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for model, optimizer in pair:
            train(model, optimizer, 2)
            model.load_state_dict(seeded(small, 1).state_dict())
            train(model, optimizer, 2)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_twins_match(pair)


def test_a_tables_state_can_be_cleared_but_is_not_passed_over(place):
    def make():
        return nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1))

    def loss(model, step):
        return model(torch.arange(4)).square().sum()

    pair = twins(make, place, rule="SGD", lr=0.01, momentum=0.9)
    for model, optimizer in pair:
        train(model, optimizer, 3, loss)
    for entry in optimizer.state.values():
        for value in entry.values():
            value.zero_()
    with pytest.raises(paramd.FailedPreconditionError, match=r"table '0\.weight'"):
        optimizer.step()
    for model, optimizer in pair:
        STATE_EDITS["clear each"](optimizer)
        train(model, optimizer, 3, loss)
    assert_twins_match(pair)


def test_a_write_to_state_from_before_a_step_is_refused(place):
    model = seeded(small)
    optimizer = paramd.torch.Adam(model, **place)
    kept = optimizer.state[model[3].bias]["exp_avg"]
    train(model, optimizer, 1)
    kept.zero_()
    with pytest.raises(paramd.FailedPreconditionError, match=r"'3\.bias'.*before a step"):
        train(model, optimizer, 1)


def test_reading_the_job_into_a_model_that_trains_it_is_no_edit(place):
    models = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    nn.init.zeros_(models[0].weight)
    first, second = (paramd.torch.SGD(model, lr=1.0, mode="async", **place) for model in models)
    step_by(models[1].weight, second, 10)
    paramd.torch.load_weights(models[0], first.job)
    step_by(models[0].weight, first, 1)
    assert models[0].weight.item() == -11


def test_a_visitor_that_never_steps_leaves_a_running_job_alone(place):
    model, visitor = seeded(normed), seeded(normed)
    optimizer = paramd.torch.Adam(model, **place)
    weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, 2)
    with paramd.torch.Adam(visitor, **place) as visiting:
        visitor.load_state_dict(weights)
        visiting.load_state_dict(state)
        assert (visiting.job.step, optimizer.job.step) == (0, 2)
    assert_same_bits(in_job(place, normed), model)
    trained = copy.deepcopy(model)
    model.to("meta")
    optimizer.close()
    assert_same_bits(in_job(place, normed), trained)


def test_a_job_keeps_its_weights_when_its_model_goes_on_elsewhere(place):
    model = seeded(small)
    first = paramd.torch.Adam(model, **place)
    train(model, first, 2)
    trained = copy.deepcopy(model)
    train(model, paramd.torch.SGD(model, **place | {"job": place["job"] + "-tuned"}), 2)
    first.close()
    assert_same_bits(in_job(place), trained)


def test_averages_that_are_lent_are_no_edit(stored):
    cluster, _ = stored()
    place = {"address": cluster.address, "job": "lent"}
    model = seeded(small)
    optimizer = paramd.torch.Adam(model, average="ema", **place)
    train(model, optimizer, 3)
    with optimizer.averaged():
        optimizer.job.checkpoint()
        with pytest.raises(paramd.FailedPreconditionError, match="inside averaged"):
            optimizer.assign_weights()
    assert_same_bits(in_job(place), model)


def test_a_trial_that_the_program_undid_is_not_inherited(place):
    local, model = seeded(small), seeded(small)
    train(local, torch.optim.Adam(local.parameters(), lr=0.01), 3)
    train(model, paramd.torch.Adam(model, lr=1.0, **place), 4)
    model.load_state_dict(seeded(small).state_dict())
    optimizer = paramd.torch.Adam(model, lr=0.01, **place)
    train(model, optimizer, 3)
    assert_models_match(model, local)

    # Any other edit goes on in the job.
    model.load_state_dict(seeded(small, 1).state_dict())
    assert paramd.torch.Adam(model, lr=0.01, **place).job.step == 3
    assert_same_bits(model, seeded(small, 1))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_of_sync_ranks_that_disagree_the_lowest_wins(stored, order):
    cluster, _ = stored()
    place = {"address": cluster.address, "job": "ranks", "world_size": 2}
    models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    optimizers = [paramd.torch.SGD(models[r], lr=1.0, rank=r, **place) for r in range(2)]
    nn.init.constant_(models[1].bias, 30)
    for rank in order:
        nn.init.constant_(models[rank].weight, 10 + 10 * rank)
        optimizers[rank].job.checkpoint()

    def work(rank):
        train(models[rank], optimizers[rank], 1, lambda m, _: (m.weight + m.bias).sum())

    together(partial(work, 0), partial(work, 1))
    assert [(m.weight.item(), m.bias.item()) for m in models] == [(9, 29)] * 2


def test_an_async_edit_erases_no_update_of_a_peer(place):
    (mine, first), (theirs, second) = (scalar(place, mode="async") for _ in range(2))
    step_by(mine, first, 0)
    step_by(theirs, second, 0.25)
    mine.data[0] += 10
    step_by(mine, first, 0.5)
    assert mine.tolist() == [10.25, 0.25]
