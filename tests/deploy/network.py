"""Hosts in network namespaces, behind a router and a name server in this one."""

import itertools
import os
import signal
import socket
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

ROUTER = "10.77.0.1"


def ip(*commands, namespace=None):
    scope = ["-netns", namespace] if namespace else []
    subprocess.run(["ip", *scope, "-batch", "-"], input="\n".join(commands), text=True, check=True)


@dataclass
class Host:
    namespace: str
    address: str

    def remove(self):
        ip(f"link delete {self.namespace}", f"netns delete {self.namespace}")


class Network:
    def __init__(self, folder):
        interfaces = [name for _, name in socket.if_nameindex()]
        is_isolated = "eth0" not in interfaces and Path("/etc/resolv.conf").is_char_device()
        assert is_isolated, "run this under tests/deploy/isolated"
        # As in most clouds, an address that has gone answers nothing, not even with an error.
        ip(f"address add {ROUTER}/32 dev lo", "route add blackhole 10.77.0.0/16")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self._numbers = itertools.count(2)
        self._lock = threading.Lock()
        self._names = folder / "names"
        self._names.write_text("")
        pid_file = folder / "dnsmasq.pid"
        serving = ["--conf-file=/dev/null", f"--pid-file={pid_file}", "--user=root"]
        only_ours = ["--no-resolv", "--no-hosts", "--address=/#/", f"--addn-hosts={self._names}"]
        # It returns once it serves.
        subprocess.run(["dnsmasq", *serving, *only_ours], check=True)
        self._name_server = int(pid_file.read_text())
        self._forwarders = []

    def add_host(self, routed=True):
        """One that is not routed reaches only the router."""
        number = next(self._numbers)
        name, address = f"host{number}", f"10.77.{number // 256}.{number % 256}"
        ip(
            f"netns add {name}",
            f"link add {name} type veth peer name eth0 netns {name}",
            f"link set {name} up",
            f"route add {address}/32 dev {name} src {ROUTER}",
        )
        ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {address}/32 dev eth0",
            f"route add {ROUTER}/32 dev eth0",
            *[f"route add default via {ROUTER}"] * routed,
            namespace=name,
        )
        return Host(name, address)

    def publish(self, addresses):
        """Makes these the only names that resolve."""
        text = "".join(f"{address} {name}\n" for name, address in sorted(addresses.items()))
        with self._lock:
            if text != self._names.read_text():
                self._names.write_text(text)
                os.kill(self._name_server, signal.SIGHUP)

    def forward(self, host, port):
        """Returns an address on the router that leads to the host's port."""
        near = 20000 + next(self._numbers)
        ends = [
            f"TCP-LISTEN:{near},bind={ROUTER},fork,nodelay",
            f"TCP:{host.address}:{port},nodelay",
        ]
        self._forwarders.append(subprocess.Popen(["socat", *ends]))
        return f"{ROUTER}:{near}"

    def close(self):
        os.kill(self._name_server, signal.SIGTERM)
        for process in self._forwarders:
            process.terminate()
            process.wait()
