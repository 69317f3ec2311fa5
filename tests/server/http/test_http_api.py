"""The probes and the JSON routes."""

import contextlib
import json
import os
import signal
import socket
from urllib.parse import quote, urlencode

import numpy as np
import pytest
from support.common import SPANNING, eventually, frozen, reserved_address, run_paramd, serving
from support.web import Site

import paramd

NAME = 'a b+c%2F?#<é>"'
PATH = f"/v1/jobs/{quote(NAME, safe='')}"
COSINE = {"type": "cosine_decay", "decay_steps": 1000}


@pytest.fixture(scope="module")
def job(cluster):
    client = paramd.connect(cluster.address)
    job = client.open_job(
        NAME,
        optimizer={"type": "sgd", "lr": 2},
        schedule=COSINE,
        groups=[{"name": "rows", "match": "users", "schedule": {"type": "plateau"}}],
        dense={"w": np.zeros(SPANNING)},
        tables={"users": {"dim": 4}},
        rank=0,
    )
    with client.open_job(NAME, rank=1) as slow:
        slow.push(dense={"w": np.ones(SPANNING)})
        for _ in range(3):
            job.push(sparse={"users": (np.arange(50), np.ones((50, 4)))})
        job.report_metric(0.25)
        job.pull()
        yield job


@pytest.fixture(params=[0, 1], ids=["shard-0", "shard-1"])
def site(request, cluster, job):
    return Site(cluster.http_addresses[request.param])


@pytest.fixture
def leader(cluster):
    return Site(cluster.http_addresses[0])


def test_rates_are_those_of_the_client_and_the_command(site, job, cluster):
    now = site.json(f"{PATH}/lr")
    assert (now["lr"], now["step"]) == (job.learning_rate(), 4)
    assert now == json.loads(run_paramd("lr", "--json", "--address", cluster.address).stdout)
    assert site.json(f"{PATH}/lr?step=5e2")["lr"] == 1
    assert site.json(f"{PATH}/lr?step=500&group=rows")["groups"] == {
        "rows": {"rates": [2], "provisional": True}
    }
    every = job.learning_rates(0, 1001).tolist()
    assert site.json(f"{PATH}/lr?step=0&count=1001")["groups"]["default"]["rates"] == every
    strided = site.json(f"{PATH}/lr?count=100&stride=7")["groups"]
    assert (strided["default"]["rates"], strided["rows"]["provisional"]) == (
        every[4::7][:100],
        True,
    )


def test_any_shard_describes_the_whole_job(site, job, cluster):
    assert [(one["name"], one["step"]) for one in site.json("/v1/jobs")["jobs"]] == [(NAME, 4)]
    found = site.json(PATH)
    [status] = json.loads(run_paramd("status", "--json", "--address", cluster.address).stdout)[
        "jobs"
    ]
    for key in (
        "name",
        "step",
        "rates",
        "parameters",
        "memory_bytes",
        "tensors",
        "tables",
        "metrics",
        "config",
    ):
        assert found[key] == status[key]
    assert (found["tables"][0]["rows"], found["runs_out"]) == (50, {"default": 1000, "rows": None})
    assert [(worker["rank"], worker["pushes"]) for worker in found["workers"]] == [(0, 3), (1, 1)]
    assert sum(shard["parameters"] for shard in found["shards"]) == SPANNING + 200
    assert [shard["address"] for shard in site.json("/v1/shards")["shards"]] == cluster.addresses


def test_shard_0_knows_each_workers_lag(leader, job):
    assert [worker["lag_steps"] for worker in leader.json(PATH)["workers"]] == [0, 3]


