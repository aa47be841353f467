"""A real Slurm of two nodes, `n1` and `n2`. It runs only inside `rerun_isolated`, whose namespaces it changes.

Each node has its own network and host name, and no gateway. `n2` cannot see the test's folder. Every address that a
process on a node tries to reach is traced.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from support.cluster import HUB, add_hub, end_tree, start_host, start_logged
from support.lab import until

NODES = {"n1": 11, "n2": 12}
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
_SETTINGS = {
    "ClusterName": "episweep",
    "SlurmctldHost": "controller",
    "SlurmUser": "root",
    "AuthInfo": "socket={home}/munge",
    "StateSaveLocation": "{home}/state",
    "SlurmdSpoolDir": "{home}/spool-%n",
    "SlurmctldPidFile": "{home}/slurmctld.pid",
    "SlurmdPidFile": "{home}/slurmd-%n.pid",
    # Containers seldom let Slurm manage cgroups, so it follows a job's processes through their parents.
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU_Memory",
    "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
    # The nodes are as large as stated below, whatever this machine has.
    "SlurmdParameters": "config_overrides",
    "MessageTimeout": "60",
    # A busy test machine gets more than the usual 30 s between SIGTERM and SIGKILL.
    "KillWait": "120",
    "NodeName": "n[1-2] CPUs=4 RealMemory=16000",
    "PartitionName": "batch Nodes=n[1-2] Default=YES",
}


needs_slurm = pytest.mark.skipif(
    not all(shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged", "strace")),
    reason="needs Slurm (apt install slurmctld slurmd slurm-client munge strace)",
)


class Slurm:
    """Jobs are submitted from `folder`. Their home is `user_home`, which starts empty."""

    def __init__(self, folder):
        assert os.environ.get("TEST_IS_ISOLATED"), "this would replace the machine's /etc/hosts"
        self._folder, self._daemons = folder, []

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp", ignore_cleanup_errors=True)
        home = self.home = Path(self._scratch.name)
        self.user_home = home / "user"
        self.user_home.mkdir()
        self._environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf"), "PATH": _PATH}
        (home / "slurm.conf").write_text("".join(f"{k}={v.format(home=home)}\n" for k, v in _SETTINGS.items()))
        self._name_hosts()
        self._start_munge()
        self._daemons.append(start_logged(["slurmctld", "-D"], home / "slurmctld.log", env=self._environment))
        for name, number in NODES.items():
            trace = [
                "strace",
                "-f",
                "--seccomp-bpf",
                "-e",
                "trace=connect,sendto,sendmsg,sendmmsg",
                "-e",
                "signal=none",
            ]
            command = [*trace, "-o", home / f"{name}.trace", "slurmd", "-D"]
            hidden, log = self._folder if name == "n2" else None, home / f"{name}.log"
            node = start_host(name, number, command, log, hidden, has_gateway=False, env=self._environment)
            self._daemons.append(node)
        until(self._is_idle)
        return self

    def _name_hosts(self):
        add_hub()
        subprocess.run(["hostname", "controller"], check=True)
        hosts = ["127.0.0.1 localhost", f"{HUB} controller", *(f"10.77.0.{n} {name}" for name, n in NODES.items())]
        for name, lines in {"hosts": hosts, "nsswitch.conf": ["passwd: files", "group: files", "hosts: files"]}.items():
            (self.home / name).write_text("\n".join(lines) + "\n")
            subprocess.run(["mount", "--bind", self.home / name, f"/etc/{name}"], check=True)

    def _start_munge(self):
        (key := self.home / "munge.key").touch(0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{kind}-file={self.home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        command = ["munged", "--foreground", "--force", f"--socket={self.home}/munge", *files]
        self._daemons.append(start_logged(command, self.home / "munged.log", env=self._environment))
        until((self.home / "munge").exists)

    def _is_idle(self):
        assert all(daemon.poll() is None for daemon in self._daemons), "a daemon of Slurm has ended"
        return self.command("sinfo", "--noheader", "--Node", "--format=%T", check=False).split() == ["idle", "idle"]

    def command(self, *arguments, check=True, env=None):
        environment = self._environment | {"HOME": str(self.user_home)} | (env or {})
        done = subprocess.run(arguments, cwd=self._folder, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def submit(self, *arguments, env=None):
        return self.command("sbatch", "--parsable", *arguments, env=env).strip()

    def job(self, id):
        """The fields that `scontrol` shows, such as JobState and ExitCode."""
        return dict(re.findall(r"(\w+)=(\S*)", self.command("scontrol", "show", "job", id)))

    def has_ended(self, id):
        time.sleep(0.25)  # Tests poll this, and each look costs a process.
        return self.job(id)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def output(self, id):
        return path.read_text() if (path := self._folder / f"slurm-{id}.out").exists() else ""

    def job_processes(self):
        """Every live process that a job has started, on either node, also those that have lost their parent."""
        found = []
        for process in psutil.process_iter(["environ", "cmdline"]):
            # Ray's workers write their title over their environment.
            title = " ".join(process.info["cmdline"] or ())
            if "SLURM_JOB_ID" in (process.info["environ"] or ()) or title.startswith("ray::"):
                found.append(process)
        return found

    def addresses_tried(self):
        text = "".join((self.home / f"{name}.trace").read_text() for name in NODES)
        return set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', text))

    def __exit__(self, *_):
        for daemon in reversed(self._daemons):
            end_tree(daemon.pid)
            daemon.wait()
        for log in [*self.home.glob("*.log"), *self._folder.glob("slurm-*.out")]:
            print(log.name, log.read_text()[-1500:])  # shown if the test fails
        self._scratch.cleanup()
