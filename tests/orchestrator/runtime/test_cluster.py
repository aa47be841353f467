"""On a real cluster, whose nodes have their own networks and cannot see the run or the user's files."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import episweep
from support.cluster import RAY, Cluster, end_tree, ip, needs_namespaces, rerun_isolated
from support.lab import until
from support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.ray, needs_namespaces]
KEY = "sk-only-on-the-driver-0123456789"
TASK = """
from wording import greeting

@dataclass(frozen=True)
class Params:
    brief: Path

@task
async def travels(params: Params, episode: Episode):
    agent = episode.agent("a", system=params.brief.read_text())
    for turn in range(10):
        await agent.reply(f"{greeting()} {episode.case.data['name']}")
    return {"copied": not Path(HERE).exists()}
"""


def sweep(lab, server, seeds):
    (lab.folder / "wording.py").write_text("def greeting():\n    return 'Good day,'\n")
    (lab.folder / "brief.txt").write_text("Be brief.")
    (lab.folder / "cases.csv").write_text("name\nAda\nBo\n")
    own = lab.task(TASK.replace("HERE", repr(str(lab.folder / "brief.txt"))))
    files = ["task.brief=brief.txt", "task.cases=cases.csv", f"seed=range({seeds})", f"out={lab.out}"]
    return [own, *files, "model=openai/m", "api.key_env=MY_KEY", "api.timeout=5", "engine=ray", *server.overrides()]


def test_a_sweep_outlives_a_dead_node_and_a_cut_link_under_one_quota(lab, request):
    if rerun_isolated(request):
        return
    with Cluster(lab.folder) as cluster, Server(cluster.host, key=KEY, rpm=1200, latency=0.2, headers=False) as server:

        def workers():
            return {worker for (worker,) in lab.sql("SELECT DISTINCT worker FROM episodes")}

        first = cluster.add_node()
        settings = [*sweep(lab, server, 300), f"engine.address={cluster.address}", "api.rpm=1200"]
        driver = lab.start("run", *settings, env=cluster.environment | {"MY_KEY": KEY})
        server.wait_for("billed", 1, timeout=120)
        second = cluster.add_node()
        until(lambda: len(workers()) == 2)

        end_tree(first.pid)
        until(lambda: driver.errors().count("is gone") == 1)
        ip(f"link set {second.wire} down")
        until(lambda: driver.errors().count("is gone") == 2)
        ip(f"link set {second.wire} up")
        cluster.add_node()
        until(lambda: len(workers()) == 3)
        assert server.ledger()["rate_limited"] <= 0.01 * server.ledger()["requests"]

        # A killed driver leaves nobody spending, and the run goes on in one process.
        driver.kill()
        driver.wait()
        with pytest.raises(AssertionError, match="never reached"):
            server.wait_for("billed", server.ledger()["billed"] + 20, timeout=3)
        assert lab.one("SELECT bool_and(metrics.copied = 1) FROM episodes")
        server.configure(rpm=0, latency=0)
        lab.command("resume", lab.out, "engine=local", "api.rpm=1e6", env={"MY_KEY": KEY})
        logs = [path for path in cluster.home.rglob("*") if path.is_file()]
        assert logs and not [path for path in logs if KEY.encode() in path.read_bytes()]
    assert lab.one("SELECT count(*), count(DISTINCT episode_id), count(error) FROM episodes") == (600, 600, 0)
    ok, lost = lab.one("SELECT count(*) FILTER (status = 'ok'), count(*) FILTER (status = 'lost') FROM calls")
    assert ok == 6000 <= server.ledger()["billed"] <= ok + lost


def test_jobs_resources_and_versions_on_an_existing_cluster(lab, request, tmp_path_factory):
    if rerun_isolated(request):
        return
    with Cluster(lab.folder, dashboard=True) as cluster, Server(cluster.host, key=KEY) as server:
        cluster.environment["MY_KEY"] = KEY
        cluster.add_node("--num-gpus=1")
        settings, found = sweep(lab, server, 2), cluster.environment | {"RAY_ADDRESS": cluster.address}
        mistakes = {
            "no node": (["engine.gpus=2"], {}),
            "get-auth-token": ([], {"RAY_AUTH_TOKEN": "that-of-another-cluster"}),
            "Nothing answers": ([], {"RAY_ADDRESS": f"{cluster.host}:9"}),
        }
        elsewhere = [each for each in settings if not each.startswith("out=")]
        refused = {
            words: lab.start("run", *elsewhere, *more, f"out=refused-{len(words)}", env=found | variables)
            for words, (more, variables) in mistakes.items()
        }
        for words, command in refused.items():
            assert command.wait(300) == 2 and words in command.errors()
        assert server.ledger()["requests"] == 0

        script = f'cd {lab.folder} && MY_KEY={KEY} exec "$@"'
        job = ["sh", "-c", script, "sh", sys.executable, "-m", "episweep", "run", *settings, "engine.gpus=1"]
        submit = [RAY, "job", "submit", f"--address=http://127.0.0.1:{cluster.dashboard_port}", "--", *job]
        done = subprocess.run(submit, capture_output=True, text=True, env=cluster.environment, timeout=300)
        assert "4 scored" in done.stdout, done.stdout + done.stderr

        older = tmp_path_factory.mktemp("older") / "episweep"
        shutil.copytree(Path(episweep.__file__).parent, older)
        for part in ("conf", "storage", "tasks"):
            shutil.copytree(Path(episweep.__file__).parents[1] / part, older / part)
        (older / "version.py").write_text((older / "version.py").read_text().replace(episweep.__version__, "0.0.1"))
        cluster.add_node("--num-gpus=1", environment={"PYTHONPATH": str(older.parent)})
        refused = lab.command("run", *sweep(lab, server, 3), env=found, code=2)
        assert "Episweep 0.0.1" in refused.errors() and server.ledger()["requests"] == 40
