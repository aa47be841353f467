"""A task that is handed over as a function is watched through all that it can reach."""

import os
import subprocess
import sys
import types

import pytest

from episweep import ConfigError, Session
from episweep.sweep import reach

SCRIPT = """
import argparse, functools, os, re, string, threading, time
from dataclasses import dataclass
import jinja2, numpy
import episweep

PROMPT = "Hello"
CONFIG = {"tone": "calm", "calls": 0}
GRID = {"topic": "rent", "seeds": 2}
ARGS = argparse.Namespace(style="brief", seeds=2)
WORDS = {"ant", "bee", "cat", "dog"}
PATTERN, FORM, PAGE = re.compile("a+"), string.Template("$x?"), jinja2.Template("{{ x }}!")
WEIGHTS = numpy.array([1.5, 2.5])
CACHE, LOG, LOCK, BEGAN, KEY = {}, [], threading.Lock(), time.time(), os.environ["SOME_API_KEY"]
TOKEN = "sk-written-into-the-script"
count = 0

@dataclass(frozen=True)
class Params:
    turns: int = 1

    def title(self):
        return "Dr"

class Judge:
    LIMIT = 7

    def __init__(self, mood):
        self.mood, self.asked = mood, 0

    def ask(self):
        self.asked += 1
        return self.mood * self.LIMIT

JUDGE = Judge("stern")

@functools.cache
def polite(text, mark="."):
    return text.title() + mark

def adder(suffix):
    return lambda text: text + suffix

SIGN, PAD = adder(" Bye"), functools.partial(str.center, "wide")

def make(closing):
    @episweep.task
    async def chat(params: Params, episode):
        global count
        class Note:
            pass
        count += 1
        CONFIG["calls"] += 1
        with LOCK:
            LOG.append((time.time() - BEGAN, len(KEY + TOKEN), Note))
        CACHE.setdefault(episode.seed, JUDGE.ask())
        text = SIGN(polite(PROMPT)) + CONFIG["tone"] + ARGS.style + min(WORDS) + closing + params.title() + PAD(9)
        text += GRID["topic"] + FORM.substitute(x=PATTERN.sub("", "baa")) + PAGE.render(x=WEIGHTS.sum())
        await episode.agent("a").reply(text)
        return {"odd": text[0] in {"x", "y", "z"}, "score": 1}
    return chat

chat = make("Yours")
"""
SWEEP = "episweep.run(task=chat, model='scripted/echo', seed=range(2), out='run')\n"


@pytest.fixture
def define(monkeypatch):
    """Run the script as a notebook's cell is run, and give its variables."""
    monkeypatch.setenv("SOME_API_KEY", "sk-from-the-environment")
    monkeypatch.setattr("episweep.sweep.task_code._state", set())

    def define(text=SCRIPT):
        monkeypatch.setitem(sys.modules, "notebook", module := types.ModuleType("notebook"))
        exec(compile(text, "<cell>", "exec"), vars(module))
        return module

    return define


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ('"Hello"', '"Hi"', "PROMPT"),
        ('"calm"', '"cross"', "CONFIG"),
        ('"rent"', '"loan"', "GRID"),
        ('"brief"', '"long"', "ARGS.style"),
        ('"ant"', '"ape"', "WORDS"),
        ('"a+"', '"b+"', "PATTERN"),
        ("$x?", "$x!", "FORM"),
        ("}}!", "}}?", "PAGE"),
        ("2.5]", "3.5]", "WEIGHTS"),
        ('"Dr"', '"Ms"', "Params"),
        ("LIMIT = 7", "LIMIT = 8", "Judge"),
        ("mood * self", "mood * 2 * self", "Judge"),
        ('"stern"', '"mild"', "JUDGE"),
        ("text.title()", "text.upper()", "polite"),
        ('mark="."', 'mark="!"', "polite"),
        ('" Bye"', '" Ciao"', "SIGN.suffix"),
        ('"wide"', '"slim"', "PAD"),
        ('"Yours"', '"Ever"', "chat.closing"),
        ('"score": 1', '"score": 2', "chat"),
    ],
)
def test_a_change_to_anything_that_the_task_reads_is_named(define, before, after, named):
    old, new = (reach.hashes_of(define(text).chat) for text in (SCRIPT, SCRIPT.replace(before, after)))
    assert {reach.shown(name) for name in reach.differences(old, new)} == {named}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import episweep", "import episweep\n\n# More lines above.\nUNUSED = 1"),
        ("seeds=2", "seeds=9"),
        ('"seeds": 2', '"seeds": 9'),
        ("turns: int = 1", "turns: int = 2\n    tone: str = 'new'"),
        ("    return text.title()", "    # A comment.\n    return text.title()"),
    ],
)
def test_a_change_that_cannot_reach_an_episode_is_none(define, monkeypatch, before, after):
    old = reach.hashes_of(define().chat)
    monkeypatch.setenv("SOME_API_KEY", "sk-replaced")
    assert not reach.differences(old, reach.hashes_of(define(SCRIPT.replace(before, after)).chat))


