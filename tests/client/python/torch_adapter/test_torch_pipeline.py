"""`Pipeline`, beside a plain PyTorch loop whose weights are delayed alike."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
from support.calls import Calls
from support.common import ROOT, eventually, frozen, together
from support.torch_bags import Ranker, batch, local_pair, loss, remote_pair
from support.torch_models import (
    assert_models_match,
    assert_same_bits,
    images,
    loss_of,
    normed,
    seeded,
    through_a_file,
    train,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import paramd
import paramd.torch
from paramd.torch import Pipeline


def pipeline_of(model, optimizer, steps, staleness):
    return Pipeline(steps, optimizer, lambda n: {model.bags: batch(n)}, staleness=staleness)


def piped(pair, steps, staleness, every=1, after=lambda step: None):
    """Returns the losses. It steps after each `every` batches."""
    (model, optimizer), losses = pair, []
    for step in pipeline_of(model, optimizer, steps, staleness):
        losses.append(loss(model, step))
        losses[-1].backward()
        if (step + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        after(step)
    return losses


def delayed(pair, steps, staleness, every=1, batch_loss=loss):
    """The same with PyTorch alone: batch n sees the weights that batch n - 1 - staleness left."""
    (model, optimizer), losses = pair, []
    history = [copy.deepcopy(model) for _ in range(staleness + 1)]
    for step in steps:
        old = history.pop(0)
        losses.append(batch_loss(old, step))
        gradients = torch.autograd.grad(losses[-1], [*old.parameters()])
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        if (step + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
        history.append(copy.deepcopy(model))
    return losses


def test_without_staleness_it_has_the_bits_of_a_plain_loop(place):
    plain, pair = (remote_pair(place | {"job": place["job"] + name}) for name in "ab")

    def disturb(pair, step):
        model, optimizer = pair
        if step == 1:
            model.bags.embedding_bags["goods"].weight.data.mul_(0.5)
            model.head.bias.data.add_(1)
        elif step == 3:
            optimizer.job.assign_rows("bags.embedding_bags.tags", range(30), np.ones((30, 8)))
        elif step == 4:
            optimizer.job.push(sparse={"bags.embedding_bags.tags": (range(30), np.ones((30, 8)))})
        elif step == 5:
            train(model, optimizer, [99], loss)
            optimizer.zero_grad()

    for step in range(8):
        loss(plain[0], step).backward()
        plain[1].step()
        plain[1].zero_grad()
        disturb(plain, step)
    piped(pair, range(8), 0, after=partial(disturb, pair))
    assert_same_bits(pair[0], plain[0])


@pytest.mark.parametrize(("staleness", "every"), [(0, 2), (1, 1), (1, 2), (3, 1)])
def test_a_batch_sees_the_weights_that_its_staleness_says(place, staleness, every):
    local, remote = local_pair(), remote_pair(place)
    for steps in (range(8), range(8, 10)):
        losses = piped(remote, steps, staleness, every)
        torch.testing.assert_close(losses, delayed(local, steps, staleness, every))
        assert remote[1].last_result.step == steps.stop // every
    assert_models_match(remote[0], local[0])


def test_sync_ranks_are_delayed_alike(place):
    def rank(number):
        optimizer = paramd.torch.Adagrad(
            models[number], lr=0.05, eps=1e-3, rank=number, world_size=2, **place
        )
        piped((models[number], optimizer), range(number, 12, 2), 1)
        return optimizer

    def both(model, step):
        return (loss(model, 2 * step) + loss(model, 2 * step + 1)) / 2

    models, local = [Ranker(), Ranker()], local_pair()
    delayed(local, range(6), 1, batch_loss=both)
    for model, _ in zip(models, together(partial(rank, 0), partial(rank, 1)), strict=True):
        assert_models_match(model, local[0])


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_step_is_one_call(staleness):
    with paramd.LocalCluster(1, http=True) as cluster:
        model, optimizer = remote_pair({"address": cluster})
        pipeline, calls = pipeline_of(model, optimizer, range(6), staleness), Calls(cluster)
        train(model, optimizer, pipeline, loss)
        eventually(lambda: calls.counts()["Write"] == 6)
        assert calls.counts() == {"LookupStream": 1 + staleness, "Write": 6}


def test_a_whole_batch_runs_while_the_server_does_not_answer():
    with paramd.LocalCluster(1) as cluster:
        model, optimizer = remote_pair({"address": cluster})
        batches = iter(pipeline_of(model, optimizer, range(4), 1))
        first = next(batches)
        assert optimizer.job.step == 0
        with frozen(cluster.pids[0]):
            train(model, optimizer, [first], loss)
            train(model, optimizer, [next(batches)], loss)
        assert optimizer.job.step == 2
        batches.close()


@pytest.mark.parametrize("end", ["break", "raise", "keep", "loader", "ids"])
def test_a_loop_that_ends_early_loses_no_push(place, end):
    def loader():
        yield from range(4)
        if end == "loader":
            raise ValueError("broken")
        yield from range(4, 9)

    def ids(step):
        values, offsets = batch(step)
        return {model.bags: (values + 30 * (end == "ids" and step == 4), offsets)}

    def run(batches):
        for step in batches:
            train(model, optimizer, [step], loss)
            if step == 3 and end == "raise":
                raise ValueError("broken")
            if step == 3 and end in ("break", "keep"):
                break

    local, (model, optimizer) = local_pair(), remote_pair(place)
    pipeline = Pipeline(loader(), optimizer, ids, staleness=2)
    delayed(local, range(4), 2)
    if end in ("break", "keep"):
        run(kept := iter(pipeline) if end == "keep" else pipeline)
    else:
        with pytest.raises(ValueError, match=r"broken|outside the embedding"):
            run(pipeline)
    if end == "keep":
        optimizer.close()
        kept.close()
    torch.testing.assert_close(model.head.weight, local[0].head.weight)
    assert_models_match(model, local[0])


@pytest.mark.parametrize("breaks", [False, True])
def test_a_push_that_fails_is_raised_once_and_the_next_still_counts(place, breaks):
    model, optimizer = remote_pair(place)

    def run():
        for step in pipeline_of(model, optimizer, range(6), 1):
            train(model, optimizer, [step], lambda m, n: loss(m, n) * (torch.nan if n == 2 else 1))
            if breaks and step == 3:
                break
        optimizer.state_dict()

    with pytest.raises(paramd.InvalidArgumentError, match="pipeline's batch 2"):
        run()
    assert optimizer.job.step == optimizer.last_result.step == 3
    piped((model, optimizer), range(2), 1)
    assert optimizer.job.step == 5


@pytest.mark.parametrize("form", ["state_dict", "deepcopy", "pickle", "checkpoint"])
def test_saving_waits_for_the_pushes_and_starts_the_pipeline_anew(stored, form):
    def save(step):
        if step != 3:
            return
        if form == "state_dict":
            saved.load_state_dict(through_a_file(model.state_dict()))
        elif form == "checkpoint":
            taken = optimizer.job.checkpoint()
            paramd.torch.load_weights(saved, client.open_checkpoint("saved", taken))
        else:
            twin = (
                copy.deepcopy if form == "deepcopy" else partial(through_a_file, weights_only=False)
            )
            saved.load_state_dict(twin(model).state_dict())

    cluster, client = stored(1)
    saved, local = Ranker(), local_pair()
    model, optimizer = remote_pair({"address": cluster, "job": "saved"})
    piped((model, optimizer), range(8), 1, after=save)
    delayed(local, range(4), 1)
    assert_models_match(saved, local[0])
    delayed(local, range(4, 8), 1)
    assert_models_match(model, local[0])


def test_an_edit_is_added_to_the_pushes_that_it_has_not_seen(place):
    table = paramd.torch.Embedding(None, 1, init="zeros")
    model = nn.ParameterDict({"dense": nn.Parameter(torch.zeros(())), "table": table})
    optimizer, ids = paramd.torch.SGD(model, lr=1, **place), torch.tensor([7])
    for step in Pipeline(range(6), optimizer, lambda step: {table: ids}, staleness=1):
        optimizer.zero_grad()
        (model["dense"] + table(ids)).sum().backward()
        if step == 4:
            table.weight.data[ids] += 100
        optimizer.step()
        if step in (1, 2):
            model["dense"].data.add_(10)
    assert optimizer.job.pull()["dense"] == model["dense"].item() == 20 - 6
    assert table(ids).item() == 100 - 6


def test_buffers_schedules_and_skipped_steps_keep_their_order(place):
    def run(model, optimizer, steps):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=7)
        scaler = torch.amp.GradScaler("cpu")
        for step in steps:
            optimizer.zero_grad()
            loss_of(model, images(step))
            # A gradient that does not depend on the weights, so staleness changes nothing.
            total = sum(p.sum() for p in model[3].parameters()) * (torch.inf if step == 2 else step)
            scaler.scale(total).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

    local, model = seeded(normed), seeded(normed)
    run(local, torch.optim.SGD(local.parameters(), momentum=0.9), range(6))
    optimizer = paramd.torch.SGD(model, momentum=0.9, **place)
    run(model, optimizer, Pipeline(range(6), optimizer, staleness=1))
    evaluator = normed()
    paramd.torch.load_weights(evaluator, optimizer.job)
    assert_models_match(evaluator, local)


def test_the_job_hears_how_stale_a_push_is(place):
    model, optimizer = remote_pair(place | {"mode": {"type": "async", "max_staleness": 1}})
    with pytest.raises(paramd.InvalidArgumentError, match="every push would be late"):
        Pipeline([], optimizer, staleness=2)
    piped((model, optimizer), range(4), 1)
    assert optimizer.job.step == 4
    other = optimizer.client.open_job(place["job"])

    def push_between(step):
        if step == 1 and optimizer.job.step:
            other.pull()
            other.push({"head.bias": [1]})

    # Batch 2 then has seen neither that push nor batch 1's, so its own is late.
    piped((model, optimizer), range(4), 1, after=push_between)
    assert optimizer.job.step == 4 + 1 + 3


def test_a_process_that_dies_of_an_error_has_sent_its_pushes(place):
    program = f"""
