"""The chart and the Compose file at work. scripts/check-cluster runs it."""

import base64
import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import textwrap
import urllib.error
from pathlib import Path

import pytest
from support.common import ROOT, eventually

from deploy.container import Container, Image, make_volume
from deploy.control_plane import ControlPlane
from deploy.network import Network
from deploy.node import Node
from deploy.progress import WORKER, await_steps, finish, longest_pause

CHART = ROOT / "deploy/helm/paramd"
EXAMPLE = "/opt/paramd/examples/digits/train.py"
SHARDS = "app.kubernetes.io/instance=paramd,app.kubernetes.io/component=shard"

pytestmark = pytest.mark.timeout(900)


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        checkout = Image.of_checkout(folder / "checkout")
        images = dict.fromkeys(["checkout", "paramd", "paramd-worker"], checkout)
        if os.environ.get("USE_BUILT_IMAGES"):
            images["paramd"] = Image.built("paramd:cpu", stack)
            images["paramd-worker"] = Image.built("paramd:worker", stack)
        network = stack.enter_context(contextlib.closing(Network(folder)))
        api = ControlPlane(folder, stack)
        patch.setenv("KUBECONFIG", str(api.kubeconfig))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        patch.setenv("NODE_FOLDER", str(folder))
        patch.setenv("REAL_KUBECTL", shutil.which("kubectl"))
        patch.setenv("PATH", str(Path(__file__).parent / "bin"), prepend=":")
        yield stack.enter_context(contextlib.closing(Node(api, network, images, folder)))


