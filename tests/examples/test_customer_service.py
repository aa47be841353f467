import json
import re

import pytest

from support.interrupt import EXAMPLES, check_interruptions
from support.server import ToolCalls


def replies(body):
    """The customer asks twice. The clerk looks up their orders, and cancels the one that they name, whatever it is."""
    system, *_, last = (message["content"] for message in body["messages"])
    if "tools" not in body:
        return "[END]" if len(body["messages"]) > 4 else system.partition(" When")[0]
    if name := re.match(r"You are (\w+)", last):
        return ToolCalls(("find_orders", {"customer": name[1]}))
    if last.startswith("["):
        wish = body["messages"][1]["content"]
        return ToolCalls(("cancel", {"order_id": next((o["id"] for o in json.loads(last) if o["item"] in wish), 1)}))
    return last


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=[pytest.mark.slow, pytest.mark.ray])])
def test_the_database_is_rebuilt_after_each_kill(lab, engine):
    settings = f"task={EXAMPLES}/customer_service.py", "seed=range(3)"
    check_interruptions(lab, *settings, replies=replies, engine=engine, kills=2 if engine == "local" else 1)
    outcomes = lab.sql("SELECT DISTINCT case_id, metrics.solved, metrics.exchanges FROM episodes ORDER BY 1")
    assert outcomes == [("allowed", 1, 2), ("not_theirs", 0, 2), ("shipped", 0, 2)]
    cancels = lab.sql("SELECT status, count(*) FROM tool_calls WHERE name = 'cancel' GROUP BY ALL ORDER BY 1")
    assert cancels == [("error", 9), ("ok", 9)]
