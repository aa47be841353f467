"""Checks that a task keeps its scores when its process is killed, which every example must.

    server = check_interruptions(lab, "task=examples/shop.py", "seed=range(8)", replies=clerk, engine="ray")

The task is played unbroken into `lab.folder / "unbroken"`. It is then played into `lab.out`, with the driver killed as
seeded requests arrive, and resumed each time. Afterwards `lab.sql` reads the interrupted run.
"""

import random
import signal
import time
from contextlib import closing
from pathlib import Path

import episweep
from support.server import Server

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_OUTCOMES = "SELECT episode_id, status, error, to_json(metrics) FROM episodes ORDER BY ALL"
_REPLIES = "SELECT episode_id, agent, reply, tool_calls FROM calls WHERE status = 'ok' ORDER BY ALL"
# Long enough for other episodes to get into a tool or a step, and too short for them all to be waiting again.
_LONGEST_DELAY = 0.003


class _KillingServer(Server):
    """Kills `driver` when its request number `fatal` arrives, so that no kill can come too late."""

    driver = fatal = None
    delay = 0

    def scripted(self, request):
        if self.count["requests"] == self.fatal:
            time.sleep(self.delay)
            self.driver.kill()
        return super().scripted(request)


def check_interruptions(lab, *settings, replies="deterministic", engine="local", kills=3, in_flight=4, seed=0):
    """Assert equal metrics and replies, that only calls in flight were repeated, and that `rescore` changes nothing.

    `replies` is the server's setting, and must be fixed by the request alone. The model is `openai/m` unless
    `settings` name one. At most `in_flight` episodes and calls run at a time. Gives the server, for its requests.
    """
    rng, unbroken = random.Random(seed), lab.folder / "unbroken"
    with _KillingServer(replies=replies, latency=0.004, jitter=0.9) as server:
        model = [] if any(str(each).startswith("model=") for each in settings) else ["model=openai/m"]
        limits = [f"concurrency={in_flight}", f"api.max_in_flight={in_flight}", "api.rpm=1e7"]
        sweep = [*model, *limits, *server.overrides(), *settings]
        lab.command("run", *sweep, f"out={unbroken}")
        needed = server.count["requests"]
        assert needed > kills, "the sweep has too few calls to be killed that often"

        place = ["engine=ray", "engine.workers=2"] if engine == "ray" else []
        command, recorded = ["run", *sweep, *place, f"out={lab.out}"], 0
        for point in sorted(rng.sample(range(1, needed + 1), kills)):
            server.fatal = server.count["requests"] + max(1, point - recorded)
            server.delay, server.driver = rng.uniform(0, _LONGEST_DELAY), lab.start(*command)
            assert server.driver.wait(timeout=300) == -signal.SIGKILL, server.driver.errors()
            command, recorded = ["resume", lab.out, *place], len(lab.sql(_REPLIES))
        server.fatal = None
        lab.command(*command)

        outcomes, billed = lab.sql(_OUTCOMES), server.count["billed"]
        assert outcomes == _rows(unbroken, _OUTCOMES) and {row[1] for row in outcomes} == {"ok"}
        assert lab.sql(_REPLIES) == _rows(unbroken, _REPLIES)
        repeated, lost = billed - 2 * needed, lab.one("SELECT count(*) FROM calls WHERE status = 'lost'")
        assert 0 < repeated <= lost <= kills * in_flight

        lab.command("rescore", lab.out)
        assert lab.sql(_OUTCOMES) == outcomes and server.count["billed"] == billed
        assert server.refusals() == []
    return server


def _rows(run, query):
    with closing(episweep.connect(run)) as db:
        return db.execute(query).fetchall()
