"""Runs on each node of a Slurm job, and keeps a Ray node there until its standard input ends."""

import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from episweep.runtime.ray import processes

# Another job may share the node, so no port is fixed.
_ANY_PORTS = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")
_LAST_LINES = 20
# Ray gives up if its parts start slowly, as they do when a shared disk serves them for the first time.
_MOST_STARTS = 3


def serve(head: str, drivers_host: str) -> int:
    host, cpus = socket.gethostname(), int(os.environ["SLURM_CPUS_ON_NODE"])
    if host == drivers_host:
        cpus = max(1, cpus - 1)
    for _ in range(_MOST_STARTS):
        if (last_words := _run_ray(head, cpus)) is None:
            return 0
        print(f"Ray ended on the node {host}. It said:\n{last_words}", file=sys.stderr, flush=True)
    return 1


def _run_ray(head: str, cpus: int) -> str | None:
    """Gives the end of Ray's output if Ray ends by itself, and None once the driver has ended."""
    scratch = processes.scratch_folder()
    log = scratch / "start.log"
    try:
        ray = _start_ray(head, cpus, log)
        while not select.select([0], [], [], 1)[0] or os.read(0, 1024):
            if ray.poll() is not None:
                lines = log.read_text(errors="replace").splitlines()
                return "\n".join([line for line in lines if "[state-dump]" not in line][-_LAST_LINES:])
        return None
    finally:
        processes.kill_all(processes.started_with(scratch))
        shutil.rmtree(scratch, ignore_errors=True)


def _start_ray(head: str, cpus: int, log: Path) -> subprocess.Popen[bytes]:
    # The `ray` on the PATH may belong to another Python.
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", f"--address={head}"]
    size = [f"--num-cpus={cpus}", f"--object-store-memory={processes.OBJECT_STORE_BYTES}"]
    with log.open("w") as output:
        return subprocess.Popen(
            [*command, *size, *_ANY_PORTS, f"--temp-dir={log.parent}"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


if __name__ == "__main__":
    with processes.shielded():
        os._exit(serve(*sys.argv[1:]))  # A SIGTERM may be waiting behind the mask.
