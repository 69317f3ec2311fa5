"""Seeded programs, made of users' habits, give the same model with PyTorch's optimizer and ours."""

import copy
import itertools
import random

import pytest
import torch
from support.torch_models import through_a_file
from torch import nn
from torch.optim import lr_scheduler

import paramd.torch

ROWS, WIDTH = 12, 4
# A large eps, or rounding in a gradient that is nearly zero would decide a whole update.
RULES = {
    "Adam": [{"lr": 0.01, "eps": 1e-3}, {"lr": 0.01, "eps": 1e-3, "amsgrad": True}],
    "AdamW": [{"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}],
    "SGD": [{"lr": 0.05}, {"lr": 0.02, "momentum": 0.8, "nesterov": True}],
    "Adagrad": [{"lr": 0.05, "initial_accumulator_value": 0.1}],
    "RMSprop": [
        {"lr": 0.003, "eps": 0.1, "alpha": 0.9, "centered": True},
        {"lr": 0.001, "eps": 0.1, "momentum": 0.5, "weight_decay": 0.1},
    ],
}
SCHEDULERS = [
    lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.7),
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 4)),
    None,
]


class Model(nn.Module):
    def __init__(self, seed, embedding, is_ours):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randn(ROWS, WIDTH, generator=generator)
        kind = paramd.torch.Embedding if embedding == "served" and is_ours else nn.Embedding
        self.embedding = kind.from_pretrained(rows, freeze=False, sparse=embedding != "dense")
        self.first, self.norm = nn.Linear(WIDTH, 6, bias=False), nn.BatchNorm1d(6)
        self.last = nn.Linear(6, 1)
        for parameter in self.dense():
            parameter.data.uniform_(-1, 1, generator=generator)
        self.register_buffer("seen", torch.tensor(2**53 + seed))

    def dense(self):
        return [*self.first.parameters(), *self.norm.parameters(), *self.last.parameters()]

    def forward(self, ids):
        self.seen += self.training
        return self.last(self.norm(self.first(self.embedding(ids))).tanh())

    @torch.no_grad()
    def contents(self):
        rest = {k: v for k, v in self.state_dict().items() if not k.startswith("embedding.")}
        return copy.deepcopy(rest | {"rows": self.embedding(torch.arange(ROWS))})


