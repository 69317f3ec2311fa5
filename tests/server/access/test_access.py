"""Tokens and TLS, as operators and workers meet them."""

import logging
import os
import pickle
import ssl
import subprocess
import time
from datetime import UTC, datetime

import grpc
import numpy as np
import pytest
import trustme
from support.common import SPANNING, eventually, frozen, reserved_address, run_paramd, serving
from support.proxy import Proxy
from support.secrets_folder import READ, WRITE, SecretsFolder, identity
from support.stock_client import Stub
from support.web import Site

import paramd

SGD = {"type": "sgd", "lr": 1}
NEXT = "next-83b1f6d40c7a92e5d1"
EXPIRED = {
    "not_before": datetime(2001, 1, 1, tzinfo=UTC),
    "not_after": datetime(2002, 1, 1, tzinfo=UTC),
}


@pytest.fixture
def secrets(tmp_path):
    return SecretsFolder(tmp_path / "secrets")


def open_counter(client):
    return client.open_job("j", optimizer=SGD, dense={"w": np.zeros(SPANNING)})


def count(job):
    """Pushes to every shard, and returns how many pushes the weights show."""
    job.push(dense={"w": np.full(SPANNING, -1.0)})
    [value] = np.unique(job.pull()["w"])
    return value


def connects(address, **arguments):
    try:
        paramd.connect(address, **arguments).list_jobs()
    except paramd.UnauthenticatedError:
        return False
    return True


def served_certificate(address):
    host, port = address.split(":")
    return ssl.get_server_certificate((host, int(port))).strip()


def test_training_and_commands_take_credentials_from_the_environment(secrets, monkeypatch):
    with paramd.LocalCluster(2, flags=secrets.flags("token", "mutual")) as cluster:
        flags = [
            f"--{k.replace('_', '-')}={v}" for k, v in secrets.arguments("token", "mutual").items()
        ]
        assert "no jobs" in run_paramd("status", "--address", cluster.address, *flags).stdout
        for name, path in secrets.arguments("mutual").items():
            monkeypatch.setenv(f"PARAMD_{name.upper()}", str(path))
        monkeypatch.setenv("PARAMD_TOKEN", WRITE)
        client = paramd.connect(cluster.address)
        assert count(open_counter(client)) == 1
        assert "job j: step 1" in run_paramd("status", "--address", cluster.address).stdout
        assert WRITE.encode() not in pickle.dumps(client)
        assert not connects(cluster.address, token="")

        monkeypatch.setenv("PARAMD_TOKEN_FILE", str(secrets["read_token"]))
        explicit = pickle.loads(pickle.dumps(paramd.connect(cluster.address, token=WRITE)))
        assert count(open_counter(explicit)) == 2


def test_each_refusal_is_final_and_names_its_cause(secrets, monkeypatch):
    stranger = trustme.CA()
    secrets.update(
        other_ca=stranger.cert_pem.bytes(),
        **identity(stranger, "foreign"),
        **identity(secrets.ca, "old", **EXPIRED),
    )
    good = secrets.arguments("token", "mutual")
    old = [f"--tls-cert={secrets['old_cert']}", f"--tls-key={secrets['old_key']}"]
    with (
        paramd.LocalCluster(flags=secrets.flags("token", "mutual")) as guarded,
        paramd.LocalCluster(flags=old) as expired,
        paramd.LocalCluster() as plain,
    ):
        for cluster, changes, complaint in [
            (guarded, {"token_file": None}, "a token is needed"),
            (guarded, {"token_file": None, "token": NEXT}, "not one that this shard accepts"),
            (guarded, {"tls_cert": None, "tls_key": None}, "a client certificate is needed"),
            *(
                (
                    guarded,
                    {"tls_cert": secrets[f"{one}_cert"], "tls_key": secrets[f"{one}_key"]},
                    "refused the client certificate",
                )
                for one in ("foreign", "old")
            ),
            (guarded, {"tls_ca": secrets["other_ca"]}, "must hold the CA that signed it"),
            (guarded, {"tls_ca": "system"}, "is not trusted"),
            (guarded, {"tls_server_name": "elsewhere.test"}, "is not for 'elsewhere.test'"),
            (guarded, dict.fromkeys(good), "the server speaks TLS"),
            (expired, {}, "certificate has expired"),
            (plain, {}, "does not speak TLS"),
        ]:
            # An error that was retried would outlast the test.
            with pytest.raises(paramd.UnauthenticatedError, match=complaint) as caught:
                paramd.connect(cluster.address, timeout=3600, **(good | changes))
            assert not caught.value.retryable
        monkeypatch.setenv("SSL_CERT_FILE", str(secrets["ca"]))
        assert connects(guarded.address, **good | {"tls_ca": "system"})