def test_a_helper_with_the_name_of_its_task_is_watched(define):
    text = SCRIPT.replace("@episweep.task", "@episweep.task(name='polite')")
    old, new = (reach.hashes_of(define(each).chat) for each in (text, text.replace(".title() + mark", " + mark")))
    assert reach.differences(old, new)


def test_a_notebook_goes_on_after_the_task_changed_its_own_state_but_not_after_an_edit(lab, define):
    cell = define()
    for seeds in (1, 2, 3):
        assert lab.run(task=cell.chat, model="scripted/echo", seed=range(seeds)).scored == seeds
    cell.JUDGE.mood = "mild"  # This reaches no request and no metric.
    assert lab.resume().scored == 3
    cell.CONFIG["tone"] = "wild"
    for go_on in (lab.resume, lambda: lab.run(task=cell.chat, model="scripted/echo")):
        with pytest.raises(ConfigError, match=r"edited since this run began \(CONFIG"):
            go_on()
    stored = b"".join(file.read_bytes() for file in lab.out.rglob("*") if file.is_file())
    assert b"sk-from-the" not in stored and b"sk-written" not in stored


def test_a_session_notices_an_edit_between_its_sweeps(lab, define):
    cell = define()
    with Session(task=cell.chat, model="scripted/echo", out=lab.out) as session:
        session.sweep()
        session.sweep()
        cell.PROMPT = "Hi"
        with pytest.raises(ConfigError, match="PROMPT"):
            session.sweep()


def test_a_module_that_is_edited_but_not_reloaded_is_noticed_once_it_is(lab, monkeypatch):
    monkeypatch.syspath_prepend(lab.folder)
    lab.task("TEXT = 'old'\n@task\nasync def kept(params, episode): return {'said': TEXT}", "imported_task.py")
    module = __import__("imported_task")
    lab.task("TEXT = 'new'\n@task\nasync def kept(params, episode): return {'said': TEXT}", "imported_task.py")
    lab.run(task=module.kept, model="scripted/echo")
    module.TEXT = "new"
    with pytest.raises(ConfigError, match="TEXT"):
        lab.run(task=module.kept, model="scripted/echo")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["file", "-c"])
def test_a_script_goes_on_in_any_process_until_it_is_edited(lab, how):
    def play(text, hash_seed):
        (lab.folder / "script.py").write_text(text)
        command = [sys.executable, *(["-c", text] if how == "-c" else ["script.py"])]
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed), "SOME_API_KEY": f"sk-{hash_seed}"}
        return subprocess.run(command, cwd=lab.folder, env=environment, capture_output=True, text=True)

    longer = SWEEP.replace("range(2)", "range(3)")
    for hash_seed, sweeps in enumerate([SWEEP + longer, SWEEP + longer, longer.replace("(3)", "(4)")]):
        done = play(SCRIPT + sweeps, hash_seed)
        assert done.returncode == 0, done.stderr
    assert (
        "was edited since this run began (chat)" in play(SCRIPT.replace('"score": 1', '"score": 2') + SWEEP, 0).stderr
    )


def test_a_task_can_run_although_its_file_name_leads_to_other_text(lab):
    (page := lab.folder / "page.md").write_text("# A page\n\n@ (it is never closed\n")
    code = "from episweep import task\n\n@task\nasync def own(params, episode):\n    return {'won': True}\n"
    names = {"__name__": "__main__"}
    exec(compile(code, page, "exec"), names)
    assert lab.run(task=names["own"], model="scripted/echo").scored == 1
