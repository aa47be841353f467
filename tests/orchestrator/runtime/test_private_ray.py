import ipaddress
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

import episweep
from support.cluster import rerun_isolated
from support.lab import until
from support.server import Server

pytestmark = pytest.mark.ray
ENDINGS = "SELECT seed, metrics.last FROM episodes ORDER BY seed"


def none_left(processes):
    return not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_on_ray_a_second_sweep_adds_a_model_and_a_divergence_is_explained(lab):
    own = lab.task("""
        import random

        @task
        async def drawn(params, episode):
            agent, dice = episode.agent("a"), await episode.step("roll", random.random)
            await asyncio.gather(agent.reply(f"{dice} {random.random()} {set('abcdefgh')}"), asyncio.sleep(0.01))
            if (mark := Path(__file__).with_name(f"seen-{episode.seed}")).exists() and episode.seed == 9:
                return {}
            await agent.reply("Again")
            mark.touch()
            assert episode.seed != 9
    """)
    with Server() as server:
        script = f"""if True:
            import episweep
            with episweep.Session({own!r}, "engine=ray", *{server.overrides()}, out={str(lab.out)!r}) as session:
                session.sweep(model="scripted/echo", seed=0)
                session.sweep(model="anthropic/m", seed=0)
                for attempt in range(2):
                    session.sweep(model="scripted/echo", seed=9)
        """
        subprocess.run([sys.executable, "-c", script], check=True, cwd=lab.folder)
    first, second, (error,) = lab.sql("SELECT error FROM episodes ORDER BY seed")
    assert first == second == (None,) and "('a') is no longer made: the episode ends first." in error
    assert "Rescored 2 " in lab.command("rescore", lab.out).errors()


@pytest.mark.slow
def test_ray_gives_the_same_transcripts_and_bill_as_one_process(lab):
    with Server(replies="deterministic", latency=0.01) as server:
        settings = [lab.talk, "model=openai/m", "seed=range(40)", *server.overrides()]
        done = lab.command("run", *settings, "engine=ray", "engine.workers=2", f"out={lab.out}")
        assert len(done.output().splitlines()) == 1
        assert lab.one("SELECT count(*), sum(cost_usd) FROM calls") == (160, pytest.approx(server.ledger()["usd"]))
        episweep.run(*settings, "concurrency=1", out=lab.folder / "local")
    assert lab.one("SELECT count(DISTINCT worker) FROM episodes") == 2
    assert episweep.connect(lab.folder / "local").execute(ENDINGS).fetchall() == lab.sql(ENDINGS)


@pytest.mark.slow
def test_an_episode_that_kills_its_worker_fails_and_the_others_finish(lab):
    own = lab.task("""
        @task
        async def deadly(params, episode):
            agent = episode.agent("a")
            await agent.reply(await episode.step("luck", lambda: os.urandom(4).hex()))
            if episode.seed == 5:
                os._exit(1)
            return {"length": len(await agent.reply("Again"))}
    """)
    with Server(latency=0.05) as server:
        settings = [own, "model=openai/m", "seed=range(30)", "engine=ray", "api.rpm=1e6", *server.overrides()]
        lab.command("run", *settings, f"out={lab.out}", code=1)
    assert lab.sql("SELECT seed, cause FROM episodes WHERE status = 'failed'") == [(5, "killed_worker")]
    ok, lost = lab.one("SELECT count(*) FILTER (status = 'ok'), count(*) FILTER (status = 'lost') FROM calls")
    assert ok == 59 <= server.ledger()["billed"] <= ok + lost


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "interrupts"), [(signal.SIGINT, 1), (signal.SIGINT, 2), (signal.SIGHUP, 1), (signal.SIGTERM, 1)]
)
def test_no_process_outlives_the_driver_and_the_run_resumes_on_the_other_engine(lab, number, interrupts):
    # Ray's own handler would abort the driver 3 s after a SIGTERM.
    with Server(latency=5 if number == signal.SIGTERM else 1) as server:
        settings = [lab.talk, "model=openai/m", "seed=range(50)", "concurrency=10", "engine=ray", *server.overrides()]
        driver = lab.start("run", *settings, f"out={lab.out}")
        server.wait_for("billed", 20, timeout=200)
        children = psutil.Process(driver.pid).children(recursive=True)
        for _ in range(interrupts):
            # A terminal sends Ctrl-C, and the news that it has closed, to the whole group. So does `timeout`.
            os.killpg(driver.pid, number)
            until(lambda: "Stopping" in driver.errors())
        assert driver.wait(90) == 128 + number
        assert children and until(lambda: none_left(children), seconds=10)
        server.configure(latency=0)
        assert lab.resume("engine=local").scored == 50
    ok, lost = lab.one("SELECT count(*) FILTER (status = 'ok'), count(*) FILTER (status = 'lost') FROM calls")
    assert ok == 200 <= server.ledger()["billed"] <= ok + lost and (lost == 0 or interrupts == 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_private_ray_and_litellm_stay_on_loopback_and_out_of_the_users_home(lab, request):
    if rerun_isolated(request):
        return
    (home := lab.folder / "home").mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", lab.folder / "trace"]
    with Server() as server:
        settings = [lab.talk, "model=openai/m,anthropic/m", "seed=range(3)", "engine=ray", *server.overrides()]
        lab.command("run", *settings, f"out={lab.out}", prefix=trace, env={"HOME": str(home)})
        assert lab.one("SELECT count(*), sum(cost_usd) FROM calls") == (24, pytest.approx(server.ledger()["usd"]))
    text = (lab.folder / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, (?:::ffff:)?)"(?:::ffff:)?([^"]+)"', text))
    assert addresses and [each for each in addresses if not ipaddress.ip_address(each).is_loopback] == []
    assert list(home.iterdir()) == []