def test_a_server_name_reaches_shards_through_forwarded_ports(secrets):
    secrets.update(**identity(secrets.ca, name="shards.test"))
    flags = [*secrets.flags("mutual"), "--tls-server-name=shards.test"]
    with (
        paramd.LocalCluster(2, flags=flags) as cluster,
        Proxy(cluster.addresses[0]) as first,
        Proxy(cluster.addresses[1]) as second,
    ):
        forwarded, arguments = [first.address, second.address], secrets.arguments("mutual")
        with pytest.raises(paramd.UnauthenticatedError, match="PARAMD_TLS_SERVER_NAME"):
            paramd.connect(forwarded, **arguments)
        client = paramd.connect(forwarded, tls_server_name="shards.test", **arguments)
        assert count(open_counter(client)) == 1


def test_a_read_token_observes_and_changes_nothing(stored, monkeypatch, tmp_path):
    monkeypatch.setenv("PARAMD_TOKEN", WRITE)
    monkeypatch.setenv("PARAMD_READ_TOKEN", READ)
    cluster, client = stored()
    job = open_counter(client)
    count(job)
    job.checkpoint()
    reader = paramd.connect(cluster.address, token=READ)
    observer = reader.open_job("j", role="observer", lease=0.2)
    assert (observer.pull()["w"][-1], observer.learning_rate()) == (1, 1)
    assert reader.open_checkpoint("j").pull()["w"][-1] == 1
    for command in (["status"], ["lr", "--plot"], ["export", "j", tmp_path / "w.safetensors"]):
        env = os.environ | {"PARAMD_TOKEN": READ, "PARAMD_ADDRESS": cluster.address}
        assert run_paramd(*command, env=env).returncode == 0
    for attempt in (
        lambda: reader.open_job("j"),
        lambda: reader.delete_job("j"),
        lambda: reader.delete_checkpoint("j", "latest"),
        lambda: observer.push(dense={"w": np.ones(SPANNING)}),
        lambda: observer.report_metric(1),
        observer.checkpoint,
    ):
        with pytest.raises(paramd.PermissionDeniedError):
            attempt()
    with pytest.raises(paramd.NotFoundError):
        reader.open_job("new", role="observer", optimizer=SGD)

    # It can see a worker's id, but cannot speak for that worker.
    stub = Stub(cluster.address)
    stub.channel = grpc.intercept_channel(stub.channel, Bearer(READ))
    worker = stub.DescribeJob(job="j").workers[0].worker_id
    for attempt in (
        lambda: stub.CloseWorker(job="j", worker_id=worker),
        lambda: stub.RenewLease(job="j", membership={"worker_id": worker, "role": "ROLE_OBSERVER"}),
    ):
        with pytest.raises(grpc.RpcError, match="read-only"):
            attempt()

    cluster.restart(0)
    assert count(job) == 2
    eventually(lambda: len(job.describe().workers) == 2)
    observer.close()
    assert [one.observer for one in job.describe().workers] == [False]


class Bearer(grpc.UnaryUnaryClientInterceptor):
    def __init__(self, token):
        self._metadata = [("authorization", f"bearer {token}")]

    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details._replace(metadata=self._metadata), request)


