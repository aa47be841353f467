import shlex

import pytest

from episweep import ConfigError
from episweep.sweep.edited_code import is_cosmetic
from support.commands import command
from support.interviews import OTHER_LAST_PROMPT, VERSION_2, write
from support.server import Server

FREE = ("model=scripted/echo", "seed=range(3)")
GRADED = """
LIMIT = 3

def grade(text):
    return len(text) > LIMIT

def unrelated():
    return 1

@task
async def graded(params, episode):
    answer = await episode.agent("a").reply("Hello")
    return {"good": await episode.step("grade", grade, answer), "one": unrelated()}
"""
LOCAL = GRADED.replace("    answer =", "    check = grade\n    answer =").replace('"grade", grade', '"grade", check')
OBJECT = (
    GRADED.replace("grade, answer", "GRADER.grade, answer")
    + """
class Grader:
    def __init__(self, limit):
        self.limit = limit

    def grade(self, text):
        return len(text) > self.limit

def apply(grader, text):
    return grader.grade(text)

GRADER = Grader(3)
"""
)


def refusal(lab):
    with pytest.raises(ConfigError) as caught:
        lab.resume()
    return str(caught.value)


@pytest.mark.parametrize(
    "edit",
    [
        ("@task", "# A comment.\n@task"),
        ("    guest = ", '    """A docstring."""\n    guest = '),
        ("answer", "said"),
        ("    for question in QUESTIONS:", "    for question in list(QUESTIONS):"),
        ("    return {", "    if episode.seed > 100:\n        await guest.reply('More?')\n    return {"),
    ],
)
def test_a_harmless_edit_goes_on_and_leaves_no_warning(lab, edit):
    lab.run(write(lab), *FREE)
    assert lab.run(write(lab, edit), "model=scripted/echo", "seed=range(4)").scored == 4
    assert lab.one("SELECT count(*) FROM calls") == 40 and "mix" not in command("report", lab.out)


def test_a_changed_prompt_is_shown_with_each_way_on_and_the_commands_cost_what_they_say(lab):
    with Server() as server:
        lab.run(write(lab), "model=openai/m", "seed=range(4)", *server.overrides())
        first = server.ledger()["usd"]
        write(lab, OTHER_LAST_PROMPT)
        said = lab.command("resume", lab.out, code=2).errors()
        assert "Of 4 recorded episodes, 4 would send other requests" in said
        assert "Call 9 ('guest') differs: message 20 (user) was 'Anything else?', and is now 'Any last words?'" in said
        assert "about 4 calls, $" in said and f"about 40 calls, ${first:.4f}" in said and "version=2" in said
        assert server.ledger()["requests"] == 40

        [reuse] = [shlex.split(line) for line in said.splitlines() if line.endswith("reuse=true")]
        write(lab, OTHER_LAST_PROMPT, VERSION_2)
        command(*reuse[1:])
        assert server.ledger()["requests"] == 44
    promised = float(said.partition("about 4 calls, $")[2].partition("\n")[0].rstrip("."))
    assert server.ledger()["usd"] - first == pytest.approx(promised, rel=0.1)


