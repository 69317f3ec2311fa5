"""Beyond loopback, no token travels unencrypted unless its end was told to allow that."""

import os
import select
import socket

import numpy as np
import pytest
from support.common import SPANNING, run_paramd, serving
from support.own_network import HOST, cover, in_own_network
from support.secrets_folder import WRITE, SecretsFolder

import paramd

TOKEN = {"PARAMD_TOKEN": WRITE}


def was_dialled(listener):
    return bool(select.select([listener], [], [], 0)[0])


def train(client):
    job = client.open_job("j", optimizer={"type": "sgd", "lr": 1}, dense={"w": np.zeros(SPANNING)})
    assert (job.push_pull({"w": np.ones(SPANNING)}).weights["w"] == -job.step).all()


@in_own_network
def test_a_shard_needs_tls_and_authentication_or_consent(tmp_path):
    secrets = SecretsFolder(tmp_path)
    for place in (f"--listen={HOST}:7070", "--listen=[::]:7070", "--http-listen=0.0.0.0:7071"):
        for kinds, complaint in [
            ((), "without authentication"),
            (("tls",), "without authentication"),
            (("token",), "unencrypted"),
        ]:
            done = run_paramd("serve", place, *secrets.flags(*kinds))
            assert done.returncode == 1
            assert all(part in done.stderr for part in (complaint, "--credentials", "--insecure"))
        for flags in (
            ["--insecure"],
            ["--insecure", *secrets.flags("token")],
            secrets.flags("token", "tls"),
            secrets.flags("mutual"),
        ):
            with serving(place, *flags) as server:
                assert any("listens on" in line for line in server.stderr)

    with socket.create_server((HOST, 7070)) as leader:
        place = [f"--peers={HOST}:7070,127.0.0.1:7072", "--shard=1"]
        done = run_paramd("serve", *place, *secrets.flags("token"))
        assert f"--peers: the token would travel to {HOST}:7070 unencrypted" in done.stderr
        assert not was_dialled(leader)


@in_own_network
def test_each_end_gives_its_own_consent(monkeypatch):
    address = f"{HOST}:7070"
    with socket.create_server((HOST, 7070)) as listener:
        with pytest.raises(paramd.UnauthenticatedError, match=f"{address} unencrypted"):
            paramd.connect(address, token=WRITE)
        done = run_paramd("status", "--address", address, env=os.environ | TOKEN)
        assert "unencrypted" in done.stderr
        assert not was_dialled(listener)

    peers = f"--peers={address},{HOST}:7072"
    with (
        serving(peers, "--insecure", env=os.environ | TOKEN),
        serving(peers, "--shard=1", env=os.environ | TOKEN | {"PARAMD_INSECURE": "1"}),
    ):
        train(paramd.connect(address, token=WRITE, insecure=True))
        done = run_paramd("status", "--address", address, "--insecure", env=os.environ | TOKEN)
        assert "job j: step 1" in done.stdout
        monkeypatch.setenv("PARAMD_INSECURE", "1")
        train(paramd.connect(address, token=WRITE))
        with pytest.raises(paramd.UnauthenticatedError, match="unencrypted"):
            paramd.connect(address, token=WRITE, insecure=False)


@in_own_network
@pytest.mark.parametrize("far_shard", [0, 1])
def test_a_token_does_not_follow_an_advertised_address(far_shard):
    peers = ["127.0.0.1:7070", "127.0.0.1:7072"]
    flags = [[f"--peers={','.join(peers)}", f"--shard={shard}"] for shard in (0, 1)]
    flags[far_shard].append(f"--advertise={HOST}:7070")
    with (
        socket.create_server((HOST, 7070)) as listener,
        serving(*flags[0], env=os.environ | TOKEN),
        serving(*flags[1], env=os.environ | TOKEN),
    ):
        # First, since shard 1 learns what shard 0 advertises only once it has joined.
        train(paramd.connect(peers, token=WRITE))
        with pytest.raises(paramd.UnauthenticatedError, match=f"{HOST}:7070 unencrypted"):
            paramd.connect(peers[1 - far_shard], token=WRITE)
        assert not was_dialled(listener)


@in_own_network
def test_neither_a_name_nor_a_proxy_leads_a_token_off_the_machine(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text(f"{HOST} localhost\n")
    cover("/etc/hosts", tmp_path / "hosts")
    for variable in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(variable, f"http://{HOST}:7070")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY", f"{HOST}:7070")
    monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", "127.0.0.1")
    assert "without authentication" in run_paramd("serve", "--listen=localhost:7070").stderr
    with socket.create_server((HOST, 7070)) as listener:
        for own in ("127.0.0.1", "[::1]"):
            with serving(f"--listen={own}:7070", env=os.environ | TOKEN):
                for host in (own, "localhost", "LocalHost"):
                    assert paramd.connect(f"{host}:7070", token=WRITE).list_jobs() == []
        assert not was_dialled(listener)


@in_own_network
def test_a_credentials_folder_needs_no_consent(tmp_path):
    peers = f"{HOST}:7070,{HOST}:7072"
    assert run_paramd("credentials", tmp_path, "--hosts", peers).returncode == 0
    flags = [f"--peers={peers}", f"--credentials={tmp_path}"]
    with serving(*flags), serving(*flags, "--shard=1"):
        train(paramd.connect(f"{HOST}:7070", credentials=tmp_path / "worker"))
