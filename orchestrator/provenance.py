"""This module gathers what a run keeps of how it was launched."""

import platform
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from episweep.storage.plan import Launch
from episweep.sweep.sources import TaskSource
from episweep.version import __version__

_PACKAGES = ("aiohttp", "duckdb", "hydra-core", "litellm", "pyarrow", "ray", "torch", "transformers")


def launch(config: dict[str, Any], sources: Iterable[TaskSource]) -> Launch:
    """The commit is that of the task file's repository, or else of the working folder's."""
    folder = next((source.root for source in sources if source.root), ".")
    command = ["git", "--no-optional-locks", "-C", folder, "status", "--porcelain=2", "--branch", "-uno"]
    commit, dirty = None, None
    with suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout.splitlines()
        if (head := lines[0].split()[-1].decode()) != "(initial)":
            commit, dirty = head, any(not line.startswith(b"#") for line in lines)
    return Launch(time.time(), config, dict(_versions()), commit, dirty)


@cache
def _versions() -> dict[str, str]:
    """Read once, since a process keeps the code that it has imported."""
    versions = {"episweep": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