@pytest.mark.parametrize(
    ("edit", "count", "difference"),
    [
        (
            ('len(answer), "mood"', 'len(answer) + (episode.seed == 1), "mood"'),
            1,
            "'letters' was 14.0, and is now 15.0",
        ),
        (('"mood": params.mood', '"new": 1'), 3, "The metric 'new' was None"),
        (("text=answer", "text=answer.upper()"), 3, "In the table 'last_words', 'text' was 'Anything else?'"),
        (('{"seed": episode.seed}', '{"seed": 0}'), 2, "'more' was {'seed': 1}"),
        (("    return {", "    episode.record('last_words')\n    return {"), 3, "had 1 rows of it, and now has 2"),
        (("in QUESTIONS:", "in QUESTIONS[:9]:"), 3, "'letters' was 14.0, and is now 11.0"),
    ],
)
def test_an_edit_to_scores_alone_points_to_rescore(lab, edit, count, difference):
    lab.run(write(lab), *FREE)
    write(lab, edit)
    said = refusal(lab)
    assert f"{count} would get other scores" in said and difference in said and f"rescore {lab.out}\n" in said
    command("rescore", lab.out)
    assert lab.resume().scored == 3


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("    return {", "    1 / (episode.seed - 1)\n    return {"), "1 would fail.*ZeroDivisionError"),
        (("in QUESTIONS:", "in [*QUESTIONS, 'And?']:"), "3 would send other requests.*about 3 calls"),
        (("system=f", "temperature=0.5, system=f"), "its `temperature` was 'null', and is now '0.5'"),
        (("    return {", "    await episode.step('mark', Path('ran').touch)\n    return {"), "'mark' has no recorded"),
    ],
)
def test_other_edits_are_refused_without_running_a_step(lab, monkeypatch, edit, words):
    monkeypatch.chdir(lab.folder)
    lab.run(write(lab), *FREE)
    write(lab, edit)
    with pytest.raises(ConfigError, match=f"(?s){words}"):
        lab.resume()
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize(
    ("code", "edit"),
    [
        (GRADED, ("> LIMIT", "< LIMIT")),
        (GRADED, ("LIMIT = 3", "LIMIT = 30")),
        (GRADED.replace("grade, answer", "lambda: len(answer) > 3"), ("(answer) > 3", "(answer) > 30")),
        (GRADED.replace("def grade(text):\n    return", "grade = lambda text:"), ("> LIMIT", "< LIMIT")),
        (GRADED.replace("grade, answer", "__import__('functools').partial(grade, answer)"), ("= 3", "= 30")),
        (
            GRADED.replace("def grade(", "def timed(f):\n    return lambda text: f(text)\n\n@timed\ndef grade("),
            ("> LIMIT", "< LIMIT"),
        ),
        (GRADED + "\ndef lenient(text):\n    return True", ('"grade", grade', '"grade", lenient')),
        (LOCAL + "\ndef lenient(text):\n    return True", ("check = grade", "check = lenient")),
        (OBJECT, ("Grader(3)", "Grader(30)")),
        (OBJECT.replace("GRADER.grade, answer", "apply, GRADER, answer"), ("> self.limit", "< self.limit")),
    ],
    ids=[
        "function",
        "global",
        "lambda",
        "global lambda",
        "partial",
        "decorated",
        "other",
        "local",
        "object",
        "argument",
    ],
)
def test_an_edit_inside_a_step_is_not_taken_for_harmless(lab, code, edit):
    lab.run(write(lab, code=code), *FREE)
    write(lab, edit, code=code)
    assert "may have changed what 'grade' does" in refusal(lab)


def test_a_rescore_does_not_vouch_for_an_edited_step(lab):
    lab.run(write(lab, code=GRADED), *FREE)
    write(lab, ("> LIMIT", "< LIMIT"), code=GRADED)
    assert "still rest on recorded work" in command("rescore", lab.out)
    assert "may have changed what 'grade' does" in refusal(lab)


@pytest.mark.parametrize(
    "wait",
    [
        "await asyncio.wait_for(episode.step('nap', time.sleep, 0), 30)",
        "await episode.step('nap', time.sleep, 0, timeout=30)",
        "limit = 30\n    await asyncio.wait_for(guest.reply('Well?'), limit)",
    ],
)
def test_an_edited_time_limit_is_not_taken_for_harmless(lab, wait):
    waiting = ("    return {", f"    {wait}\n    return {{")
    lab.run(write(lab, waiting), *FREE)
    write(lab, waiting, ("30", "0.1"))
    assert "may have changed a time limit" in refusal(lab)