class Release:
    """A release named paramd, in a namespace that admits only restricted pods."""

    def __init__(self, node, namespace):
        self.node, self.namespace = node, namespace
        self.address = f"paramd-0.paramd.{namespace}.svc.cluster.local:7070"
        self.kubectl = functools.partial(run, "kubectl", "--namespace", namespace)
        self.helm = functools.partial(run, "helm", "--namespace", namespace)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        node.api.ask("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})

    def install(self, *options):
        self.helm("install", "paramd", CHART, *options)
        self.await_ready()

    def upgrade(self, settings):
        self.helm("upgrade", "paramd", CHART, "--reuse-values", "--set", settings)

    def await_ready(self):
        def is_ready():
            path = f"/apis/apps/v1/namespaces/{self.namespace}/statefulsets/paramd"
            found = self.node.api.ask(path)
            pods = self.node.api.ask(f"/api/v1/namespaces/{self.namespace}/pods")["items"]
            staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            conditions = [one for pod in staying for one in pod["status"].get("conditions", [])]
            ready = sum((one["type"], one["status"]) == ("Ready", "True") for one in conditions)
            return ready == found["spec"]["replicas"]

        eventually(is_ready, 120)

    def pod(self, name):
        return self.node.pods(self.namespace, name)[-1]

    def credentials(self):
        """What a worker needs, by the names of the files."""
        files = {}
        for name, key in [("paramd", "token"), ("paramd-tls", "ca.crt")]:
            secret = self.node.api.ask(f"/api/v1/namespaces/{self.namespace}/secrets/{name}")
            files[key] = base64.b64decode(secret["data"][key])
        return files

    def status(self):
        return json.loads(self.kubectl("exec", "paramd-0", "--", "paramd", "status", "--json"))

    def python(self, *arguments, environment=(), routed=True, read_only=()):
        own = self.node.folder / self.namespace / f"python-{secrets.token_hex(4)}"
        for name, content in self.credentials().items():
            (make_volume(own) / name).write_bytes(content)
        access = {"PARAMD_ADDRESS": self.address, "PARAMD_CREDENTIALS": "/credentials"}
        return Container(
            self.node.images["checkout"],
            self.node.network.add_host(routed),
            ["python", *map(str, arguments)],
            log=own.with_suffix(".log"),
            environment=access | dict(environment),
            read_only={"/credentials": own} | dict(read_only),
        )

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.node.api.ask(f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction", eviction)

    def reshard(self, shards):
        script = ROOT / "deploy/reshard.py"
        run(sys.executable, script, "paramd", str(shards), "-n", self.namespace, "--timeout=120")
        assert len(self.status()["shards"]) == shards


@pytest.fixture
def release(node, request):
    release = Release(node, getattr(request, "param", f"test-{secrets.token_hex(3)}"))
    yield release
    release.helm("uninstall", "paramd", "--ignore-not-found")


def documented(beginning):
    """The block of commands in the manual that begins so."""
    blocks = re.findall(r"(?:^    .*\n)+", (ROOT / "docs/deployment.md").read_text(), re.MULTILINE)
    [block] = [block for block in blocks if block.lstrip().startswith(beginning)]
    return textwrap.dedent(block)


@pytest.mark.parametrize("values", ["", "all-options.yaml"])
def test_the_api_server_accepts_the_chart(release, values):
    options = ["--values", Path(__file__).with_name(values)] if values else []
    # ServiceMonitor is not Kubernetes' own.
    options += ["--set", "serviceMonitor.enabled=false"]
    manifests = release.helm("template", "a" * 53, CHART, *options)
    applying = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-"]
    assert "statefulset.apps/" in release.kubectl(*applying, input=manifests)


def test_training_outlasts_shards_that_return_under_new_addresses(release):
    release.install("--set", "shards=4")
    worker = release.python(WORKER, "j", 600)
    for name in ["paramd-1", "paramd-0"]:
        await_steps(worker, 10)
        release.await_ready()
        old = release.pod(name)
        release.kubectl("wait", "pdb/paramd", "--for=jsonpath={.status.disruptionsAllowed}=1")
        release.evict(name)
        eventually(lambda: release.pod(name) is not old, 60)  # noqa: B023
        assert old.exit_statuses == [0]
        assert release.pod(name).host.address != old.host.address
    await_steps(worker, 10)

    credentials = release.credentials()
    release.upgrade("logFormat=json")
    release.kubectl("delete", "pod", "--selector", SHARDS, "--wait=false")
    finish(worker)
    print(f"\nThe longest pause was {longest_pause(worker):.1f} s")
    assert release.credentials() == credentials
    assert json.loads(release.pod("paramd-2").container.log.read_text().splitlines()[-1])


def test_credentials_outlast_a_release_and_a_change_of_its_domain(release):
    release.install("--set", "persistence.size=1Gi")
    credentials = release.credentials()
    finish(release.python(WORKER, "j", 5))
    release.helm("upgrade", "paramd", CHART, "--set", "clusterDomain=elsewhere.test")
    assert release.credentials() == credentials
    release.helm("uninstall", "paramd")
    eventually(lambda: not release.kubectl("get", "pods", "--output=name"), 60)
    release.install()
    assert release.credentials() == credentials
    assert "resumed 5\n" in finish(release.python(WORKER, "j", 6))


def test_a_second_rendering_cannot_replace_the_credentials(release):
    def apply(settings):
        manifests = release.helm("template", "paramd", CHART, "--set", settings)
        release.kubectl("apply", "-f-", input=manifests)

    apply("shards=1")
    credentials = release.credentials()
    with pytest.raises(AssertionError, match="immutable"):
        apply("shards=1,logFormat=json")
    assert release.credentials() == credentials
    release.kubectl("delete", "statefulset", "paramd")


def test_a_budget_of_0_refuses_evictions(release):
    release.install("--set", "podDisruptionBudget.maxUnavailable=0")
    release.kubectl("wait", "pdb/paramd", "--for=jsonpath={.status.currentHealthy}=2")
    with pytest.raises(urllib.error.HTTPError, match="429"):
        release.evict("paramd-1")


def test_a_worker_needs_only_forwarded_ports(release):
    release.install()
    network = release.node.network
    forwarded = [network.forward(release.pod(f"paramd-{shard}").host, 7070) for shard in (1, 0)]
    name = {"PARAMD_TLS_SERVER_NAME": release.address.split(":")[0]}
    through_all = name | {"PARAMD_ADDRESS": ",".join(forwarded)}
    finish(release.python(WORKER, "j", 20, environment=through_all, routed=False))

    pulling = "import paramd; paramd.connect(timeout=2).open_job('j').pull()"
    through_one = name | {"PARAMD_ADDRESS": forwarded[1]}
    stranded = release.python("-c", pulling, environment=through_one, routed=False)
    assert stranded.wait(60) == 1
    assert "shard 1 (paramd-1.paramd." in stranded.log.read_text()


def test_resharding_again_and_again_loses_nothing(release):
    release.install()
    credentials = release.credentials()
    finish(release.python(WORKER, "j", 10))
    finish(release.python(WORKER, "deleted", 1))
    logged = "import paramd; job = paramd.connect().open_job('logged', optimizer={'lr': 1}"
    logged += "); job.advance_to(job.step + 7)"
    finish(release.python("-c", logged))
    release.kubectl("exec", "paramd-0", "--", "paramd", "checkpoint", "j", "--tag", "ten")
    with pytest.raises(AssertionError, match="has 2 shards, not 3; to change that use"):
        release.upgrade("shards=3")

    # The third volume lies idle in between, and returns with what is stale by then.
    for step, shards in [(10, 3), (20, 1), (30, 4), (40, 2)]:
        release.reshard(shards)
        assert f"resumed {step}\n" in finish(release.python(WORKER, "j", step + 10))
        finish(release.python("-c", logged))
        if step == 20:
            release.kubectl("exec", "paramd-0", "--", "paramd", "delete", "deleted")
    assert {job["name"]: job["step"] for job in release.status()["jobs"]} == {"j": 50, "logged": 35}
    assert release.credentials() == credentials
    tagged = "import paramd; w = paramd.connect().open_checkpoint('j', 'ten').pull()['w']"
    finish(release.python("-c", f"{tagged}; assert (w == 10).all()"))


@pytest.mark.parametrize("release", ["training"], indirect=True)
def test_the_manual_brings_mutual_tls_to_a_cluster_on_which_the_example_job_trains(
    release, tmp_path
):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    for beginning in ["helm install", "openssl req -x509", "helm upgrade"]:
        run("bash", "-ec", documented(beginning), cwd=tmp_path)
    release.await_ready()
    release.upgrade(f"worker.enabled=true,worker.script={{{EXAMPLE},--steps=1000}}")
    workers = functools.partial(release.node.pods, "training", "paramd-worker")
    eventually(lambda: len(workers()) == 2 and all(pod.container for pod in workers()), 60)
    [first] = [pod for pod in workers() if "-0-" in pod.name]
    eventually(lambda: "step  100" in first.container.log.read_text() or first.exit_statuses, 300)
    release.evict(first.name)
    release.kubectl("wait", "job", "--all", "--for=condition=Complete", "--timeout=400s")
    assert [pod.exit_statuses for pod in workers() if pod is not first] == [[0], [0]]
    assert float(re.search(r"accuracy (\S+)", workers()[-1].container.log.read_text())[1]) > 0.9
    [job] = release.status()["jobs"]
    assert (job["step"], job["config"]["mode"]["workers"]) == (1000, 2)

    forwarded = [
        release.node.network.forward(release.pod(f"paramd-{shard}").host, 7070) for shard in (0, 1)
    ]
    keys = make_volume(tmp_path / "keys")
    for name in ["ca.crt", "paramd-worker.crt", "paramd-worker.key"]:
        (keys / name).write_bytes((tmp_path / name).read_bytes())
    outside = {
        "PARAMD_ADDRESS": ",".join(forwarded),
        "PARAMD_TLS_CA": "/keys/ca.crt",
        "PARAMD_TLS_SERVER_NAME": release.address.split(":")[0],
    }
    identity = {"PARAMD_TLS_CERT": "/keys/paramd-worker.crt"}
    identity["PARAMD_TLS_KEY"] = "/keys/paramd-worker.key"
    start = functools.partial(release.python, routed=False, read_only={"/keys": keys})
    finish(start(WORKER, "j", 5, environment=outside | identity))
    connecting = "import paramd; paramd.connect(timeout=2)"
    assert start("-c", connecting, environment=outside).wait(60) == 1


def test_the_services_of_the_compose_file_train_and_keep_their_credentials(node, tmp_path):
    reading = ["docker-compose", "-f", ROOT / "deploy/compose.yaml", "config", "--format=json"]
    services = json.loads(run(*reading, env=os.environ | {"PARAMD_TIMEOUT": "90"}))["services"]
    assert services["worker-0"]["environment"]["PARAMD_TIMEOUT"] == "90"
    services = json.loads(run(*reading))["services"]
    hosts = {name: node.network.add_host() for name in services}
    node.more_names = {name: host.address for name, host in hosts.items()}
    running = {}

    def start(name):
        service = services[name]
        for other, needed in service.get("depends_on", {}).items():
            if needed["condition"] == "service_healthy":
                eventually(lambda: not running[other].run("paramd", "health").returncode, 60)  # noqa: B023
            else:
                finish(running[other])
        mounts = {False: {}, True: {}}
        for volume in service["volumes"]:
            folder = make_volume(tmp_path / volume["source"])
            mounts[volume.get("read_only", False)][volume["target"]] = folder
        is_worker = service["build"]["target"] == "worker"
        variables = service.get("environment", {})
        running[name] = Container(
            node.images["paramd-worker" if is_worker else "paramd"],
            hosts[name],
            ["paramd"] * (not is_worker) + (service.get("command") or ["serve"]),
            log=tmp_path / f"{name}.log",
            environment={key: value for key, value in variables.items() if value is not None},
            volumes=mounts[False],
            read_only=mounts[True],
            temporary=service.get("tmpfs", []),
        )

    def followed_steps():
        status = json.loads(running["follower"].run("paramd", "status", "--json").stdout)
        return [job["step"] for job in status["jobs"]]

    handed_out = []
    for _ in range(2):
        for name in services:
            start(name)
        finish(running["worker-0"])
        finish(running["worker-1"])
        status = json.loads(running["shard-0"].run("paramd", "status", "--json").stdout)
        config = status["jobs"][0]["config"]
        assert (len(status["shards"]), config["mode"]["workers"]) == (2, 2)
        assert config["durability"] == "log"
        trained = [job["step"] for job in status["jobs"]]
        eventually(lambda: followed_steps() == trained)  # noqa: B023
        assert [running[name].stop(150) for name in ["follower", "shard-1", "shard-0"]] == [0] * 3
        files = (tmp_path / "worker-credentials").iterdir()
        handed_out.append({path.name: path.read_text() for path in files})
    assert handed_out[0] == handed_out[1]
    assert set(handed_out[0]) == {"ca.crt", "token"}
    assert "serves TLS" in running["shard-1"].log.read_text()