import time
from support.torch_bags import *
model, optimizer = remote_pair({place})
ids = lambda step: {{model.bags: batch(step)}}
batches = iter(paramd.torch.Pipeline(range(9), optimizer, ids, staleness=4))
for step in batches:
    loss(model, step).backward()
    if step == 0:
        optimizer.job.background.start(lambda: time.sleep(1))
    optimizer.step()
    assert step < 3
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert ended.stderr.splitlines()[-1] == b"AssertionError"
    assert paramd.connect(place["address"]).open_job(place["job"]).step == 4


def test_it_takes_the_batches_of_a_data_loader_with_a_worker(place):
    local, (model, optimizer) = local_pair(), remote_pair(place)
    loader = DataLoader([batch(step) for step in range(5)], batch_size=None, num_workers=1)
    pipeline = Pipeline(loader, optimizer, lambda inputs: {model.bags: inputs}, staleness=1)
    train(model, optimizer, pipeline, lambda model, inputs: model(*inputs))
    delayed(local, range(5), 1)
    assert_models_match(model, local[0])


@dataclasses.dataclass
class Record:
    values: torch.Tensor


@pytest.mark.parametrize(
    "wrapped", [lambda t: (1, {"x": t}), torch.Tensor.numpy, Record, lambda t: UserDict(x=t)]
)
def test_a_loader_that_overwrites_a_waiting_batch_is_refused(place, wrapped):
    def loader(buffers):
        memory = torch.zeros(buffers, 2)
        for step in range(5):
            memory.numpy()[step % buffers] = step, np.nan
            yield wrapped(memory[step % buffers])

    optimizer = paramd.torch.SGD(nn.Linear(1, 1), **place)
    for staleness in (0, 1):
        with pytest.raises(paramd.FailedPreconditionError, match="yield copies"):
            next(iter(Pipeline(loader(staleness + 1), optimizer, staleness=staleness)))
        assert len([*Pipeline(loader(staleness + 2), optimizer, staleness=staleness)]) == 5


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_newest_of_the_models_own_parameters(place, twin):
    model = nn.ParameterList([torch.zeros(())])
    optimizer = paramd.torch.SGD(model, lr=1, **place)
    for step in Pipeline(range(4), optimizer, staleness=1):
        train(model, optimizer, 1, lambda model, _: model[0] * 1)
        assert twin(model)[0].item() == -1 - step


def test_a_loop_that_counts_its_batches_ends_with_the_newest_weights(place):
    local, (model, optimizer) = local_pair(), remote_pair(place)
    batches = iter(pipeline := pipeline_of(model, optimizer, range(4), 2))
    for _ in range(len(pipeline)):
        train(model, optimizer, [next(batches)], loss)
    delayed(local, range(4), 2)
    torch.testing.assert_close(loss(model, 9), loss(local[0], 9))


def test_a_framework_finds_the_sampler_to_tell_it_the_epoch(place):
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
    loader = DataLoader(range(8), 8, sampler=sampler)
    pipeline = Pipeline(loader, paramd.torch.SGD(nn.Linear(1, 1), **place))
    [first] = pipeline
    pipeline.sampler.set_epoch(1)
    [second] = pipeline
    assert first.tolist() != second.tolist() == list(sampler)
    assert not hasattr(pipeline, "num_workers")
