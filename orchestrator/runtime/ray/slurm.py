"""Puts a Ray node on each node of the Slurm job in which the driver runs."""

import ipaddress
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from episweep.errors import ConfigError

# The value of `engine.address` that asks for this.
ADDRESS = "slurm"
_SECONDS_TO_END = 10.0


class SlurmJob:
    """One job step runs `slurm_node` on every node, and those end when their standard input does.

    That works however the driver ends, and also in a cancelled job, whose steps take no further signal from `srun`.
    """

    def __init__(self) -> None:
        size = os.environ.get("SLURM_JOB_NUM_NODES", "")
        if not size.isdecimal():
            raise ConfigError(
                "engine.address=slurm needs a Slurm job, and this command runs outside one. "
                "Submit it with sbatch, or add engine=local to run it here."
            )
        if not shutil.which("srun"):
            raise ConfigError("engine.address=slurm needs srun, which is not on the PATH. Add Slurm's commands to it.")
        self.size = int(size)
        self._step: subprocess.Popen[bytes] | None = None

    @staticmethod
    def own_address() -> str | None:
        """The address behind this node's name, which is on the cluster's own network. None leaves it to Ray."""
        with suppress(OSError):
            address = socket.gethostbyname(socket.gethostname())
            return None if ipaddress.ip_address(address).is_loopback else address
        return None

    def start_nodes(self, head: str, environment: Mapping[str, str]) -> None:
        everywhere = [f"--nodes={self.size}", f"--ntasks={self.size}", "--ntasks-per-node=1"]
        all_resources = ["--whole", "--overlap"]
        # One node that fails must not end the others, whatever the site's defaults are.
        apart = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none"]
        node = [sys.executable, "-P", "-m", "episweep.runtime.ray.slurm_node", head, socket.gethostname()]
        self._step = subprocess.Popen(
            ["srun", "--quiet", "--export=ALL", "--input=all", *everywhere, *all_resources, *apart, *node],
            env=os.environ | dict(environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Else a Ctrl-C under `salloc` would reach it.
        )

    @property
    def has_nodes_running(self) -> bool:
        return self._step is not None and self._step.poll() is None

    def end_nodes(self, wait: bool) -> None:
        if not (self._step and self._step.stdin):
            return
        self._step.stdin.close()
        if wait:
            try:
                self._step.wait(_SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                self._step.terminate()
