"""A real Ray cluster on this machine, and a way to run a test where nothing but loopback can be reached.

As root, the driver and each node get a network namespace of their own, joined by a bridge, and the nodes cannot see
the test's folder. Otherwise all share loopback.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from support.lab import until

RAY = str(Path(sys.executable).with_name("ray"))
_IMPATIENT = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_timeout_ms": 3000}
_IMPATIENT["health_check_failure_threshold"] = 3


def can_isolate():
    with suppress(OSError):
        return subprocess.run(["unshare", "--net", "--mount", "ip", "link"], capture_output=True).returncode == 0
    return False


def rerun_isolated(request):
    """Run the calling test again in a new network namespace. False means that this is that run, or none is possible."""
    if os.environ.get("TEST_IS_ISOLATED") or not can_isolate():
        return False
    test = f"{request.node.parent.nodeid}::{request.node.name}"  # `nodeid` may end in the name of its group
    inner = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", test]
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *inner]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    done = subprocess.run(
        command,
        env=environment | {"TEST_IS_ISOLATED": "1"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
    return True


def ip(arguments, within=None):
    subprocess.run(
        [*(["nsenter", f"--net=/proc/{within}/ns/net"] if within else []), "ip", *arguments.split()], check=True
    )


def end_tree(pid):
    with suppress(psutil.NoSuchProcess):
        for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Cluster:
    """The head runs beside the driver and has no CPUs. `add_node` brings the nodes that work."""

    def __init__(self, hidden, dashboard=False):
        self.is_isolated = bool(os.environ.get("TEST_IS_ISOLATED"))
        self.host = "10.77.0.1" if self.is_isolated else "127.0.0.1"
        self.nodes = []
        self._hidden, self._dashboard = hidden, dashboard

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        self.home = Path(self._scratch.name)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(self.home),
            "RAY_worker_niceness": "0",
            "RAY_AUTH_MODE": "disabled",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        } | ({} if self.is_isolated else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        if self.is_isolated:
            for step in ("link add hub type bridge", f"addr add {self.host}/24 dev hub", "link set hub up"):
                ip(step)
            # Ray finds its own address by asking for the route to a public one. This route ends at the bridge.
            ip("route add default dev hub")
        port, self.dashboard_port = _free_port(), _free_port()
        self.address = f"{self.host}:{port}"
        options = [f"--port={port}", f"--temp-dir={self.home}", f"--system-config={json.dumps(_IMPATIENT)}"]
        options += [f"--include-dashboard={self._dashboard}", f"--dashboard-port={self.dashboard_port}"]
        self._head = self._start([], "head", self.host, "--head", "--num-cpus=0", *options)
        self._await(self._head)
        return self

    def add_node(self, *options, environment=None):
        number = len(self.nodes) + 2
        host, prefix = self.host, []
        if self.is_isolated:
            host = f"10.77.0.{number}"
            script = (
                f'mount -t tmpfs none {self._hidden} && hostname node{number} && echo apart && read go && exec "$@"'
            )
            prefix = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script, "sh"]
        ports = [f"--min-worker-port={20000 + 200 * number}", f"--max-worker-port={20199 + 200 * number}"]
        options = [f"--address={self.address}", "--num-cpus=1", *ports, *options]
        self.nodes.append(node := self._start(prefix, f"node{number}", host, *options, environment=environment))
        if self.is_isolated:
            until(lambda: "apart" in node.log.read_text())
            ip(f"link add wire{number} type veth peer name eth0 netns {node.pid}")
            ip(f"link set wire{number} master hub up")
            for step in (
                "link set lo up",
                f"addr add {host}/24 dev eth0",
                "link set eth0 up",
                "route add default dev eth0",
            ):
                ip(step, within=node.pid)
            node.stdin.write(b"\n")
        node.wire = f"wire{number}"
        self._await(node)
        return node

    def _start(self, prefix, name, host, *options, environment=None):
        common = ["--block", f"--node-ip-address={host}", "--object-store-memory=100000000", "--disable-usage-stats"]
        with (log := self.home / f"{name}.log").open("w") as output:
            process = subprocess.Popen(
                [*prefix, RAY, "start", *common, *options],
                bufsize=0,
                cwd="/",
                env=os.environ | self.environment | (environment or {}),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        process.log = log
        return process

    def _await(self, process):
        until(lambda: "Ray runtime started" in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()

    def __exit__(self, *_):
        for process in [*self.nodes, self._head]:
            if process.poll() is None:
                end_tree(process.pid)
                process.wait()
        self._scratch.cleanup()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