def test_tokens_rotate_under_a_running_job_and_are_never_logged(secrets, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "paramd.server")
    flags = [*secrets.flags("token"), "--log-level=debug"]
    with paramd.LocalCluster(2, tmp_path / "data", http=True, flags=flags) as cluster:
        job = open_counter(paramd.connect(cluster.address, token_file=secrets["token"]))

        def pushing_until(token, accepted):
            def check():
                count(job)
                return all(connects(one, token=token) == accepted for one in cluster.addresses)

            eventually(check)

        assert not connects(cluster.address, token=NEXT)
        # As a Windows editor would save it.
        secrets.update(token=f"\ufeff{WRITE}\r\n\r\n{NEXT}\r\n")
        pushing_until(NEXT, True)
        secrets.update(token=f"{NEXT}\n{WRITE}")
        # Callers look at the file again within a second.
        swapped = time.time()
        eventually(lambda: time.time() > swapped + 1 and count(job))
        secrets.update(token=NEXT, read_token="read-0000000000000000")
        pushing_until(WRITE, False)
        assert Site(cluster.http_addresses[0], READ).get("/v1/jobs").status == 401

        site = Site(cluster.http_addresses[0], NEXT)
        secrets.update(token=f"{WRITE} with a space")
        eventually(lambda: site.metric("paramd_credentials_current") == 0)
        assert not connects(cluster.address, token="")
        secrets.update(token=NEXT)
        eventually(lambda: site.metric("paramd_credentials_current") == 1)
        assert site.metric("paramd_denied_requests_total") >= 4

        job.checkpoint()
        cluster.restart(0)
        assert count(job) == job.step
    assert "denied a request" in caplog.text
    assert "line 1 of the token file" in caplog.text
    assert not any(token[6:] in caplog.text for token in (WRITE, READ, NEXT))


def test_a_reload_does_not_let_a_read_only_token_write(secrets):
    with paramd.LocalCluster(1, http=True, flags=secrets.flags("token")) as cluster:
        job = open_counter(paramd.connect(cluster.address, token=WRITE))
        site = Site(cluster.http_addresses[0], READ)
        for mixed in ({"token": f"{WRITE}\n{READ}"}, {"read_token": f"{READ}\n{WRITE}"}):
            secrets.update(**mixed)
            eventually(lambda: site.metric("paramd_credentials_current") == 0)
            with pytest.raises(paramd.PermissionDeniedError):
                paramd.connect(cluster.address, token=READ).delete_job("j")
            assert count(job) == job.step
            secrets.update(token=WRITE, read_token=READ)
            eventually(lambda: site.metric("paramd_credentials_current") == 1)


@pytest.mark.parametrize("command", ["serve", "status"])
@pytest.mark.parametrize(
    "mistake", [["--token-file", WRITE], ["--token", WRITE], [f"--read-token={WRITE}"]]
)
def test_a_token_in_place_of_its_file_is_not_repeated(command, mistake):
    with reserved_address() as own:
        done = run_paramd(command, "--listen" if command == "serve" else "--address", own, *mistake)
    assert done.returncode > 0
    assert "file" in done.stderr
    assert WRITE not in done.stderr


def test_certificates_rotate_to_a_new_ca_under_a_running_job(secrets, tmp_path):
    with paramd.LocalCluster(
        2, tmp_path / "data", http=True, flags=secrets.flags("mutual")
    ) as cluster:
        job = open_counter(paramd.connect(cluster.address, **secrets.arguments("mutual")))
        ports = cluster.addresses + cluster.http_addresses
        before = {name: secrets[name].read_bytes() for name in ("client_cert", "client_key")}
        old_certificate = secrets["tls_cert"].read_text().strip()
        ca = trustme.CA()
        fresh = identity(ca)

        # Half of a pair, and then no file, leave the old pair in use.
        site = Site(cluster.http_addresses[0], tls=secrets.context("client"))
        secrets.update(tls_cert=fresh["tls_cert"])
        eventually(lambda: site.metric("paramd_credentials_current") == 0)
        secrets.update(tls_key=None)
        assert {served_certificate(port) for port in ports} == {old_certificate}

        secrets.update(
            ca=ca.cert_pem.bytes(),
            **fresh,
            **identity(ca, "client"),
            old_cert=before["client_cert"],
            old_key=before["client_key"],
        )
        wanted = {fresh["tls_cert"].decode().strip()}
        eventually(lambda: count(job) and {served_certificate(port) for port in ports} == wanted)
        old = {"tls_cert": secrets["old_cert"], "tls_key": secrets["old_key"]}
        assert not connects(cluster.address, tls_ca=secrets["ca"], **old)
        site = Site(cluster.http_addresses[0], tls=secrets.context("client"))
        assert site.metric("paramd_certificate_expiry_timestamp_seconds") > time.time()

        # The worker and shard 1 must now connect with what they have read since they started.
        job.checkpoint()
        cluster.restart(0)
        assert count(job) == job.step