class Program:
    """Each public method is a habit. All choices come from the seed, whichever the optimizer."""

    def __init__(self, seed, place):
        self._random = choose = random.Random(seed)
        self._place = place
        self._rule = choose.choice(list(RULES))
        self._keys = choose.choice(RULES[self._rule])
        takes_rows = self._rule == "Adagrad" or self._keys == {"lr": 0.05}
        self._embedding = choose.choice(["sparse", "served"]) if takes_rows else "dense"
        self._make_scheduler = choose.choice(SCHEDULERS)
        self._is_scaled = choose.random() < 0.5
        self._numbers = itertools.count()
        self._saved = []
        self._job = 0
        self.model = self._new_model()
        self._build()

    def step(self, factor=1.0):
        ids = torch.tensor([self._random.randrange(ROWS) for _ in range(8)])
        loss = (self.model(ids).flatten() - ids / ROWS).square().mean()
        self.optimizer.zero_grad()
        self._scaler.scale(loss * factor).backward()
        if self._random.random() < 0.2:
            self.edit()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self._scheduler:
            self._scheduler.step()

    def overflow(self):
        self.step(torch.inf if self._is_scaled else 1.0)

    def edit(self):
        parameter = self._random.choice(self.model.dense())
        how = self._random.randrange(4)
        if how == 0:
            parameter.data.clamp_(-0.5, 0.5)
        elif how == 1:
            parameter.data = parameter.data.flip(0)
        elif how == 2:
            self.model.norm.running_mean.zero_()
        elif self._embedding != "served":
            self.model.embedding.weight.data[self._random.randrange(ROWS)] *= 0.5

    def freeze(self):
        layer = self._random.choice([self.model.first, self.model.embedding])
        layer.requires_grad_(self._random.random() < 0.5)

    def set_rate(self):
        self._random.choice(self.optimizer.param_groups)["lr"] *= 0.5

    def save(self):
        parts = [self.model, self.optimizer, self._scheduler, self._scaler]
        self._saved.append(through_a_file([part and part.state_dict() for part in parts]))

    def load_weights(self):
        if self._saved:
            self.model.load_state_dict(self._choose_saved()[0])

    def load_optimizer(self):
        if self._saved:
            self._load_rest(self._choose_saved())

    def evaluate_old(self):
        own = copy.deepcopy(self.model.state_dict())
        self.load_weights()
        self.model.eval()(torch.arange(ROWS))
        self.model.train().load_state_dict(own)

    def restart(self):
        """As a new process would, in the job that has moved on or in a new one."""
        if not self._saved:
            return
        saved = self._choose_saved()
        self.close()
        self._job += self._random.randrange(2)
        self.model = self._new_model()
        actions = [
            lambda: self.model.load_state_dict(saved[0]),
            self._build,
            lambda: self._load_rest(saved),
        ]
        for i in self._random.choice([(0, 1, 2), (1, 0, 2), (1, 2, 0)]):
            actions[i]()

    def new_optimizer(self):
        self.close()
        self._job += 1
        self._build()

    def close(self):
        if self._place:
            self.optimizer.close()

    def choose_habit(self):
        habits = ["overflow", "edit", "freeze", "set_rate", "save", "save", "load_weights"]
        habits += ["load_optimizer", "evaluate_old", "restart", "restart", "new_optimizer"]
        return "step" if self._random.random() < 0.5 else self._random.choice(habits)

    def _choose_saved(self):
        # PyTorch's optimizers go on to train the tensors that they load.
        return copy.deepcopy(self._random.choice(self._saved))

    def _new_model(self):
        return Model(next(self._numbers), self._embedding, bool(self._place))

    def _build(self):
        groups = [{"params": self.model.dense()}]
        groups.append({"params": list(self.model.embedding.parameters()), "lr": 0.03})
        if self._place:
            place = self._place | {"job": f"{self._place['job']}-{self._job}"}
            self.optimizer = getattr(paramd.torch, self._rule)(groups, **self._keys, **place)
        else:
            self.optimizer = getattr(torch.optim, self._rule)(groups, **self._keys)
        self._scheduler = self._make_scheduler and self._make_scheduler(self.optimizer)
        self._scaler = torch.amp.GradScaler("cpu", enabled=self._is_scaled)

    def _load_rest(self, saved):
        for part, state in zip(
            [self.optimizer, self._scheduler, self._scaler], saved[1:], strict=True
        ):
            if part:
                part.load_state_dict(state)


def compare(seed, place):
    theirs, ours = Program(seed, None), Program(seed, place)
    history = []
    for _ in range(40):
        for program in (theirs, ours):
            habit = program.choose_habit()
            getattr(program, habit)()
        history.append(habit)
        # Not after each habit, since reading a model may settle what is pending in it.
        if len(history) % 5 == 0:
            torch.testing.assert_close(
                ours.model.contents(),
                theirs.model.contents(),
                rtol=5e-5,
                atol=1e-5,
                msg=lambda complaint: f"seed {seed}, after {history}: {complaint}",
            )
            assert ours.model.seen == theirs.model.seen
    ours.close()
    stored = ours._new_model()
    client = ours.optimizer.client
    paramd.torch.load_weights(stored, client.open_job(ours.optimizer.job.name, role="observer"))
    torch.testing.assert_close(stored.contents(), ours.model.contents(), rtol=0, atol=0)
    for name in client.list_jobs():
        if name.startswith(place["job"] + "-"):
            client.delete_job(name)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("first", range(8))
def test_a_program_gives_pytorchs_model(place, soak, first):
    for seed in range(first, 800 if soak else 40, 8):
        compare(seed, place)
