"""The example that is written with the OpenAI Agents SDK, which takes seconds to import."""

import ast
import re
import shutil

import pytest

from support.interrupt import EXAMPLES, check_interruptions
from support.server import Server, ToolCalls
from support.server_shapes import assistant_turns, prompt_blocks

pytestmark = pytest.mark.slow

EXAMPLE = f"task={EXAMPLES / 'agents_sdk.py'}"


def clerk(body):
    """A scripted clerk, who asks for the whole order at once, and then for what the shelves have left."""
    texts = [text for _, text, _ in prompt_blocks(body)]
    order = ast.literal_eval(re.search(r"The order is (\{.*?\})", str(texts))[1].replace("\\", ""))
    left = {item: int(count) for count, item in re.findall(r"There are ([1-9]) (\w+)", str(texts))}
    wanted = [order, left, {}][assistant_turns(body)]
    return (
        ToolCalls(*(("pack", {"item": item, "count": count}) for item, count in wanted.items())) if wanted else "Done."
    )


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_the_example_keeps_its_scores_through_kills(lab, engine):
    check_interruptions(
        lab, EXAMPLE, "seed=range(8)", replies=clerk, engine=engine, kills=2 if engine == "local" else 1
    )
    assert lab.one("SELECT min(metrics.correct), min(metrics.finished), count(*) FROM episodes") == (1, 1, 8)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_example_plays_every_provider_and_contacts_nothing_else(lab):
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", lab.folder / "trace"]
    models = "model=openai/gpt-6.1-sol,anthropic/claude-sonnet-5-5,gemini/gemini-3.8-flash"
    with Server(replies=clerk) as server:
        # The SDK sends traces only if it finds a key.
        env = {"OPENAI_API_KEY": "sk-test"}
        lab.command("run", EXAMPLE, models, *server.overrides(), f"out={lab.out}", prefix=trace, env=env)
    assert lab.one("SELECT sum(metrics.correct) FROM episodes") == 3 and server.refusals() == []
    reached = re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', (lab.folder / "trace").read_text())
    assert {host for _, host in reached} == {"127.0.0.1"} and len({port for port, _ in reached}) == 2
