"""Connects to a Ray cluster, or starts one: a private one on loopback, or one on the nodes of a Slurm job."""

import logging
import math
import os
import platform
import secrets
import shutil
import signal
import site
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from episweep.errors import ConfigError, Stopped
from episweep.runtime.ray import processes, slurm
from episweep.sweep.schema import Engine
from episweep.worker.termination import get_handler, set_handler

# Without the second, Ray uploads the working folder under `uv run`, `.env` included.
# Without the third, its autoscaler writes to standard output, which is for results.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_SCHEDULER_EVENTS": "0"}
# Ray reads this when it is imported, on Linux too. Else it binds a routable address, found through a public one.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray lowers its workers' priority, and on a busy machine their calls would then time out.
_PROMPT = {"RAY_worker_niceness": "0"}
# Ray reads its token once in a process, so all clusters that one process starts must share it.
_TOKEN = secrets.token_hex(32)
# The nodes of a Slurm job get it through their environment, so it needs no shared disk and touches none.
_AUTHENTICATED = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
_SECONDS_TO_REACH = 10.0
# As in the marker for Ray in pyproject.toml.
_FIRST_PYTHON_WITHOUT_RAY = (3, 15)


class Connection:
    """Use it from one thread that outlives it: Ray's processes die with the thread that started them."""

    def __init__(self, engine: Engine) -> None:
        self.address = engine.address or os.environ.get("RAY_ADDRESS") or None
        self.home: str | None = None
        self.job: slurm.SlurmJob | None = None
        self._engine = engine
        self._scratch: Path | None = None
        self._is_ours = False

    @property
    def is_private(self) -> bool:
        return self._scratch is not None and not self.job

    def open(self) -> Any:
        """Gives the `ray` module. A Ray that the caller has started is used as it is."""
        require_ray()
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return sys.modules["ray"]
        self.job = slurm.SlurmJob() if self.address == slurm.ADDRESS else None
        self._is_ours = True
        try:
            with _keeping_sigterm():
                if self.job:
                    return self._start_in(self.job)
                return self._start_private() if self.address in (None, "local") else self._connect()
        except Exception as error:  # Ray raises plain ones.
            if self._scratch:
                raise Stopped(f"Ray did not start: {error} Resume, perhaps with engine=local.") from error
            remedy = "Check that the cluster runs, with the same versions of Ray and Python as here."
            said = str(error) if "get-auth-token" in str(error) else f"{error} {remedy}"  # That has Ray's own remedy.
            raise ConfigError(f"Cannot use Ray at {self.address}: {said}") from error

    def _connect(self) -> Any:
        _wait_for_head(self.address or "")
        with _environment(_QUIET):
            import ray

            ray.init(address=self.address, logging_level=logging.ERROR)
        return ray

    def _start_private(self) -> Any:
        self.home, engine = os.environ.get("HOME"), self._engine
        cpus = math.ceil((engine.workers or private_workers()) * engine.cpus) or os.cpu_count() or 1
        return self._start_head(_LOOPBACK, num_cpus=cpus, _node_ip_address="127.0.0.1")

    def _start_in(self, job: slurm.SlurmJob) -> Any:
        """The head runs no worker. This node gets a second Ray node for that, like all the others."""
        place = {"_node_ip_address": address} if (address := job.own_address()) else {}
        ray = self._start_head(_AUTHENTICATED, num_cpus=0, num_gpus=0, **place)
        job.start_nodes(ray.get_runtime_context().gcs_address, _QUIET | _PROMPT | _AUTHENTICATED)
        return ray

    def _start_head(self, environment: dict[str, str], **options: Any) -> Any:
        scratch = self._scratch = processes.scratch_folder()
        # Ray probes cloud metadata addresses unless its home holds this file.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        if "RAY_AUTH_TOKEN" not in environment:
            (token := scratch / ".ray" / "auth_token").parent.mkdir(0o700)
            token.touch(0o600)
            token.write_text(_TOKEN)
        moved = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
        with _environment(_QUIET | _PROMPT | environment | moved), processes.shielded():
            import ray

            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=processes.OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=str(scratch),
                **options,
            )
        _skip_sigterm(ray._private.worker._global_node)
        return ray

    def close(self, at_once: bool = False) -> None:
        """Left to themselves, some of Ray's processes take a minute to notice that the others are gone."""
        if self.job:
            self.job.end_nodes(wait=not at_once)
        started = processes.started_with(self._scratch) if self._scratch else ()
        if self._is_ours and "ray" in sys.modules and not at_once:
            sys.modules["ray"].shutdown()
        processes.kill_all(started)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _wait_for_head(address: str) -> None:
    """Where nothing listens, `ray.init` goes on trying for over ten minutes, and no signal stops it."""
    host, _, port = address.rpartition(":")
    # Ray finds the head itself for `auto` and `ray://`, and takes a loopback name to mean this machine's address.
    if not port.isdecimal() or "/" in host or host in ("localhost", "127.0.0.1", "[::1]"):
        return
    deadline = time.monotonic() + _SECONDS_TO_REACH
    while True:
        try:
            with socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_REACH):
                return
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConnectionError(f"Nothing answers there ({error}).") from error
            time.sleep(0.5)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` installs a crash handler for SIGTERM, which aborts the driver 3 s into its grace period."""
    handler = get_handler(signal.SIGTERM)
    try:
        yield
    finally:
        set_handler(signal.SIGTERM, handler)


def _skip_sigterm(node: Any) -> None:
    """`ray.shutdown` would send it to each of the node's processes, which are shielded, and wait for each in turn."""
    kill = node.kill_all_processes
    node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})


def require_ray() -> None:
    """Refuse `engine=ray` where Ray is missing, as it is wherever Ray has no wheel."""
    if find_spec("ray"):
        return
    if sys.version_info >= _FIRST_PYTHON_WITHOUT_RAY:
        cause, remedy = f"Ray has no wheel for Python {platform.python_version()}", "install Episweep under Python 3.14"
    elif (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        cause, remedy = "Ray has no wheel for Macs with an Intel processor", "run it on Linux or Apple silicon"
    else:
        cause, remedy = "Ray is not installed", "install it with `pip install ray`"
    raise ConfigError(f"engine=ray cannot run here: {cause}. Use engine=local, or {remedy}.")


def private_workers() -> int:
    """One core is the coordinator's."""
    return max(1, min(4, (os.cpu_count() or 1) - 1))


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
