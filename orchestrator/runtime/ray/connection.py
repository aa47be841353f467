"""Connects to a Ray cluster, or starts a private one that opens no connection beyond loopback."""

import logging
import math
import os
import platform
import secrets
import shutil
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from episweep.errors import ConfigError, Stopped
from episweep.sweep.schema import Engine

# Without the second, Ray uploads the working folder under `uv run`, `.env` included.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Ray reads this when it is imported, on Linux too. Else it binds a routable address, found through a public one.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray lowers its workers' priority, and on a busy machine their calls would then time out.
_PROMPT = {"RAY_worker_niceness": "0"}
# Ray reads its token once in a process, so all private clusters of one process must share it.
_TOKEN = secrets.token_hex(32)
_OBJECT_STORE_BYTES = 256 << 20
# As in the marker for Ray in pyproject.toml.
_FIRST_PYTHON_WITHOUT_RAY = (3, 15)


class Connection:
    """Use it from one thread that outlives it: a private Ray's processes die with the thread that started them."""

    def __init__(self, engine: Engine) -> None:
        self.address = engine.address or os.environ.get("RAY_ADDRESS") or None
        self.home: str | None = None
        self._engine = engine
        self._scratch: Path | None = None
        self._is_ours = False

    @property
    def is_private(self) -> bool:
        return self._scratch is not None

    def open(self) -> Any:
        """Gives the `ray` module. A Ray that the caller has started is used as it is."""
        require_ray()
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return sys.modules["ray"]
        self._is_ours = True
        try:
            return self._connect() if self.address not in (None, "local") else self._start()
        except Exception as error:  # Ray raises plain ones.
            if self.is_private:
                raise Stopped(f"Ray did not start: {error} Resume, perhaps with engine=local.") from error
            remedy = "Check that the cluster runs, with the same versions of Ray and Python as here."
            raise ConfigError(f"Cannot use Ray at {self.address}: {error} {remedy}") from error

    def _connect(self) -> Any:
        with _environment(_QUIET):
            import ray

            ray.init(address=self.address, logging_level=logging.ERROR)
        return ray

    def _start(self) -> Any:
        # Socket paths below it must stay short, so it cannot lie under a long TMPDIR.
        scratch = self._scratch = Path(tempfile.mkdtemp(prefix="es", dir="/tmp"))
        # Ray probes cloud metadata addresses unless its home holds this file.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        (token := scratch / ".ray" / "auth_token").parent.mkdir(0o700)
        token.touch(0o600)
        token.write_text(_TOKEN)
        self.home = os.environ.get("HOME")
        moved = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
        with _environment(_QUIET | _LOOPBACK | _PROMPT | moved), _deaf_to_hangup():
            import ray

            engine, cores = self._engine, os.cpu_count() or 1
            ray.init(
                address="local",
                num_cpus=math.ceil((engine.workers or private_workers()) * engine.cpus) or cores,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(scratch),
            )
        return ray

    def _processes(self) -> set[psutil.Process]:
        found = set()
        for child in psutil.Process().children() if self._scratch else ():
            with suppress(psutil.Error):
                if str(self._scratch) in " ".join(child.cmdline()):
                    found |= {child, *child.children(recursive=True)}
        return found

    def close(self, at_once: bool = False) -> None:
        """Left to themselves, some of Ray's processes take a minute to notice that the others are gone."""
        processes = self._processes()
        if self._is_ours and "ray" in sys.modules and not at_once:
            sys.modules["ray"].shutdown()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


@contextmanager
def _deaf_to_hangup() -> Iterator[None]:
    """A terminal that closes signals the whole group. Ray's processes inherit this mask, and so outlive it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
