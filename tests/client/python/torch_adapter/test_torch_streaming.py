"""Streaming DiLoCo, compression and unequal workers."""

import copy
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from support.common import eventually, together
from support.proxy import Proxy
from support.torch_models import (
    assert_models_match,
    assert_same_bits,
    images,
    loss_of,
    seeded,
    small,
    through_a_file,
    train,
)
from torch import nn

import paramd
import paramd.torch

ADD = {"type": "sgd", "lr": 1}


def deep():
    layers = [nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 12), *layers, nn.Linear(12, 10))


def started(place, inner_steps=6, seed=0, **options):
    model = seeded(deep, seed)
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, inner, paramd.torch.DiLoCo(model, inner, inner_steps, **place | options)


def by_the_paper(fragments, inner_steps, overlap, mix, steps):
    shared, workers = seeded(deep), [seeded(deep), seeded(deep)]
    outers = [
        torch.optim.SGD(map(shared.get_parameter, names), lr=0.7, momentum=0.9, nesterov=True)
        for names in fragments
    ]
    inners = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in workers]
    turns = {
        (f + 1) * inner_steps // len(fragments) % inner_steps: f for f in range(len(fragments))
    }
    arrivals = {}

    @torch.no_grad()
    def merge(step):
        for name in arrivals.pop(step, ()):
            for own in (model.get_parameter(name) for model in workers):
                own.copy_(mix * own + (1 - mix) * shared.get_parameter(name))

    for step in range(1, steps + 1):
        for rank, model in enumerate(workers):
            train(model, inners[rank], [100 * rank + step])
        merge(step)
        if (fragment := turns.get(step % inner_steps)) is not None:
            for name in fragments[fragment]:
                ends = torch.stack([model.get_parameter(name) for model in workers])
                shared.get_parameter(name).grad = (shared.get_parameter(name) - ends.mean(0)).data
            outers[fragment].step()
            arrivals[step + overlap] = fragments[fragment]
            merge(step)
    return shared, workers


def stored(diloco, model):
    twin = copy.deepcopy(model)
    paramd.torch.load_weights(twin, diloco.client.open_job(diloco.job.name, role="observer"))
    return twin


@pytest.mark.parametrize(
    ("fragments", "overlap", "mix"),
    [(2, 1, None), (3, 0, None), (3, 2, 0.25), (1, 3, None), (2, 0, 0.5), (2, 2, 0)],
)
def test_two_workers_follow_the_papers_algorithm(place, fragments, overlap, mix):
    options = {"fragments": fragments, "overlap": overlap, "mix": mix, "world_size": 2}
    ranks = [started(place, 7, rank=rank, **options) for rank in range(2)]
    steps = [range(100 * rank + 1, 100 * rank + 23) for rank in range(2)]
    together(*(partial(train, *ranks[rank][:2], steps[rank]) for rank in range(2)))
    diloco = ranks[0][2]
    mix = 0.5 * bool(overlap) if mix is None else mix
    shared, workers = by_the_paper(diloco.fragments, 7, overlap, mix, 22)
    for (model, *_), expected in zip(ranks, workers, strict=True):
        assert_models_match(model, expected)
    eventually(lambda: diloco.job.step == 3 * fragments)
    assert_models_match(stored(diloco, shared), shared)


