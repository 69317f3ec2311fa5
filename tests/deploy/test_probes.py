"""The probes of the image and the chart, in pods with either version of IP."""

import contextlib

import pytest
from support.common import eventually, run_paramd, serving
from support.own_network import HOST, HOST_V6, in_own_network, ip
from support.web import Site


@in_own_network
@pytest.mark.parametrize("host", [HOST, HOST_V6], ids=["IPv4", "IPv6"])
def test_the_probes_answer_in_a_pod_with_one_version_of_ip(host):
    def is_ready():
        with contextlib.suppress(ConnectionError):
            return Site(f"{host}:7071").get("/readyz").status == 200

    other_version = ["127.0.0.1/8", f"{HOST}/32"]
    if host == HOST:
        other_version = ["::1/128", f"{HOST_V6.strip('[]')}/128"]
    ip(*(f"address delete {address} dev lo" for address in other_version))
    for wildcard in ("0.0.0.0", "[::]"):
        listen = f"--listen={wildcard}:7070"
        with serving(listen, f"--http-listen={wildcard}:7071", "--insecure"):
            eventually(is_ready)
            assert Site(f"{host}:7071").get("/healthz").status == 200
            assert run_paramd("health", listen).stdout == "ok\n"
            assert "no jobs" in run_paramd("status", f"--address={host}:7070").stdout
        assert run_paramd("health", listen).returncode == 1