def test_preview(leader, cluster):
    client = paramd.connect(cluster.address)
    query = urlencode({"schedule": json.dumps(COSINE), "lr": 0.1, "count": 5, "stride": 250})
    found = leader.json(f"/v1/preview?{query}")
    assert found["rates"] == client.preview_schedule(COSINE, 0, 1001, lr=0.1)[::250].tolist()
    assert (found["runs_out"], found["schedule"]) == (1000, COSINE | {"alpha": 0})

    plateau, losses = {"type": "plateau", "patience": 0}, [3, 2, 2, 1, 1]
    body = json.dumps({"schedule": plateau, "metrics": losses, "step": 1, "count": 4, "stride": 2})
    expected = client.preview_schedule(plateau, 1, 8, metrics=losses)[::2].tolist()
    assert leader.request("POST", "/v1/preview", body).json["rates"] == expected
    overflow = json.dumps({"schedule": {"type": "exponential", "gamma": 2}, "step": 5000})
    assert leader.request("POST", "/v1/preview", overflow).json["rates"] == [None]


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize(
    ("line", "body", "status", "complaint"),
    [
        ("GET /v1/jobs/nobody/lr", None, 404, "unknown job 'nobody'"),
        ("GET /v1/jobs/%FF%00", None, 404, "unknown job"),
        (f"GET {PATH}/lr?steps=1", None, 400, "did you mean 'step'"),
        (f"GET {PATH}/lr?step=-1", None, 400, "'step' must be"),
        (f"GET {PATH}/lr?step=soon", None, 400, "'step' must be"),
        (f"GET {PATH}/lr?step=1&step=2", None, 400, "twice"),
        (f"GET {PATH}/lr?group=%FF", None, 400, "not UTF-8"),
        (f"GET {PATH}/lr?group=row", None, 400, "did you mean 'rows'"),
        (f"GET {PATH}/lr?count=200000", None, 400, "125000"),
        (f"GET {PATH}/lr?count=10001&stride=2", None, 400, "10000"),
        (f"GET {PATH}/lr?count=9999&stride=9e15", None, 400, "2^53"),
        ("GET /v1/preview?schedule=%7B", None, 400, "schedule: "),
        ("GET /v1/preview?lr=nan", None, 400, "nan"),
        ("POST /v1/preview", "[" * 100_000, 400, "the body"),
        ("POST /v1/preview", '{"schedule": 3}', 400, "must be a JSON object"),
        ("POST /v1/preview", '{"schedule": {"type": "step"}}', 400, "'step_size'"),
        ("POST /v1/preview", '{"metrics": [1]}', 400, "only a plateau"),
        (f"DELETE {PATH}", None, 405, "only GET"),
        ("GET /../../etc/hostname", None, 404, "nothing at"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_refusals(leader, line, body, status, complaint):
    answer = leader.request(*line.split(), body)
    assert answer.status == status
    assert complaint.lower() in answer.json["error"].lower()


def test_other_web_sites_cannot_read_a_server_without_tokens(leader):
    for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:7071", "paramd.localhost:80"):
        assert leader.get("/v1/jobs", {"Host": host}).status == 200
    for host in ("rebound.test:7071", "127.0.0.1.rebound.test", "localhost.rebound.test", "a b"):
        assert {leader.get(path, {"Host": host}).status for path in ("/", "/v1/jobs")} == {403}
        assert leader.get("/healthz", {"Host": host}).status == 200
    foreign = {"Sec-Fetch-Site": "cross-site", "Origin": "http://rebound.test"}
    assert leader.request("POST", "/v1/preview", "{}", foreign).status == 403
    linked = leader.get("/", foreign | {"Sec-Fetch-Dest": "document"})
    assert (linked.status, linked.headers["Access-Control-Allow-Origin"]) == (200, None)
    with paramd.LocalCluster(http=True, flags=["--insecure"]) as proxied:
        assert Site(proxied.http_addresses[0]).get("/", {"Host": "proxy.test"}).status == 200


def dial(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=20)


def exchange(address, data):
    """What the server says before it hangs up."""
    received = b""
    with dial(address) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        while block := connection.recv(1 << 16):
            received += block
    return received


def test_unruly_connections_do_not_keep_a_probe_waiting(leader):
    start = b"POST /v1/preview HTTP/1.1\r\nHost: localhost\r\n"
    endless = b"1" * (4 << 20)
    for data in (
        b"\x16\x03\x01 not HTTP\r\n\r\n",
        b"GET /" + endless,
        start + b"a: b\r\n" * 100_000,
        start + b"Content-Length: 99999999999\r\n\r\n",
        start + b"Transfer-Encoding: chunked\r\n\r\n" + endless,
    ):
        assert b" 200 " not in exchange(leader.address, data)
    slow = b"GET /v1/preview?count=250000 HTTP/1.1\r\n\r\n"
    for _ in range(5):
        with dial(leader.address) as impatient:
            impatient.sendall(slow * 2)
    pipelined = b"GET /v1/jobs HTTP/1.1\r\n\r\nHEAD / HTTP/1.1\r\nConnection: close\r\n\r\n"
    answers = exchange(leader.address, pipelined)
    assert (answers.count(b"HTTP/1.1 200"), answers[-4:]) == (2, b"\r\n\r\n")
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(dial(leader.address)).sendall(start)
        assert leader.get("/healthz").status == leader.get("/v1/jobs").status == 200


def test_a_shard_that_is_down_shows_and_hides_nothing_else(tmp_path):
    with paramd.LocalCluster(2, tmp_path, http=True) as cluster:
        job = paramd.connect(cluster.address).open_job("j", optimizer={"lr": 1})
        job.checkpoint()
        site = Site(cluster.http_addresses[0])
        cluster.kill(1)
        assert [shard.get("code") for shard in site.json("/v1/shards")["shards"]] == [
            None,
            "UNAVAILABLE",
        ]
        assert site.json("/v1/jobs/j")["checkpoint"]["step"] == 0
        eventually(lambda: site.metric("paramd_connected") == 0)
        assert site.get("/readyz").status == 200
        cluster.restart(1)
        eventually(lambda: "error" not in site.json("/v1/shards")["shards"][1])

        # It cannot finish its last checkpoint while the other is frozen.
        job.advance_to(1)
        with frozen(cluster.pids[1]):
            os.kill(cluster.pids[0], signal.SIGTERM)
            eventually(lambda: site.get("/readyz").text == "the shard is stopping\n")
            assert site.get("/healthz").status == 200


def test_readiness_never_waits_on_a_later_shard():
    def readiness(address):
        with contextlib.suppress(ConnectionError):
            return Site(address).get("/readyz").status

    with contextlib.ExitStack() as stack:
        *peers, web0, web1 = (stack.enter_context(reserved_address()) for _ in range(5))
        flag = f"--peers={','.join(peers)}"
        stack.enter_context(serving(flag, "--shard=1", "--http-listen", web1))
        eventually(lambda: readiness(web1) == 503)
        assert Site(web1).get("/healthz").status == 200
        # Shard 2 never starts.
        with serving(flag, "--http-listen", web0):
            eventually(lambda: readiness(web0) == readiness(web1) == 200)
        assert readiness(web1) == 200
        taken = run_paramd("serve", "--listen", peers[2], "--http-listen", web1)
        assert f"cannot listen for HTTP on {web1}" in taken.stderr