def test_fragments_are_strided_layers_or_else_smaller_parts(place):
    def owners(fragments):
        *_, diloco = started(place, 10, job=f"{place['job']}-{fragments}", fragments=fragments)
        return ["".join(name[0] for name in names) for names in diloco.fragments]

    assert owners(2) == ["113355", "2244"]
    assert owners(7) == ["14", "15", "25", "2", "3", "3", "4"]
    for options, cause in [
        ({"fragments": 11}, "10 parameters are too few"),
        ({"fragments": 0}, "fragments must be"),
        ({"fragments": 4, "overlap": 6}, "the 5 steps between"),
        ({"mix": 1}, "mix must be"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=cause):
            started(place, 20, **options)


def test_inner_steps_run_while_a_fragment_waits(place):
    ranks = [started(place, 8, rank=r, world_size=2, fragments=2, overlap=3) for r in range(2)]
    model, inner, diloco = ranks[0]
    train(model, inner, 6)
    assert (diloco.job.step, diloco.local_steps, diloco.last_result) == (0, 2, None)
    train(*ranks[1][:2], 4)
    train(model, inner, 1)
    assert diloco.last_result.workers == 2


@pytest.mark.parametrize("compression", [None, "int4"])
def test_sync_sends_all_fragments_and_leaves_all_ranks_alike(place, compression):
    options = {"world_size": 2, "fragments": 3, "overlap": 1, "compression": compression}
    ranks = [started(place, rank=rank, **options) for rank in range(2)]

    def work(rank):
        model, inner, diloco = ranks[rank]
        train(model, inner, range(100 * rank, 100 * rank + 8))
        return diloco.sync().step

    assert together(partial(work, 0), partial(work, 1)) == [5, 5]
    model, _, diloco = ranks[0]
    assert_same_bits(model, ranks[1][0])
    if compression:
        diloco.pull_weights()
    assert_same_bits(model, stored(diloco, model))


@pytest.mark.parametrize("saved_at", [3, 4, 5])
@pytest.mark.parametrize("job", ["same", "new"])
def test_a_run_is_resumed_while_a_fragment_travels(place, saved_at, job):
    options = {"fragments": 2, "overlap": 2}
    plain, inner, _ = started(place, job=place["job"] + "-plain", **options)
    train(plain, inner, 14)
    model, inner, diloco = started(place, **options)
    train(model, inner, saved_at)
    weights = copy.deepcopy(model.state_dict())
    state = through_a_file(diloco.state_dict())
    train(model, inner, range(saved_at, 14))
    assert_same_bits(model, plain)
    diloco.close()

    name = place["job"] + ("" if job == "same" else "-new")
    model, inner, diloco = started(place, seed=1, job=name, **options)
    model.load_state_dict(weights)
    diloco.load_state_dict(state)
    train(model, inner, range(saved_at, 14))
    assert_same_bits(model, plain)


def test_a_load_while_a_fragment_travels_is_not_merged_away(place):
    model, inner, diloco = started(place, fragments=2, overlap=2)
    train(model, inner, 3)
    model.load_state_dict((other := seeded(deep, 1)).state_dict())
    diloco.close()
    assert_same_bits(model, other)
    job = diloco.client.open_job(place["job"], role="observer")
    assert job.pull()["1.bias"].tolist() == other[1].bias.tolist()


class Walker:
    """Each inner step adds 1 to every weight, so the job's weights count what it has been told."""

    def __init__(self, place, inner_steps=4, **options):
        self.model = nn.ParameterList([torch.zeros(3), torch.zeros(3)])
        self.inner = torch.optim.SGD(self.model.parameters(), lr=1)
        options = {"outer": ADD, **place, **options}
        self.diloco = paramd.torch.DiLoCo(self.model, self.inner, inner_steps, **options)

    def walk(self, steps, stride=1):
        train(self.model, self.inner, steps, lambda model, _: -stride * sum(model).sum())

    def stored(self):
        job = self.diloco.client.open_job(self.diloco.job.name, role="observer")
        return [float(values[0]) for values in job.pull(["0", "1"]).values()]


def test_ranks_are_weighted_by_their_tokens(place):
    def work(rank, tokens):
        for _ in range(4):
            walkers[rank].diloco.count_tokens(tokens)
            walkers[rank].walk(1, stride=1 + 4 * rank)

    walkers = [Walker(place, rank=rank, world_size=2) for rank in range(2)]
    together(partial(work, 0, 300), partial(work, 1, 100))
    assert walkers[0].stored() == [8, 8]


def test_a_slow_worker_pushes_what_it_has_once_the_quorum_waits(place):
    mode = {"quorum": 1, "grace": 60}
    fast, slow = (Walker(place, 9, rank=rank, world_size=2, mode=mode) for rank in range(2))
    slow.walk(2, stride=7)
    pushing = threading.Thread(target=fast.walk, args=[9])
    pushing.start()
    eventually(lambda: slow.diloco._quorum.step == 0)
    slow.walk(1, stride=7)
    pushing.join()
    assert slow.diloco.last_result.workers == 2
    assert fast.stored() == [(9 * 9 + 3 * 21) / 12] * 2


def test_a_worker_that_is_too_late_joins_the_open_step_with_the_fragments_that_it_missed(place):
    options = {"world_size": 2, "fragments": 2, "mode": {"quorum": 1, "grace": 0.05}}
    fast, slow = (Walker(place, rank=rank, **options) for rank in range(2))
    slow.walk(1, stride=10)
    fast.walk(6)
    slow.walk(1, stride=10)
    assert (slow.diloco.last_result.late, slow.stored()) == (True, [6, 4])
    slow.walk(1, stride=10)
    assert (slow.diloco.last_result.step, slow.stored()) == (4, [36, 34])


def test_missed_grace_periods_do_not_shorten_every_round(place):
    options = {"world_size": 2, "mode": {"quorum": 1, "grace": 0.001}}
    walkers = [Walker(place, 10, rank=rank, **options) for rank in range(2)]
    for _ in range(30):
        for walker in walkers:
            walker.walk(1)
            time.sleep(0.005)
    assert 3 <= walkers[0].diloco.job.step <= 6


def test_without_grace_a_backup_does_not_wait_for_a_quorum_of_its_own(place):
    walkers = [Walker(place, rank=r, world_size=3, mode={"quorum": 2}) for r in range(3)]
    together(partial(walkers[0].walk, 4), partial(walkers[1].walk, 4))
    walkers[2].walk(4, stride=10)
    assert walkers[2].diloco.last_result.late
    together(partial(walkers[0].walk, 4), partial(walkers[2].walk, 4))
    assert walkers[0].stored() == pytest.approx([4 + (4 * 4 + 8 * 44) / 12] * 2)


@pytest.mark.parametrize("compression", [None, "int4", "topk"])
def test_what_is_late_is_not_learned_again(place, compression):
    model = nn.ParameterList([torch.zeros(1)])
    inner = torch.optim.SGD(model.parameters(), lr=0.5)
    options = {"outer": ADD, "mode": {"type": "async", "max_staleness": 0}, **place}
    diloco = paramd.torch.DiLoCo(model, inner, 1, compression=compression, **options)
    other = diloco.client.open_job(place["job"])
    for _ in range(3):
        other.push_pull({"0": [0]})
        train(model, inner, 1, lambda model, _: (model[0] - 1).square().sum())
        assert diloco.last_result.late
    diloco.sync()
    assert other.pull()["0"].item() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("event", ["assign", "pull", "load", "resume"])
def test_the_residuals_that_a_model_holds_count_once(place, event):
    options = {"mode": "async", "compression": {"type": "topk", "keep": 1, "pull_keep": 4096}}
    walker = Walker(place, **options)
    walker.walk(4)
    assert walker.model[0].tolist() == [4, 4, 4]
    expected = {"pull": [4, 0, 0], "load": [0, 0, 0]}.get(event, [4, 4, 4])
    if event == "load":
        walker.model.load_state_dict({"0": torch.zeros(3), "1": torch.zeros(3)})
    elif event == "resume":
        walker.diloco.client.open_job(place["job"]).push({"0": [0, 0, 0]})
        weights, state = through_a_file([walker.model.state_dict(), walker.diloco.state_dict()])
        walker = Walker(place | {"job": place["job"] + "-new"}, **options)
        walker.model.load_state_dict(weights)
        walker.diloco.load_state_dict(state)
    else:
        getattr(walker.diloco, f"{event}_weights")()
    walker.walk(16, stride=0)
    assert walker.diloco.job.pull(exact=True)["0"].tolist() == expected


@pytest.mark.parametrize("compression", [None, {"type": "topk", "keep": 4096}])
def test_the_progress_of_a_late_push_goes_with_the_next(place, compression):
    mode = {"type": "async", "max_staleness": 0}
    first, second = (Walker(place, mode=mode, compression=compression) for _ in range(2))
    first.walk(4)
    second.walk(4, stride=8)
    assert second.diloco.last_result.late
    second.walk(4, stride=8)
    assert second.stored() == [68, 68]


@pytest.mark.parametrize("compression", [None, {"type": "topk", "keep": 4096}])
@pytest.mark.parametrize("overlap", [0, 1])
def test_the_progress_of_a_refused_push_counts_once(place, compression, overlap):
    options = {"world_size": 2, "step_timeout": 0.2, "compression": compression, "overlap": overlap}
    walker, peer = (Walker(place, rank=rank, **options) for rank in range(2))
    with pytest.raises(paramd.DeadlineExceededError):
        walker.walk(4 + overlap)
    peer.diloco.close()
    walker.diloco.sync()
    assert walker.stored() == [4 + overlap] * 2


@pytest.mark.parametrize("compression", [None, {"type": "topk", "keep": 4096}])
def test_the_progress_of_a_push_without_an_answer_counts_once(clusters, clients, compression):
    with Proxy(clusters[1].address) as proxy:
        place = {"address": proxy.address, "job": "j", "timeout": 5}
        walker = Walker(place, compression=compression)
        walker.walk(3)
        proxy.swallow_replies = True
        with pytest.raises(paramd.DeadlineExceededError):
            walker.walk(1)
        proxy.cut()
        walker.walk(4)
        walker.diloco.sync()
        assert walker.stored() == [8, 8]
        walker.diloco.close()


def test_async_workers_take_turns_under_delayed_nesterov(place):
    outer = {"type": "delayed_nesterov", "lr": 1, "momentum": 0.5, "delay": 2}
    walkers = [Walker(place, mode="async", fragments=2, outer=outer) for _ in range(2)]
    walkers[0].walk(4)
    assert walkers[0].stored() == [2 / 2, 4 / 2]
    walkers[1].walk(4, stride=3)
    assert walkers[0].stored() == [1 + 6 / 2 + 0.5 * 4, 2 + 12 / 2 + 0.5 * 8]


@pytest.mark.parametrize("compression", ["int8", "int4"])
def test_an_optimizer_learns_with_compression_as_it_does_without(place, compression):
    losses = []
    for kind in (None, compression):
        model = seeded(small)
        options = place | {"job": f"{place['job']}-{kind}", "compression": kind}
        train(model, paramd.torch.SGD(model.parameters(), lr=0.2, momentum=0.5, **options), 60)
        losses.append(loss_of(model, images(-1, 512)).item())
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    assert losses[1] != losses[0]


@pytest.mark.parametrize("is_diloco", [False, True])
def test_a_state_dict_has_the_residuals_and_the_exact_weights(place, is_diloco):
    def build(job, seed):
        options = place | {"job": job, "compression": {"type": "topk", "pull_keep": 16}}
        if is_diloco:
            return started(options, 2, seed)
        model = seeded(deep, seed)
        optimizer = paramd.torch.Adam(model.named_parameters(), **options)
        return model, optimizer, optimizer

    model, inner, first = build(place["job"], 0)
    train(model, inner, 7)
    weights, state = through_a_file([model.state_dict(), first.state_dict()])
    other, other_inner, second = build(place["job"] + "-new", 1)
    other.load_state_dict(weights)
    second.load_state_dict(state)
    assert_same_bits(other, model)
    assert first.job.residuals()["1.weight"].any()
    train(model, inner, [7])
    train(other, other_inner, [7])
    np.testing.assert_equal(second.job.residuals(), first.job.residuals())
    assert_same_bits(stored(second, model), stored(first, model))


def test_an_edit_under_compression_changes_only_what_it_touches(place):
    model = seeded(small)
    compression = {"type": "topk", "pull_keep": 16}
    optimizer = paramd.torch.SGD(model.named_parameters(), 0.1, compression=compression, **place)
    train(model, optimizer, 3)
    observer = optimizer.client.open_job(place["job"], role="observer")
    expected = observer.pull()["1.weight"]
    model[1].weight.data[0] = expected[0] = 5
    optimizer.close()
    np.testing.assert_array_equal(observer.pull()["1.weight"], expected)