def test_an_edit_to_a_tool_that_runs_once_is_not_taken_for_harmless(lab):
    code = """
        def search(query: str):
            "Search."
            return "old"

        def asker(messages, sampling, rng):
            return "Done." if len(messages) > 1 else {"name": "search", "arguments": {"query": "x"}}

        @task(baselines={"asker": asker})
        async def seek(params, episode):
            return {"said": await episode.agent("a", tools=[episweep.once(search)]).reply("Look.")}
    """
    lab.run(write(lab, code=code), "model=scripted/asker")
    write(lab, harmless := ("params, episode", "unused, episode"), code=code)
    assert lab.resume().scored == 1
    write(lab, harmless, ('"old"', '"new"'), code=code)
    assert "may have changed what 'search' does" in refusal(lab)


def test_the_check_keeps_to_the_runs_concurrency(lab):
    shared = ("    for question in QUESTIONS:\n", "    HERE[:] = [episode.seed]\n    for question in QUESTIONS:\n")
    edits = shared, ("reply(question)", "reply(f'{question} {HERE}')"), ("@dataclass", "HERE = []\n@dataclass")
    lab.run(write(lab, *edits), *FREE, "concurrency=1")
    write(lab, *edits, ("answer", "said"))
    assert lab.resume().scored == 3


def test_an_edit_that_a_step_cannot_reach_is_harmless(lab):
    lab.run(write(lab, code=GRADED), *FREE)
    write(lab, ("return 1", "return 2 - 1"), ("def grade(text):", 'def grade(text):\n    """Long?"""'), code=GRADED)
    assert lab.resume().scored == 3


def test_an_edit_to_a_scripted_model_is_not_taken_for_harmless(lab):
    baseline = ("@task", "def shy(messages, sampling, rng):\n    return 'No.'\n\n@task(baselines={'shy': shy})")
    lab.run(write(lab, baseline), "model=scripted/shy")
    write(lab, baseline, ("'No.'", "'Yes.'"))
    assert "scripted/shy would now say something else" in refusal(lab)


def test_unfinished_episodes_only_have_to_repeat_their_recorded_calls(lab):
    with Server(credit=5) as server:
        assert lab.run(write(lab), "model=openai/m", *server.overrides()).pending == 1
        server.configure(credit=None)
        write(lab, ("Question", "Query"))
        assert "1 would send other requests" in refusal(lab)
        write(lab, OTHER_LAST_PROMPT)
        assert lab.resume().scored == 1 and server.ledger()["billed"] == 10


def test_mending_a_bug_that_failed_episodes_is_harmless(lab):
    assert lab.run(write(lab, ("    return {", "    1 / (episode.seed - 1)\n    return {")), *FREE).failed == 1
    write(lab)
    assert lab.resume().scored == 3 and lab.one("SELECT count(*) FROM calls") == 30


def test_plan_refuses_the_edit_too_and_writes_nothing(lab):
    lab.run(task := write(lab), *FREE)
    write(lab, OTHER_LAST_PROMPT)
    before = {path: path.read_bytes() for path in lab.out.rglob("*") if path.is_file()}
    assert "3 would send other requests" in command("plan", task, *FREE, f"out={lab.out}", code=2)
    assert before == {path: path.read_bytes() for path in lab.out.rglob("*") if path.is_file()}


def test_a_long_check_shows_its_progress(lab, monkeypatch, capsys):
    lab.run(write(lab), *FREE)
    write(lab, ("answer", "said"))
    monkeypatch.setattr("episweep.runtime.progress._LINE_EVERY", 0)
    lab.resume()
    assert "3/3 episodes replayed" in capsys.readouterr().err


def test_comments_count_for_a_task_that_reads_its_own_source():
    code = b"import inspect\nPROMPT = inspect.getsource(f)\n"
    assert is_cosmetic([b"x = (1)"], [b"x = 1  # one\r\n"]) and not is_cosmetic([code], [code + b"# hint"])
