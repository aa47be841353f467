"""The script that the project ships, on a real Slurm."""

import ipaddress
import subprocess
from pathlib import Path

import pytest

from support.cluster import HUB, RAY, needs_namespaces, rerun_isolated
from support.lab import until
from support.server import Server
from support.slurm import Slurm, needs_slurm

SCRIPT = Path(__file__).parents[3] / "deploy" / "slurm.sbatch"
KEY = "sk-for-the-job-0123456789"
# While the file `slow` exists, each job has episodes inside a child process, which `scancel` signals too.
TASK = """
import subprocess

def compute(seed):
    polite = subprocess.Popen(["sleep", "1000"])
    polite.terminate()
    assert polite.wait(60) == -15
    return subprocess.run(["sh", "-c", f"while [ {seed} -lt 6 -a -e SLOW ]; do sleep 0.2; done"]).returncode

@task
async def computes(params, episode):
    agent = episode.agent("a")
    await agent.reply("Begin")
    code = await episode.step("compute", compute, episode.seed)
    for turn in range(9):
        await agent.reply("Go on")
    return {"code": code, "home": os.environ["HOME"], "node": os.uname().nodename}
"""
SEEDS, CALLS = 150, 10
# Ray learns its own address by connecting a UDP socket to these, which sends nothing.
ROUTE_LOOKUPS = {"8.8.8.8", "2001:4860:4860::8888"}


@pytest.mark.slow
@pytest.mark.ray
@needs_slurm
@needs_namespaces
def test_a_job_loses_no_call_to_its_time_limit_or_scancel_and_the_next_one_finishes(lab, request):
    if rerun_isolated(request):
        return
    with Slurm(lab.folder) as slurm, Server(HUB, key=KEY, latency=3) as server:
        (slow := slurm.home / "slow").touch()
        (lab.folder / ".env").write_text(f"MY_KEY={KEY}\n")
        sweep = [lab.task(TASK.replace("SLOW", str(slow))), "model=openai/m", f"seed=range({SEEDS})", "out=run"]
        sweep += ["api.key_env=MY_KEY", "api.rpm=1e6", "grace=60", *server.overrides()]

        def submit(concurrency):
            # A user may have turned authentication off for another cluster.
            arguments = ["--cpus-per-task=2", SCRIPT, "run", *sweep, f"concurrency={concurrency}"]
            return slurm.submit(*arguments, env={"RAY_AUTH_MODE": "disabled"})

        def wait_for_calls(job):
            enough = server.ledger()["billed"] + 30
            until(lambda: server.ledger()["billed"] >= enough or slurm.has_ended(job), seconds=240)
            assert not slurm.has_ended(job)

        def check_end(job, exit_code):
            until(lambda: slurm.has_ended(job), seconds=240)
            assert slurm.job(job)["ExitCode"] == f"{exit_code}:0"
            until(lambda: not slurm.job_processes(), seconds=60)
            assert lab.sql("SELECT status, count(*) FROM calls GROUP BY ALL") == [("ok", server.ledger()["billed"])]

        job = submit(concurrency=18)
        wait_for_calls(job)
        words = [word for process in slurm.job_processes() for word in process.info["cmdline"] or ()]
        [head] = {word.partition("=")[2] for word in words if word.startswith("--address=")}
        scratch = {Path(word.partition("=")[2]) for word in words if word.startswith("--temp-dir=")}
        assert "authentication" in ask_ray_without_the_token(head, slurm).lower()
        [token] = {(each.info["environ"] or {}).get("RAY_AUTH_TOKEN") for each in slurm.job_processes()} - {None}
        assert not files_with(token, lab.folder, slurm.home, *scratch) + files_with(KEY, lab.out, slurm.home, *scratch)
        # Slurm now finds the job within two minutes of its limit. It looks every 30 s.
        slurm.command("scontrol", "update", f"JobId={job}", "EndTime=now+140")
        check_end(job, 143)
        assert slurm.job(job)["JobState"] == "FAILED"  # It ended by itself, before the limit.
        assert len(scratch) >= 2 and not [folder for folder in scratch if folder.exists()]

        job = submit(concurrency=18)
        wait_for_calls(job)
        until(lambda: server.ledger()["in_flight"] >= 6)
        slurm.command("scancel", job)
        check_end(job, 143)
        assert slurm.job(job)["JobState"] == "CANCELLED"

        slow.unlink()
        server.configure(latency=0)
        check_end(submit(concurrency=100), 0)
        outside = {each for each in slurm.addresses_tried() if not ipaddress.ip_address(each).is_loopback}
        assert outside - ROUTE_LOOKUPS == {HUB, "10.77.0.11", "10.77.0.12"}
        assert list(slurm.user_home.iterdir()) == []
    assert lab.one("SELECT count(*), sum(cost_usd) FROM calls") == (
        SEEDS * CALLS,
        pytest.approx(server.ledger()["usd"]),
    )
    scores = lab.sql("SELECT status, metrics.code, metrics.home, count(*) FROM episodes GROUP BY ALL")
    assert scores == [("ok", 0, str(slurm.user_home), SEEDS)]
    assert lab.sql("SELECT DISTINCT metrics.node FROM episodes ORDER BY 1") == [("n1",), ("n2",)]


def files_with(secret, *folders):
    """The job is running, so files come and go."""
    found = subprocess.run(["grep", "-rlsF", "--devices=skip", secret, *folders], capture_output=True, text=True)
    return found.stdout.split()


def ask_ray_without_the_token(head, slurm):
    """What the job's Ray tells another user of the cluster."""
    stranger = {"HOME": str(slurm.home), "RAY_AUTH_MODE": "disabled", "RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(
        [RAY, "status", f"--address={head}"], env=stranger, capture_output=True, text=True, timeout=120
    )
    assert done.returncode != 0
    return done.stdout + done.stderr


@pytest.mark.parametrize("arguments", [[], ["run", "sweep.yaml"], ["run", "sweep.yaml", "api.timeout=5"]])
def test_the_script_refuses_a_run_that_the_next_job_would_not_find(arguments):
    done = subprocess.run(["bash", SCRIPT, *arguments], capture_output=True, text=True)
    assert done.returncode == 2 and "out=FOLDER" in done.stderr


@pytest.mark.ray
def test_outside_a_job_the_run_is_refused_and_can_go_on_locally(lab, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NUM_NODES", raising=False)
    done = lab.command("run", lab.talk, "model=scripted/echo", "engine=ray", "engine.address=slurm", "out=run", code=2)
    assert "needs a Slurm job" in done.errors() and "engine=local" in done.errors()
    assert lab.resume("engine=local").scored == 1
