"""Any shard count, one result."""

import math

import numpy as np
import pytest
from support import reference
from support.common import BLOCK, SPANNING, assert_matches, assert_same_bits, normal
from support.stock_client import mix

IDS = np.arange(-300, 300) * 7919


def train(client, optimizer):
    rng = np.random.default_rng(1)
    shapes = {"vector": (SPANNING,), "matrix": (2003, 101), "small": (7,)}
    job = client.open_job(
        "same",
        optimizer=optimizer,
        schedule={"type": "warmup", "warmup_iters": 3},
        dense={name: normal(rng, *shape) for name, shape in shapes.items()},
        tables={"table": {"dim": 19, "init": "normal"}},
        mode={"accumulate": 2},
        seed=5,
    )
    for _ in range(8):
        job.push(
            {name: normal(rng, *shape) for name, shape in shapes.items()},
            {"table": (rng.choice(IDS, 900), normal(rng, 900, 19))},
        )
    return {**job.pull(), "table": job.lookup("table", IDS)}


@pytest.mark.parametrize("kind", sorted(set(reference.DEFAULTS) - {"lamb"}))
def test_same_bits_on_1_and_3_shards(clients, kind):
    optimizer = {"type": kind, "lr": 0.01, "weight_decay": 0.1, "clipvalue": 2}
    one, three = (train(clients[shards], optimizer) for shards in (1, 3))
    for name in one:
        if (kind, name) == ("rowwise_adagrad", "vector"):  # One row, so its mean spans shards.
            assert_matches(three[name], one[name])
        else:
            assert_same_bits(three[name], one[name])


@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "lamb", "max_weight_norm": 1e30},
        {"type": "lamb", "clipnorm": 1, "weight_decay": 0.1},
        {"type": "sgd", "lr": 10, "clipnorm": 5},
        {"type": "sgd", "lr": 10, "global_clipnorm": 5},
        {"type": "adan", "lr": 0.1, "eps": 0.01, "max_grad_norm": 5},
    ],
    ids=str,
)
def test_norms_span_shards(clients, optimizer):
    one, three = (train(clients[shards], optimizer) for shards in (1, 3))
    for name in one:
        assert_matches(three[name], one[name])


def test_a_clip_uses_the_norm_of_the_whole_tensor(new_job):
    job = new_job(
        optimizer={"type": "sgd", "lr": 1, "clipnorm": 1}, dense={"w": np.zeros(SPANNING)}
    )
    gradient = np.zeros(SPANNING)
    gradient[[0, BLOCK, 2 * BLOCK]] = 2, 3, 6
    assert_matches(job.push_pull({"w": gradient}).weights["w"], -gradient / 7)


def test_blocks_and_rows_are_spread_evenly(clients):
    job = clients[3].open_job(
        "even", optimizer="sgd", dense={"w": np.zeros(30 * BLOCK)}, tables={"t": {"dim": 64}}
    )
    job.assign_rows("t", np.arange(30_000) * 3, np.zeros((30_000, 64)))
    used = [shard.memory_used_bytes for shard in clients[3].describe_shards()]
    assert max(used) < 1.05 * min(used)


def test_initial_rows_are_those_that_the_protocol_specifies(new_job):
    assert [mix(0), mix(1), mix(-1)] == [0xE220A8397B1DCDAF, 0x910A2DEC89025CC1, 0xE4D971771B652C20]
    seed, ids = 2**64 - 3, [-5, 0, 2**63 - 1]
    inits = {
        "é": {"type": "uniform", "low": -2, "high": 3},
        "n": {"type": "normal", "mean": 1, "std": 2},
        "z": "zeros",
    }
    job = new_job(
        tables={name: {"dim": 3, "init": init} for name, init in inits.items()}, seed=seed
    )

    def uniforms(table, row_id):
        key = mix(seed)
        for byte in table.encode():
            key = mix(key ^ byte)
        return [(mix(mix(key ^ row_id % 2**64) + j) >> 11) / 2**53 for j in range(4)]

    for row_id in ids:
        assert_same_bits(
            job.lookup("é", row_id), np.float32(-2 + 5 * np.array(uniforms("é", row_id)))[:3]
        )
        u = uniforms("n", row_id)
        radii = [2 * math.sqrt(-2 * math.log(1 - u[j])) for j in (0, 0, 2)]
        turns = [math.cos(math.tau * u[1]), math.sin(math.tau * u[1]), math.cos(math.tau * u[3])]
        assert_same_bits(job.lookup("n", row_id), np.float32(1 + np.multiply(radii, turns)))
    assert not job.lookup("z", ids).any()
    assert [table.rows for table in job.describe().tables.values()] == [0, 0, 0]
