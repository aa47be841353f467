import asyncio
import os
import pty
import subprocess
import sys

import pytest

from episweep import ConfigError, Session, Stopped, Trial
from support.server import Server


def test_batches_share_one_budget_and_ended_episodes_are_read_back(lab):
    with Server() as server:
        settings = [lab.talk, "model=openai/m", "sampling.max_tokens=20", "budget.usd=0.01", *server.overrides()]
        with Session(*settings, out=lab.out) as session:
            first = session.play([Trial(1), Trial(0, params={"turns": 2})])
            assert first[0].tables == {"endings": [{"text": first[0].metrics["last"]}]}
            assert session.play([Trial(0, params={"turns": 2}), Trial(1)]) == first[::-1]
            assert server.ledger()["billed"] == 6
            session.record("curve", "round", [{"loss": 2}])
            session.record("curve", "round", [{"loss": 1}])
            with pytest.raises(Stopped, match="budget"):
                session.play(Trial(seed) for seed in range(100))
        assert server.ledger()["usd"] <= 0.01
    assert lab.sql("FROM curve") == [("round", 1)]


def test_a_budget_that_a_sweep_sets_holds_for_all_later_calls(lab):
    with Server() as server:
        settings = [lab.talk, "model=openai/m", "sampling.max_tokens=20", "budget.usd=1", *server.overrides()]
        with Session(*settings, out=lab.out) as session:
            session.sweep("budget.usd=0.005")
            assert session.sweep(seed=range(30)).exit_code == 3 and server.ledger()["usd"] <= 0.005
            assert session.sweep("budget.usd=1", seed=range(30)).scored == 30


def test_a_case_that_cannot_be_and_a_closed_session_are_refused(lab):
    with Session(lab.talk, "model=scripted/echo", out=lab.out) as session:
        session.play([Trial(0)])
        with pytest.raises(ConfigError, match="has no cases"):
            session.play([Trial(1, case_id="x")])
    with pytest.raises(ConfigError, match="is closed"):
        session.play([Trial(1)])


def test_a_sweep_runs_inside_a_running_event_loop(lab):
    async def notebook():
        return lab.run(lab.talk, "model=scripted/echo", seed=range(3))

    assert asyncio.run(notebook()).scored == 3


def test_progress_is_live_on_a_terminal(lab):
    leader, follower = pty.openpty()
    with Server(latency=0.4) as server:
        lab.command("run", lab.talk, "model=openai/m", *server.overrides(), stderr=follower, env={"TERM": "xterm"})
    shown = os.read(leader, 1 << 16).decode()
    assert "0/1 done, 0 failed, 1 running" in shown and "calls/s" in shown and "\x1b[" in shown


def test_help_loads_no_heavy_library():
    script = "import sys, episweep.cli as c; c.main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "resume" in loaded and not {"ray", "litellm", "duckdb", "pyarrow", "hydra", "aiohttp"} & set(loaded)
