"""How an optimizer that is given only parameters finds their model."""

import copy
import pickle
import threading
import types
import weakref

import pytest
import torch
from support.torch_models import normed, small
from torch import nn

import paramd
from paramd.torch._names import named_groups


def found(params, model=None):
    groups, model = named_groups(params, model)
    return [name for group in groups for name in group["param_names"]], model


def names_of(model):
    return [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize(
    "remake", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_model_that_was_not_seen_being_built_is_found_through_the_callers(remake):
    trainer = types.SimpleNamespace(parts={"models": [remake(normed())]})

    def configure(parameters):
        return found([{"params": parameters[2:]}, {"params": parameters[:2]}])

    names, model = configure(list(trainer.parts["models"][0].parameters()))
    assert model is trainer.parts["models"][0]
    assert names == names_of(model)[2:] + names_of(model)[:2]


def test_a_model_that_only_another_thread_holds_is_found():
    model, results = normed(), []
    thread = threading.Thread(
        target=lambda ps: results.append(found(ps)), args=[[*model.parameters()]]
    )
    thread.start()
    thread.join()
    assert results == [(names_of(model), model)]


def test_the_search_does_not_break_a_tuple_that_another_thread_is_building():
    """It grows in place, which raises SystemError if anyone else holds it."""
    is_begun, may_grow, built = threading.Event(), threading.Event(), []

    def items():
        is_begun.set()
        may_grow.wait(60)
        yield from range(100)

    class Pausing(nn.Linear):
        def named_parameters(self, *arguments, **options):
            if is_begun.is_set():
                may_grow.set()
                thread.join()
            return super().named_parameters(*arguments, **options)

    model = copy.deepcopy(Pausing(1, 1))
    thread = threading.Thread(target=lambda: built.append(tuple(items())))
    thread.start()
    is_begun.wait(60)
    assert found([model.weight, model.bias])[1] is model
    assert built == [tuple(range(100))]


def test_the_search_keeps_nothing_alive():
    model = copy.deepcopy(small())
    dropped = weakref.ref(model)
    assert found(list(model.parameters()))[1] is model
    del model
    assert dropped() is None


def test_names_are_those_of_the_smallest_module_or_else_by_position():
    outer = nn.ModuleDict({"net": normed(), "head": small()})
    inner = outer["net"]
    assert found(list(inner.parameters())) == (names_of(inner), inner)
    assert found(list(outer.named_parameters())[:6]) == (names_of(outer)[:6], outer)
    assert found([*small().parameters(), torch.ones(1)]) == ([f"param.{i}" for i in range(5)], None)


def test_a_compiled_model_has_its_plain_names():
    model = normed()
    compiled = torch.compile(model, backend="eager")
    for params in (compiled, list(compiled.parameters()), list(compiled.named_parameters())):
        assert found(params) == (names_of(model), model)


def test_two_modules_that_would_name_the_parameters_differently_ask_for_the_model():
    layers = [nn.Linear(1, 1), nn.Linear(1, 1)]
    listed, keyed = nn.ModuleList(layers), nn.ModuleDict(zip("ab", layers, strict=True))
    with pytest.raises(paramd.InvalidArgumentError, match="model="):
        found(list(listed.parameters()))
    assert found(list(listed.parameters()), keyed)[0] == names_of(keyed)
    keyed.cycle = [keyed]
    del keyed
    assert found(list(listed.parameters()))[1] is listed


def test_no_trained_modules_buffers_stay_behind():
    first, second = small(), normed()
    names, parts = found([*first.parameters(), *second.parameters()])
    assert (names, list(parts)) == ([f"param.{i}" for i in range(10)], [second])
    around = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    assert found(list(around.parameters())) == (["0.weight", "0.bias"], around)
