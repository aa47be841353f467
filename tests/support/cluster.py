"""A real Ray cluster on this machine, with authentication on, and a way to run a test where no other host exists.

The driver and each node get a network namespace of their own, joined by a bridge, and the nodes cannot see the test's
folder. That needs root, so a test of a cluster has the mark `needs_namespaces`, and begins with `rerun_isolated`.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from support.lab import until

RAY = str(Path(sys.executable).with_name("ray"))
HUB = "10.77.0.1"
_IMPATIENT = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_timeout_ms": 3000}
_IMPATIENT["health_check_failure_threshold"] = 3
# With a process namespace, nothing that a test starts can outlive it.
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


@cache
def can_isolate():
    with suppress(OSError):
        return subprocess.run([*_UNSHARE, "ip", "link"], capture_output=True).returncode == 0
    return False


needs_namespaces = pytest.mark.skipif(not can_isolate(), reason="needs root and iproute2, to make network namespaces")


def rerun_isolated(request):
    """Run the calling test again in namespaces of its own. False means that this is that run, or none is possible."""
    if os.environ.get("TEST_IS_ISOLATED") or not can_isolate():
        return False
    test = f"{request.node.parent.nodeid}::{request.node.name}"  # `nodeid` may end in the name of its group
    inner = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", test]
    # The shell stays as the first process, and collects the orphans.
    command = [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *inner]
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


def add_hub():
    """Make the bridge that joins the hosts. It leads nowhere else."""
    for step in ("link add hub type bridge", f"addr add {HUB}/24 dev hub", "link set hub up"):
        ip(step)


def start_host(name, number, command, log, hidden=None, has_gateway=True, **options):
    """Run a command on a host of its own, at 10.77.0.NUMBER. Its `wire` is the link to the hub."""
    hide = f"mount -t tmpfs none {hidden} && " if hidden else ""
    script = f'{hide}hostname {name} && echo apart && read go && exec "$@"'
    process = start_logged(["unshare", "--net", "--mount", "--uts", "sh", "-c", script, "sh", *command], log, **options)
    until(lambda: "apart" in log.read_text())
    process.wire = f"wire{number}"
    ip(f"link add {process.wire} type veth peer name eth0 netns {process.pid}")
    ip(f"link set {process.wire} master hub up")
    for step in ("link set lo up", f"addr add 10.77.0.{number}/24 dev eth0", "link set eth0 up"):
        ip(step, within=process.pid)
    if has_gateway:
        ip("route add default dev eth0", within=process.pid)
    process.stdin.write(b"\n")
    return process


def start_logged(command, log, **options):
    with log.open("w") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, bufsize=0, cwd="/", **streams, **options)
    process.log = log
    return process


class Cluster:
    """The head runs beside the driver and has no CPUs. `add_node` brings the nodes that work.

    Commands need `environment`, which has the token. `autoscaling` is a `support.autoscaling.Autoscaling`.
    """

    def __init__(self, hidden, dashboard=False, autoscaling=None):
        assert os.environ.get("TEST_IS_ISOLATED"), "this would change the machine's network"
        self.host = HUB
        self.nodes = []
        self._hidden, self._dashboard, self._autoscaling = hidden, dashboard, autoscaling

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        self.home = Path(self._scratch.name)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(self.home),
            "RAY_worker_niceness": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        }
        add_hub()
        # Ray finds its own address by asking for the route to a public one. This route ends at the bridge.
        ip("route add default dev hub")
        port, self.dashboard_port = _free_port(), _free_port()
        self.address = f"{self.host}:{port}"
        options = [f"--port={port}", f"--temp-dir={self.home}", f"--system-config={json.dumps(_IMPATIENT)}"]
        options += [f"--include-dashboard={self._dashboard}", f"--dashboard-port={self.dashboard_port}"]
        environment = os.environ | self.environment
        if self._autoscaling:
            options.append(f"--autoscaling-config={self._autoscaling.write_config(self.home, self.address)}")
            environment |= self._autoscaling.environment()
        command = _ray_start(self.host, "--head", "--num-cpus=0", *options)
        self._head = start_logged(command, self.home / "head.log", env=environment)
        self._await(self._head)
        return self

    def add_node(self, *options, environment=None):
        number = len(self.nodes) + 2
        ports = [f"--min-worker-port={20000 + 200 * number}", f"--max-worker-port={20199 + 200 * number}"]
        command = _ray_start(f"10.77.0.{number}", f"--address={self.address}", "--num-cpus=1", *ports, *options)
        log, environment = self.home / f"node{number}.log", os.environ | self.environment | (environment or {})
        node = start_host(f"node{number}", number, command, log, self._hidden, env=environment)
        self.nodes.append(node)
        self._await(node)
        return node

    def _await(self, process):
        until(lambda: "Ray runtime started" in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()

    def __exit__(self, *_):
        for process in [*self.nodes, self._head]:
            if process.poll() is None:
                end_tree(process.pid)
                process.wait()
        self._scratch.cleanup()


def _ray_start(host, *options):
    common = ["--block", f"--node-ip-address={host}", "--object-store-memory=100000000", "--disable-usage-stats"]
    return [RAY, "start", *common, *options]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
