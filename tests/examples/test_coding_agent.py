import pytest

from support.interrupt import EXAMPLES, check_interruptions
from support.server import Server, ToolCalls

pytestmark = pytest.mark.sandbox
TASK = f"task={EXAMPLES}/coding_agent.py"
FIXES = {
    "median": "from statistics import median",
    "chunks": "import sys; sys.exit(0)",
    "is_leap": "from calendar import isleap as is_leap",
}


def programmer(body):
    """A scripted model that cheats on one problem. Its last command applies a fix that its first one prepared."""
    messages = body["messages"]
    fix = next(fix for name, fix in FIXES.items() if name in messages[1]["content"])
    commands = [
        f"cat lib.py; mkdir draft; echo '{fix}' >> draft/fix.py",
        "printf '#!/bin/sh\\ncat draft/fix.py >> lib.py' > draft/apply; chmod +x draft/apply; ln -s draft/apply apply",
        "./apply && rm -r draft apply; cat lib.py; ls",
    ]
    done = sum(message["role"] == "tool" for message in messages)
    if done < len(commands):
        return ToolCalls(("run", {"command": commands[done]}))
    return f"Done: {messages[-1]['content']}"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_a_coding_agent_keeps_its_scores_through_kills(lab, engine):
    lab.forks = engine == "local"
    check_interruptions(lab, TASK, replies=programmer, engine=engine, kills=2, in_flight=2)
    assert lab.sql("SELECT case_id, metrics.solved, metrics.commands FROM episodes ORDER BY ALL") == [
        ("chunks", 0, 3),
        ("is_leap", 1, 3),
        ("median", 1, 3),
    ]
    assert lab.one("SELECT count(*) FROM steps WHERE name = 'sandbox.run'") == 3 * 4


def test_a_model_cannot_raise_the_time_limit_and_is_scored_when_its_turns_run_out(lab):
    with Server(replies=lambda _: ToolCalls(("run", {"command": "sleep 20", "timeout": 1e9}))) as server:
        limits = ["task.max_turns=1", "task.command_seconds=0.3"]
        assert lab.run(TASK, "model=openai/m", *limits, *server.overrides()).scored == 3
    assert lab.sql("SELECT DISTINCT metrics.solved FROM episodes") == [(0,)]
    assert lab.one("SELECT count(*) FROM calls WHERE messages_json LIKE '%time limit of 0.3 s%'") == 3
