"""Token files as people write them."""

import os

import grpc
import pytest
from support.common import eventually, reserved_address, run_paramd
from support.secrets_folder import READ, WRITE, SecretsFolder
from support.stock_client import Stub
from support.web import Site

import paramd

OLD = "old-0d94c1b7e3a85f26c4"
SHORT = "s3cr3t-15-chars"


@pytest.fixture
def secrets(tmp_path):
    return SecretsFolder(tmp_path / "secrets")


def status_with(cluster, token):
    return Site(cluster.http_addresses[0], token).get("/v1/jobs").status


def is_current(cluster):
    return Site(cluster.http_addresses[0], WRITE).metric("paramd_credentials_current")


@pytest.mark.parametrize(
    ("encoding", "line_end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
def test_comments_are_no_tokens_at_either_end(secrets, encoding, line_end):
    lines = [f"#{OLD}", "# changée en décembre", f" \t#{OLD}-2", "", f"  {WRITE} ", f"# {OLD}"]
    secrets.update(token=line_end.join(lines).encode(encoding))
    with paramd.LocalCluster(2, http=True, flags=secrets.flags("token")) as cluster:
        assert paramd.connect(cluster.address, token_file=secrets["token"]).list_jobs() == []
        assert status_with(cluster, WRITE) == 200
        assert {status_with(cluster, one) for one in (OLD, f"#{OLD}", f"#{OLD}-2")} == {401}


def test_commenting_out_the_last_token_withdraws_it(secrets):
    secrets.update(read_token="# none yet\n")
    with paramd.LocalCluster(http=True, flags=secrets.flags("token")) as cluster:
        for name, token in [("read_token", READ), ("token", WRITE)]:
            secrets.update(**{name: token})
            eventually(lambda token=token: status_with(cluster, token) == 200)
            secrets.update(**{name: f"#{token}"})
            eventually(lambda token=token: status_with(cluster, token) == 401)
        assert {status_with(cluster, one) for one in (None, "", f"#{WRITE}")} == {401}
        with pytest.raises(grpc.RpcError, match="a token is needed"):
            Stub(cluster.address).ListJobs()
        with pytest.raises(paramd.InvalidArgumentError, match="only comments"):
            paramd.connect(cluster.address, token_file=secrets["token"])


@pytest.mark.parametrize(
    ("variables", "files", "complaint"),
    [
        ({"TOKEN": SHORT}, {}, "at least 16 characters"),
        ({"TOKEN": WRITE, "READ_TOKEN": SHORT}, {}, "at least 16 characters"),
        ({"TOKEN": f"#{WRITE}"}, {}, "only comments"),
        ({}, {"token": f"{WRITE}\n{SHORT}"}, "line 2 of the token file"),
        ({}, {"read_token": f"# readers\r\n{SHORT}"}, "line 2 of the read-only token file"),
        ({}, {"token": f"#{WRITE}"}, "only comments"),
        ({}, {"token": f"{WRITE} # ours"}, "A comment needs a line of its own"),
    ],
)
def test_a_shard_does_not_start_without_good_tokens(secrets, variables, files, complaint):
    secrets.update(**files)
    env = os.environ | {f"PARAMD_{name}": value for name, value in variables.items()}
    flags = secrets.flags("token") if files else []
    with reserved_address() as own:
        done = run_paramd("serve", "--listen", own, "--insecure", *flags, env=env)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert SHORT not in done.stderr
    assert WRITE not in done.stderr


@pytest.mark.parametrize(("name", "kept"), [("token", WRITE), ("read_token", READ)])
def test_a_reload_takes_up_16_characters_and_not_15(secrets, name, kept):
    with paramd.LocalCluster(http=True, flags=secrets.flags("token")) as cluster:
        secrets.update(**{name: f"{kept}\n{SHORT}"})
        eventually(lambda: is_current(cluster) == 0)
        assert (status_with(cluster, SHORT), status_with(cluster, kept)) == (401, 200)
        secrets.update(**{name: f"{kept}\n{SHORT}!"})
        eventually(lambda: status_with(cluster, f"{SHORT}!") == 200)
