"""Addresses, torchrun, forks and restarts."""

import collections
import os
import pickle
import subprocess
import sys

import pytest
import torch
from support.common import run_paramd
from support.torch_models import assert_models_match, images, loss_of, normed, seeded, small, train

import paramd
import paramd.torch
from paramd._adapter import torchrun as torchrun_state

RANKS_PROGRAM = """
import os, time, torch, paramd.torch
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = paramd.torch.SGD([weight], lr=1, if_exists="replace")
weight.grad = torch.tensor([1.0 + 2 * optimizer.job.rank])
optimizer.step()
time.sleep(optimizer.job.rank)  # The server's owner is done first.
os.write(1, f"{weight.item()} {optimizer.job.step}\\n".encode())
"""
FAILING_PROGRAM = """
import time, torch, paramd.torch
with paramd.torch.SGD([torch.nn.Parameter(torch.zeros(1))], {options}) as optimizer:
    if optimizer.job.rank == 0:
        {failure}
    time.sleep(300)  # As in a collective that waits for rank 0.
"""
SPAWNED_PROGRAM = """
import os, sys, time, torch, paramd.torch
address, job, store = sys.argv[1:]

def work(rank):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    named = {"address": address, "job": job, "if_exists": "replace"}
    for options in (named, {"address": address}, {"address": address}, {}):
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = paramd.torch.SGD([weight], lr=1, **options)
        weight.grad = torch.tensor([1.0 + 2 * rank])
        optimizer.step()
        time.sleep(0 if options else rank / 2)  # The server's owner is done first.
        os.write(1, f"{weight.item()} {optimizer.job.step}\\n".encode())
    torch.distributed.destroy_process_group()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_the_address_and_rank_come_from_the_environment(place, monkeypatch):
    for key, value in {"PARAMD_ADDRESS": place["address"], "RANK": "2", "WORLD_SIZE": "3"}.items():
        monkeypatch.setenv(key, value)
    job = paramd.torch.SGD(small(), job=place["job"]).job
    mode = paramd.connect().describe_job(place["job"]).config["mode"]
    assert (job.rank, mode["type"], mode["workers"]) == (2, "sync", 3)
    monkeypatch.delenv("PARAMD_ADDRESS")
    with pytest.raises(paramd.FailedPreconditionError, match="a server in common"):
        paramd.torch.SGD(small())


def test_without_an_address_it_starts_a_server_and_says_so(caplog):
    model = seeded(small)
    with paramd.torch.Adan(model.named_parameters()) as optimizer:
        train(model, optimizer, 2)
        assert f"local server was started at {optimizer.client.address}" in caplog.text
    with pytest.raises(paramd.Error):
        paramd.connect(optimizer.client.address, timeout=0.2)


def test_a_timeout_bounds_a_step_and_an_error_does_not_wait_in_close(caplog):
    with paramd.LocalCluster() as cluster:
        hasty = [
            paramd.torch.SGD(small(), address=address, job="a", timeout=0.5)
            for address in (cluster, paramd.connect(cluster.address))
        ]
        patient = paramd.torch.SGD(torch.nn.Embedding(4, 2, sparse=True), address=cluster, job="b")
        cluster.kill()
        for optimizer in hasty:
            with pytest.raises(paramd.UnavailableError, match="retried for 500ms"):
                optimizer.step()
        with pytest.raises(KeyboardInterrupt), patient:
            raise KeyboardInterrupt
    assert "may lack other workers' updates" in caplog.text


def test_a_credentials_folder_reaches_a_server_and_is_not_used_for_a_local_one(
    tmp_path, monkeypatch
):
    folder = tmp_path / "credentials"
    assert run_paramd("credentials", folder, "--hosts", "127.0.0.1").returncode == 0
    with paramd.LocalCluster(flags=[f"--credentials={folder}"]) as cluster:
        with pytest.raises(paramd.UnauthenticatedError):
            paramd.torch.SGD(small(), address=cluster)
        with paramd.torch.SGD(small(), address=cluster, credentials=folder) as optimizer:
            assert pickle.loads(pickle.dumps(optimizer.client)).list_jobs() == [optimizer.job.name]
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(folder))
    with paramd.torch.SGD(small()) as optimizer:
        assert optimizer.job.created


def test_a_lone_worker_joins_its_job_with_or_without_torchrun(place, monkeypatch):
    for name, made_by_torchrun in [("a", True), ("b", False)]:
        for is_torchrun in (made_by_torchrun, not made_by_torchrun):
            with monkeypatch.context() as environment:
                if is_torchrun:
                    environment.setenv("TORCHELASTIC_RESTART_COUNT", "0")
                with paramd.torch.SGD(small(), **place | {"job": place["job"] + name}) as optimizer:
                    assert optimizer.job.created == (is_torchrun == made_by_torchrun)


def test_a_sweep_replaces_its_job_in_each_round_but_not_again_in_a_restart(
    place, monkeypatch, tmp_path
):
    def sweep(rounds):
        """Says which rounds created the job."""
        monkeypatch.setattr(torchrun_state, "_create_calls", collections.Counter())
        options = place | {"if_exists": "replace"}
        return [paramd.torch.SGD(small(), **options).job.created for _ in range(rounds)]

    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "agent/attempt_0/0/error.json"))
    assert sweep(2) == [True, True]
    assert sweep(3) == [False, False, True]
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "")
    with pytest.raises(paramd.InvalidArgumentError, match="keeps no log folder"):
        sweep(1)


def test_a_restart_does_not_join_a_job_that_its_launch_was_refused(place, monkeypatch, tmp_path):
    paramd.torch.SGD(small(), **place).close()
    for attempt in range(2):
        error_file = tmp_path / f"agent/attempt_{attempt}/0/error.json"
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(error_file))
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(attempt))
        monkeypatch.setattr(torchrun_state, "_create_calls", collections.Counter())
        with pytest.raises(paramd.AlreadyExistsError):
            paramd.torch.SGD(small(), if_exists="error", **place)


def torchrun(program, tmp_path):
    (tmp_path / "train.py").write_text(program)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", tmp_path / "train.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def test_torchruns_ranks_share_one_local_server(tmp_path):
    done = torchrun(RANKS_PROGRAM, tmp_path)
    assert done.stdout.splitlines() == ["-2.0 1"] * 2, done.stderr
    assert done.stderr.count("local server was started") == 1


@pytest.mark.parametrize(
    ("failure", "options", "said"),
    [("raise OSError('disk full')", "", "disk full"), ("exit(1)", "step_timeout=1", "exitcode")],
)
def test_a_failure_of_the_rank_with_the_server_ends_the_launch(tmp_path, failure, options, said):
    done = torchrun(FAILING_PROGRAM.format(failure=failure, options=options), tmp_path)
    assert done.returncode == 1
    assert said in done.stderr


def test_ranks_of_a_process_group_train_together_without_torchrun(place, tmp_path):
    command = [sys.executable, "-c", SPAWNED_PROGRAM, place["address"], place["job"]]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    said = subprocess.check_output([*command, tmp_path / "store"], env=variables, timeout=200)
    assert said.splitlines() == [b"-2.0 1"] * 8


class UsesTheClient(torch.utils.data.Dataset):
    def __init__(self, uses):
        self.uses = uses

    def __len__(self):
        return len(self.uses)

    def __getitem__(self, index):
        try:
            self.uses[index]()
        except paramd.FailedPreconditionError as error:
            return str(error)
        return "it worked"


def forked_loader(dataset):
    return torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )


def test_a_loader_with_forked_workers_runs_beside_the_client(place):
    local, remote = seeded(small), seeded(small)
    optimizer = paramd.torch.AdamW(remote, **place)
    loader = forked_loader([images(step) for step in range(4)])
    for _ in range(3):
        train(remote, optimizer, loader, loss_of)
    train(local, torch.optim.AdamW(local.parameters()), [0, 1, 2, 3] * 3)
    assert_models_match(remote, local)


def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone():
    table, ids = paramd.torch.Embedding(None, 2), torch.tensor([1])
    optimizer = paramd.torch.SGD(table)
    paramd.torch.prefetch({table: ids})
    uses = [
        lambda: table(ids),
        lambda: (paramd.torch.prefetch({table: ids}), table(ids)),
        optimizer.step,
        lambda: next(optimizer.job.scan_rows("table")),
        lambda: paramd.connect(optimizer.client.address),
        lambda: (optimizer.close(), optimizer.job.close(), optimizer.job.step),
    ]
    assert ["was forked" in text for text in forked_loader(UsesTheClient(uses))] == [True] * 6
    train(table, optimizer, 1, lambda table, step: table(ids).sum())
    assert optimizer.last_result.applied


def test_a_script_that_is_run_again_resumes_exactly(stored):
    local = seeded(normed)
    train(local, torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.9), 8)
    for shards, steps in [(2, range(4)), (3, range(4, 8))]:
        cluster, _ = stored(shards)
        model, place = seeded(normed, steps[0]), {"address": cluster, "job": "again"}
        with cluster, paramd.torch.SGD(model, lr=0.1, momentum=0.9, **place) as optimizer:
            assert optimizer.job.step == steps[0]
            train(model, optimizer, steps)
    assert_models_match(model, local)


def test_settings_and_buffers_that_a_recovery_undid_are_sent_again(stored):
    cluster, _ = stored(1)
    model = seeded(small)
    model.register_buffer("note", torch.zeros(1))
    optimizer = paramd.torch.AdamW(model, address=cluster)
    optimizer.job.checkpoint()
    optimizer.param_groups[0]["weight_decay"] = 0.5
    model.note += 1
    train(model, optimizer, 2)
    cluster.restart()
    train(model, optimizer, 2)
    assert optimizer.job.describe().config["optimizer"]["weight_decay"] == 0.5
    assert optimizer.job.pull()["note"].tolist() == model.note.tolist()
