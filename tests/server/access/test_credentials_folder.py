"""`paramd credentials`, and the folder that it writes."""

import os
import shutil
import ssl
import stat

import numpy as np
import pytest
from support.common import SPANNING, eventually, reserved_address, run_paramd, serving, together
from support.secrets_folder import WRITE
from support.web import Site

import paramd


@pytest.fixture
def folder(tmp_path):
    made = tmp_path / "credentials"
    done = run_paramd("credentials", made, "--hosts", "a.test,b.test", umask=0)
    assert done.returncode == 0, done.stderr
    assert (made / "token").read_text().strip() not in done.stdout
    return made


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def changed(before, folder):
    return {name for name, content in contents(folder).items() if before.get(name) != content}


def answers_as(address, name, folder):
    try:
        paramd.connect(address, credentials=folder, tls_server_name=name)
    except paramd.UnauthenticatedError:
        return False
    return True


def test_only_its_owner_can_read_it_and_clients_get_no_key(folder):
    for path in [folder, *folder.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    files = contents(folder)
    for role, token in [("worker", "token"), ("observer", "read-token")]:
        assert contents(folder / role) == {"ca.crt": files["ca.crt"], "token": files[token]}


def test_shards_workers_commands_and_https_need_only_the_folder(folder, monkeypatch):
    (folder / "ca.key").unlink()
    # An argument or flag wins over what the environment says of another cluster.
    monkeypatch.setenv("PARAMD_TOKEN", WRITE)
    with paramd.LocalCluster(2, http=True, flags=[f"--credentials={folder}"]) as cluster:
        client = paramd.connect(cluster.address, credentials=folder / "worker")
        job = client.open_job("j", optimizer={"type": "sgd"}, dense={"w": np.zeros(SPANNING)})
        job.push({"w": np.ones(SPANNING)})
        observing = ["--address", cluster.address, "--credentials", folder / "observer"]
        assert "job j: step 1" in run_paramd("status", *observing).stdout
        assert "read-only" in run_paramd("delete", "j", *observing).stderr
        assert "read-only" in run_paramd("accept-loss", "j", *observing).stderr

        context = ssl.create_default_context(cafile=folder / "ca.crt")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        token = (folder / "read-token").read_text().strip()
        assert Site(cluster.http_addresses[0], token, context).get("/v1/jobs").status == 200
        assert Site(cluster.http_addresses[0], None, context).get("/v1/jobs").status == 401

        # Among variables, the single setting wins.
        monkeypatch.setenv("PARAMD_CREDENTIALS", str(folder / "worker"))
        with pytest.raises(paramd.UnauthenticatedError, match="not one that this shard accepts"):
            paramd.connect(cluster.address)
        monkeypatch.delenv("PARAMD_TOKEN")
        assert paramd.connect(cluster.address).list_jobs() == ["j"]


def test_running_it_again_adds_hosts_and_locks_nobody_out(folder, tmp_path):
    handed_out = shutil.copytree(folder / "worker", tmp_path / "handed-out")
    before = contents(folder)
    for hosts in ([], ["--hosts=A.test."]):
        assert "Nothing needed" in run_paramd("credentials", folder, *hosts).stdout
    assert changed(before, folder) == set()
    with paramd.LocalCluster(flags=[f"--credentials={folder}"]) as cluster:
        assert not answers_as(cluster.address, "c.test", handed_out)
        hosts = ["--hosts=C.test:7070, [2001:DB8::0001]:7070,", "--hosts=*.pods.test,192.0.2.1"]
        done = run_paramd("credentials", folder, *hosts)
        assert "2001:db8::1," in done.stdout
        assert changed(before, folder) == {"tls.crt"}
        eventually(lambda: answers_as(cluster.address, "c.test", handed_out))
        for name in ("a.test", "b.test", "one.pods.test", "192.0.2.1", "localhost"):
            assert answers_as(cluster.address, name, handed_out), name


def test_the_workers_folder_follows_the_first_token(folder):
    (folder / "token").write_text(f"# December\n{WRITE}\n{(folder / 'token').read_text()}")
    assert "Wrote worker/token." in run_paramd("credentials", folder).stdout
    assert (folder / "worker/token").read_text() == f"{WRITE}\n"


@pytest.mark.parametrize(
    ("missing", "complaint"),
    [
        ("ca.crt", "would lock out"),
        ("token", "would lock out"),
        ("read-token", "would lock out"),
        ("tls.key", "would lock out"),
        ("ca.key", "needs the CA's key"),
    ],
)
def test_what_callers_rely_on_is_never_replaced(folder, missing, complaint):
    (folder / missing).unlink()
    before = contents(folder)
    done = run_paramd("credentials", folder, "--hosts=c.test")
    assert (done.returncode, changed(before, folder)) == (1, set())
    assert complaint in done.stderr
    assert missing in done.stderr


def test_a_certificate_of_another_ca_is_not_replaced(folder, tmp_path):
    run_paramd("credentials", tmp_path / "other")
    for name in ("tls.crt", "tls.key"):
        shutil.copy(tmp_path / "other" / name, folder)
    before = contents(folder)
    assert "has not signed it" in run_paramd("credentials", folder, "--hosts=c.test").stderr
    assert changed(before, folder) == set()


@pytest.mark.parametrize("hosts", ["0.0.0.0", "https://a.test", "a.test,URI:x", "*", "é.test"])
def test_bad_hosts_are_refused(tmp_path, hosts):
    done = run_paramd("credentials", tmp_path / "new", "--hosts", hosts)
    assert (done.returncode, os.listdir(tmp_path)) == (1, [])
    assert done.stderr.startswith("paramd: --hosts: ")


def test_runs_at_the_same_time_agree(tmp_path):
    hosts = [f"host-{number}" for number in range(4)]
    runs = [
        lambda host=host: run_paramd("credentials", tmp_path, "--hosts", host) for host in hosts
    ]
    assert [done.returncode for done in together(*runs)] == [0] * 4
    assert ", ".join(hosts) in run_paramd("credentials", tmp_path).stdout


def test_a_shard_writes_the_folder_only_if_it_is_given_hosts(tmp_path):
    folder = tmp_path / "credentials"
    with reserved_address() as own:
        flags = ["--listen", own, "--credentials", folder]
        assert "`paramd credentials DIR` makes one" in run_paramd("serve", *flags).stderr
        assert "needs --credentials" in run_paramd("serve", *flags[:2], "--hosts=a.test").stderr
        seen = []
        for _ in range(2):
            with serving(*flags, "--hosts=a.test"):
                eventually(lambda: run_paramd("health", *flags[:2]).returncode == 0)
                assert answers_as(own, "a.test", folder / "worker")
            seen.append(contents(folder))
        assert seen[0] == seen[1]
        assert "tls.crt" in run_paramd("serve", *flags[:3], folder / "worker").stderr
