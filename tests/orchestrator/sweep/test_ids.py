"""An id changes with what changes results, and with nothing else."""

import shutil

import pytest

from episweep import ConfigError
from support.lab import TALK
from support.sweeps import Sweep

pytestmark = pytest.mark.usefixtures("write")
BASE = ("task=kinds.py", "model=openai/m")
FREE = ("task=talk.py", "model=scripted/echo")


def setups(*settings):
    return {cell.setup for cell in Sweep(*BASE, *settings).cells}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("task.turns=2,3 model=openai/a,openai/b", "model=openai/b,openai/a task.turns=3,2,2"),
        ("task.heat=1e-1", "task.heat=0.1"),
        ("task.heat=1 sampling.top_p=1 sampling.min_x=2", "sampling.min_x=2.0 task.heat=1.0 sampling.top_p=1.0"),
        ("task.weights={1:1,2:3}", "task.weights.2=3 task.weights.1=1"),
        ("", "task.turns=4 task.buyer.limit=3 task.mood=calm"),
        ("", "roles.speaker=openai/m"),
        ("sampling.top_p=0.5", "model=alias models.alias.id=openai/m models.alias.sampling.top_p=0.5"),
        ("", "api.base_url=http://localhost:1 api.rpm=5 budget.usd=1 concurrency=2 engine=ray out=x seed=7"),
    ],
)
def test_other_spellings_and_operational_keys_keep_the_id(one, other):
    assert setups(*one.split()) == setups(*other.split())


def test_whatever_changes_results_changes_the_id():
    changes = ["task.turns=5", "task.buyer.limit=5", "model=openai/n", "roles.speaker=openai/n", "sampling.top_p=0.5"]
    changes += ["task.topics=[a,b]", "task.topics=[b,a]", "task.label=1.10", "task.label=1.1", "seed=0"]
    assert len({setup for change in changes for setup in setups(change)}) == len(changes)


def test_ids_never_change_between_releases():
    assert setups("task.turns=2", "sampling.temperature=0.5") == {"a0aa98f1c93f"}


def test_a_file_counts_by_its_content(write):
    first = setups(f"task.notes={write('a.txt', 'one')}")
    assert first == setups(f"task.notes={write('moved/b.txt', 'one')}") != setups(f"task.notes={write('a.txt', 'two')}")


def test_one_model_on_two_servers_is_two_models():
    entries = [f"models.{name}.{key}" for name in "ab" for key in ("id=openai/m", f"api.base_url=http://{name}.test")]
    assert len(setups("model=a,b", *entries)) == 2


def test_a_moved_project_buys_nothing_again(lab):
    lab.run(*FREE)
    (lab.folder / "moved").mkdir()
    shutil.move("talk.py", "moved/renamed.py")
    with pytest.raises(ConfigError, match="Name it again"):
        lab.resume()
    assert lab.resume("task=moved/renamed.py").scored == 1 and lab.one("SELECT count(*) FROM calls") == 4


def test_an_edited_task_needs_a_new_version_or_consent(lab):
    lab.run(*FREE)
    lab.task(TALK.replace("Host.", "Be brief."), "talk.py")
    for go_on in (lab.resume, lambda: lab.run(*FREE, "seed=1")):
        with pytest.raises(ConfigError, match=r"(?s)edited.*talk\.py.*accept_changes=true"):
            go_on()
    lab.run(*FREE, "seed=0,1", "accept_changes=true")
    assert lab.one("SELECT count(DISTINCT cell_id), count(*) FROM episodes") == (1, 2)
    lab.task(TALK.replace("@task", "@task(version=2)"), "talk.py")
    lab.resume()
    assert lab.one("SELECT count(DISTINCT cell_id), count(*) FROM episodes") == (2, 4)


def test_an_edit_to_a_module_beside_the_task_is_noticed(lab, write):
    write("wording_of_the_test.py", "HELLO = 'Hello'")
    code = "import wording_of_the_test\n" + TALK.replace('"Host."', "wording_of_the_test.HELLO")
    lab.run(task := lab.task(code), "model=scripted/echo")
    write("wording_of_the_test.py", "HELLO = 'Go away'")
    with pytest.raises(ConfigError, match=r"wording_of_the_test\.py"):
        lab.run(task, "model=scripted/echo")


def test_a_new_parameter_with_a_default_keeps_old_ids(lab):
    before = Sweep(*FREE).ids
    lab.task(TALK.replace("    heat:", "    tone: str = 'plain'\n    heat:"), "talk.py")
    assert before == Sweep(*FREE).ids != Sweep(*FREE, "task.tone=sharp").ids


def test_a_changed_default_makes_new_episodes_and_keeps_the_old_ones(lab):
    lab.run(*FREE)
    lab.task(TALK.replace("turns: int = 4", "turns: int = 2"), "talk.py")
    lab.run(*FREE, "accept_changes=true")
    lab.run(*FREE, "task.turns=2,4")
    assert lab.sql("SELECT params.turns, calls FROM episodes ORDER BY ALL") == [(2, 2), (4, 4)]
    assert lab.one("SELECT count(*) FROM calls") == 6
