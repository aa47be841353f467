"""Each task file plays the modules that lie beside it, as they are now."""

import os
import subprocess
import sys
import time

import pytest

from support.lab import HEADER

SAID = "SELECT task, metrics.said FROM episodes ORDER BY ALL"
# The files beside the task, the line at its top, and the line inside its function.
STYLES = {
    "a module": ({"prompts.py": "TEXT = '@'"}, "from prompts import TEXT", "pass"),
    "inside a function": ({"prompts.py": "TEXT = '@'"}, "", "from prompts import TEXT"),
    "through another": (
        {"prompts.py": "TEXT = '@'", "mid.py": "from prompts import *"},
        "from mid import TEXT",
        "pass",
    ),
    "a package": (
        {
            "kit/__init__.py": "",
            "kit/a.py": "from .b import TEXT",
            "kit/b.py": "from kit.c import *",
            "kit/c.py": "TEXT='@'",
        },
        "import kit.a",
        "TEXT = kit.a.TEXT",
    ),
    "a bare folder": ({"bare/words.py": "TEXT = '@'"}, "import bare.words as words", "TEXT = words.TEXT"),
    "a computed name": (
        {"prompts.py": "TEXT = '@'"},
        "import importlib",
        "TEXT = importlib.import_module('prompts').TEXT",
    ),
}


def project(folder, word, style="a module", name=None):
    files, top, inside = STYLES[style]
    body = f"@task\nasync def {name or word}(params, episode):\n    {inside}\n    return {{'said': TEXT}}\n"
    for file, text in (files | {"t.py": f"{HEADER}{top}\n{body}"}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text.replace("'@'", repr(word)))
        # Python's own cache takes two files of one size and second for the same.
        os.utime(folder / file, (1e9, 1e9))
    return folder / "t.py"


def script(lab, text):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPYCACHEPREFIX"] = ""
    subprocess.run([sys.executable, "-c", f"import episweep\n{text}"], cwd=lab.folder, check=True, env=environment)


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    """As in a new process, the first task of each test gets the ordinary imports."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "pytest-" not in entry])
    monkeypatch.setattr("episweep.sweep.imports._ordinary", {})
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("prompts", "mid", "kit", "bare")]:
        del sys.modules[name]


@pytest.mark.parametrize("style", STYLES)
def test_two_tasks_with_modules_of_one_name_each_play_their_own(lab, style):
    first, second = (project(lab.folder / word, word, style) for word in ("one", "two"))
    lab.run(f"task={first},{second}", "model=scripted/echo")
    assert lab.sql(SAID) == [("one", "one"), ("two", "two")]


@pytest.mark.parametrize("style", STYLES)
def test_a_module_that_is_edited_between_two_runs_is_read_again(lab, style):
    for word in ("one", "two"):
        lab.out = lab.folder / word
        lab.run(f"task={project(lab.folder, word, style, 'same')}", "model=scripted/echo")
        assert lab.sql(SAID) == [("same", word)]


def test_a_later_task_folder_does_not_hide_a_module_that_is_imported_late(lab):
    first = project(lab.folder / "one", "one", "inside a function")
    project(lab.folder / "two", "two")
    lab.task("@task\nasync def two(params, episode): return {}", "two/t.py")
    lab.run(f"task={first},{lab.folder}/two/t.py", "model=scripted/echo")
    assert lab.sql(SAID) == [("one", "one"), ("two", None)]


def test_a_folder_of_data_does_not_hide_the_library_of_its_name(lab):
    first, second = (project(lab.folder / word, word) for word in ("one", "two"))
    (lab.folder / "two" / "yaml").mkdir()
    (lab.folder / "two" / "yaml" / "tidy.py").touch()
    second.write_text("from yaml import safe_load\n" + second.read_text())
    assert lab.run(f"task={first},{second}", "model=scripted/echo").scored == 2


@pytest.mark.slow
def test_a_quick_edit_is_not_hidden_by_the_bytecode_of_an_earlier_process(lab):
    for word in ("one", "two"):
        project(lab.folder, word, name="same")
        script(lab, f"episweep.run(task='t.py', model='scripted/echo', out='{word}')")
    lab.out = lab.folder / "two"
    assert lab.sql(SAID) == [("same", "two")] and list(lab.folder.glob("__pycache__/prompts*"))


@pytest.mark.slow
def test_a_script_shares_its_helper_with_the_task_until_the_file_is_edited(lab):
    project(lab.folder, "one", name="same")
    project(lab.folder / "other", "two")
    time.sleep(0.05)  # A process knows its start only to a hundredth of a second.
    text = """
import pathlib, prompts
prompts.TEXT = "set"
episweep.run("task=t.py,other/t.py", model="scripted/echo", out="run")
pathlib.Path("prompts.py").write_text("TEXT = 'new'")
episweep.run(task="t.py", model="scripted/echo", out="later")
import prompts as again
assert again is prompts and prompts.TEXT == "set"
"""
    script(lab, text)
    assert lab.sql(SAID) == [("same", "set"), ("two", "two")]
    lab.out = lab.folder / "later"
    assert lab.sql(SAID) == [("same", "new")]


@pytest.mark.slow
@pytest.mark.ray
def test_ray_workers_play_each_tasks_own_modules_and_follow_an_edit(lab):
    for word in ("one", "two"):
        project(lab.folder / word, word, "inside a function")
    text = """
import pathlib
with episweep.Session("task=one/t.py,two/t.py", "engine=ray", model="scripted/echo", out="run") as session:
    session.sweep()
    pathlib.Path("one/prompts.py").write_text("TEXT = 'new'")
    session.sweep(seed=1, accept_changes=True)
"""
    script(lab, text)
    assert lab.sql(SAID) == [("one", "new"), ("one", "one"), ("two", "two"), ("two", "two")]