@pytest.mark.parametrize(
    ("own", "complaint"),
    [
        ({"token": NEXT}, "not one that this shard accepts"),
        ({"token": READ, "read_token": NEXT}, "read-only"),
        ({}, "is not trusted"),
    ],
)
def test_a_shard_with_the_wrong_credentials_says_so_and_stops(secrets, tmp_path, own, complaint):
    other = SecretsFolder(tmp_path / "other")
    other.update(**own)
    flags = other.flags("token") + (secrets if own else other).flags("tls")
    with reserved_address() as first, reserved_address() as second:
        peers = f"--peers={first},{second}"
        with serving(peers, *secrets.flags("token", "tls")):
            done = run_paramd("serve", peers, "--shard=1", *flags)
    assert done.returncode == 1
    assert f"cannot join shard 0 at {first}" in done.stderr
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"token-file": "missing"}, "No such file"),
        ({"token-file": "."}, "Is a directory"),
        ({"token-file": "blank"}, "is blank"),
        ({"token-file": "tls_key"}, "is not a token"),
        ({"read-token-file": "read_token"}, "needs a read-write one"),
        ({"token-file": "token", "read-token-file": "token"}, "also a read-write one"),
        ({"tls-cert": "tls_cert"}, "go together"),
        ({"tls-client-ca": "ca"}, "needs --tls-cert"),
        ({"tls-cert": "token", "tls-key": "tls_key"}, "holds no PEM certificate"),
        ({"tls-cert": "torn", "tls-key": "tls_key"}, "is damaged"),
        ({"tls-cert": "tls_cert", "tls-key": "blank"}, "holds no PEM key"),
        ({"tls-cert": "tls_cert", "tls-key": "client_key"}, "does not belong to"),
        ({"tls-cert": "tls_cert", "tls-key": "tls_key", "tls-client-ca": "blank"}, "holds no PEM"),
    ],
)
def test_unusable_files_stop_the_start(secrets, files, complaint):
    secrets.update(blank="\n", torn=secrets["tls_cert"].read_bytes()[:300])
    with reserved_address() as own:
        flags = [f"--{flag}={secrets[name]}" for flag, name in files.items()]
        done = run_paramd("serve", "--listen", own, *flags)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert WRITE not in done.stderr


def test_a_token_can_come_through_a_pipe():
    with (
        reserved_address() as own,
        serving("--listen", own, "--token-file=/dev/stdin", stdin=subprocess.PIPE) as server,
    ):
        server.stdin.write(WRITE)
        server.stdin.close()
        assert connects(own, token=WRITE)
        assert not connects(own)


@pytest.mark.parametrize("kinds", [(), ("token",), ("token", "mutual")])
def test_health_works_from_the_environment_of_the_server(secrets, kinds):
    secrets.update(**identity(secrets.ca, name="shards.test"))
    settings = (flag[2:].split("=") for flag in secrets.flags(*kinds))
    variables = {f"PARAMD_{name.upper().replace('-', '_')}": value for name, value in settings}
    with reserved_address() as first, reserved_address() as second:
        env = os.environ | variables | {"PARAMD_PEERS": f"{first},{second}", "PARAMD_SHARD": "1"}
        assert run_paramd("health", env=env).returncode == 1
        with serving(env=env) as server:
            eventually(lambda: run_paramd("health", env=env).returncode == 0)
            with frozen(server.pid):
                done = run_paramd("health", "--timeout=0.1", env=env)
            assert (done.returncode, done.stderr) == (
                1,
                f"paramd: {second}: no answer within 100ms\n",
            )
