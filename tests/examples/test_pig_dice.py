"""These are slow because TextArena takes seconds to import."""

import random
import subprocess
import sys
from importlib.util import find_spec

import pytest

import episweep
from support.interrupt import EXAMPLES, check_interruptions

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("textarena"), reason="needs TextArena")]
GAME = f"task={EXAMPLES}/pig_dice.py", "task.winning_score=10"
OFFLINE = """
import runpy, sys
reached = []
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        reached.append(arguments)
        raise OSError("no network")
sys.addaudithook(refuse)
runpy.run_path(sys.argv[1])["textarena"].make("PigDice-v0-raw").reset(num_players=2)
assert not reached, reached
"""


def player(body):
    return random.Random(repr(body["messages"])).choice(["[roll]", "[roll]", "[hold]"])


def test_textarena_contacts_nothing_when_it_is_imported():
    subprocess.run([sys.executable, "-c", OFFLINE, EXAMPLES / "pig_dice.py"], check=True)


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_the_dice_fall_alike_after_a_kill(lab, engine):
    check_interruptions(lab, *GAME, "seed=range(8)", replies=player, engine=engine, kills=2 if engine == "local" else 1)
    assert lab.one("SELECT count(DISTINCT metrics.dice), sum(metrics.forfeited) FROM episodes") == (8, 0)


def test_the_dice_are_the_same_at_concurrency_1_and_1000(lab):
    def dice(seeds, concurrency):
        out = lab.folder / str(concurrency)
        episweep.run(*GAME, "model=scripted/gambler", f"seed=range({seeds})", concurrency=concurrency, out=out)
        return episweep.connect(out).execute("SELECT seed, metrics.dice FROM episodes ORDER BY seed").fetchall()

    alone, together = dice(50, 1), dice(1000, 1000)
    assert alone == together[:50] and len({rolls for _, rolls in alone}) > 40