@pytest.mark.slow
def test_a_negotiation_sweep_runs_on_ray_against_a_real_model(lab, real_model):
    settings = ["task=negotiation", "task.game=rent", "task.max_rounds=1", *real_model]
    # The model opens by echoing a tag, and a shorter reply would be empty without it.
    settings += ["sampling.max_tokens=24", "sampling.temperature=0", "task.keep_cut_off=true"]
    lab.command("run", *settings, "engine=ray", f"out={lab.out}")
    query = "SELECT served_model, count(*), min(input_tokens), min(output_tokens) FROM calls GROUP BY ALL"
    [(served, calls, read, written)] = lab.sql(query)
    assert "SmolLM2" in served and calls >= 8 and read > 100 and written > 0
    shown = lab.command("sql", lab.out, "SELECT note, message FROM turns", "--format", "json").output()
    assert len(shown) > 200


@pytest.mark.slow
def test_a_session_changes_its_engine_between_sweeps(lab):
    script = f"""if True:
        import episweep
        with episweep.Session({lab.talk!r}, "model=scripted/echo", out={str(lab.out)!r}) as session:
            for seed, engine in enumerate(["local", "ray", "local"]):
                session.sweep(f"engine={{engine}}", seed=seed)
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=lab.folder)
    first, second, third = lab.sql("SELECT worker FROM episodes ORDER BY seed")
    assert first == third != second


@pytest.mark.slow
def test_a_ray_worker_opens_no_more_sockets_than_it_may(lab):
    own = lab.task("""
        @task
        async def wide(params, episode):
            await asyncio.gather(*(episode.agent("a").reply("Hi") for _ in range(300)))
    """)
    with Server(latency=2) as server:
        settings = [own, "model=openai/m", "seed=range(4)", "api.rpm=1e7", "engine=ray", "engine.workers=1"]
        few = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (700, 700))
        lab.command("run", *settings, f"out={lab.out}", *server.overrides(), preexec_fn=few)
    assert lab.sql("SELECT status, count(*) FROM calls GROUP BY ALL") == [("ok", 1200)]


@pytest.mark.slow
def test_a_worker_that_alone_gets_sigterm_hands_over_its_calls_and_is_replaced(lab):
    own = lab.task(f"""
        import signal

        @task
        async def signalled(params, episode):
            folder, call = Path({str(lab.folder)!r}), asyncio.ensure_future(episode.agent("a").reply("Hi"))
            await episode.step("wait", wait_for, str(folder / "sent"))
            if is_first := not (folder / "signalled").exists():
                (folder / "signalled").touch()
                signal.raise_signal(signal.SIGTERM)
            await call
            return dict(after_signal=is_first)

        def wait_for(path):
            while not os.path.exists(path):
                time.sleep(0.05)
    """)
    with Server(latency=2) as server:
        driver = lab.start("run", own, "model=openai/m", "engine=ray", "out=run", *server.overrides())
        server.wait_for("billed", 1, timeout=200)
        (lab.folder / "sent").touch()
        assert driver.wait(200) == 0
        assert lab.sql("SELECT status FROM calls") == [("ok",)] and server.ledger()["billed"] == 1
    assert lab.one("SELECT metrics.after_signal FROM episodes") == 0
