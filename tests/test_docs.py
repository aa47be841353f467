"""Follows the manual as a reader does.

An `sh` block is run, and a `text` block is not, because it needs a key or another machine. A block that follows the
words "Save this as `NAME`" is saved, and any other Python block is run.
"""

import dataclasses
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import episweep
from episweep.cli import COMMANDS, main
from episweep.sweep import typed
from episweep.sweep.schema import EXPERIMENTAL, Operation
from support.lab import until

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", "docs/configuration.md", "docs/tasks.md", "docs/python.md", "docs/tools.md", "docs/tutorial.md"]
SANDBOX_PAGE = pytest.param("docs/sandbox.md", marks=pytest.mark.sandbox)
JUDGES_PAGE = pytest.param("docs/judges.md", marks=pytest.mark.slow)
ENDPOINT_PAGE = pytest.param("docs/endpoint.md", marks=pytest.mark.slow)
FORKS_PAGE = pytest.param("docs/forks.md", marks=pytest.mark.slow)
BLOCK = re.compile(r"([^\n]*)\n+```(\w+)\n(.*?)```", re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def commands(code):
    return [words for line in code.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def perform(words):
    if words[0] == "cd":
        return os.chdir(words[1])
    assert words[0] == "episweep"
    result = CliRunner().invoke(main, words[1:], catch_exceptions=False)
    assert result.exit_code == 0 and result.stdout.strip(), f"{words}\n{result.stderr}"
    if words[1] == "sql":
        assert len(result.stdout.splitlines()) > 2, f"{words} finds no rows"
    return None


def kill_midway(lab, words):
    lab.folder = Path.cwd()
    process = lab.start(*words[1:])
    until(lambda: any(log.stat().st_size > 100_000 for log in lab.folder.glob("runs/*/journal/*.log")))
    process.kill()
    assert process.wait() == -9


@pytest.mark.parametrize(
    "page",
    [
        *PAGES[:-1],
        pytest.param(PAGES[-1], marks=pytest.mark.slow),
        SANDBOX_PAGE,
        ENDPOINT_PAGE,
        FORKS_PAGE,
        JUDGES_PAGE,
    ],
)
def test_a_pages_commands_and_code_work_in_an_empty_folder(page, lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    monkeypatch.setattr(sys, "path", sys.path[:])
    done = 0
    for before, language, code in BLOCK.findall(text_of(page)):
        if saved := re.search(r"Save \w+ as `(.+?)`", before):
            (path := Path(saved[1])).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page, "exec"), {"__name__": "__main__"})
        elif language == "sh":
            for words in commands(code):
                kill_midway(lab, words) if "kills" in before else perform(words)
        done += language != "text"
    assert done >= 2 and any(Path().glob("runs/*/episodes/**/*.parquet"))


def test_the_page_on_edits_shows_what_its_commands_print(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    monkeypatch.setattr("episweep.terminal.is_command", True)
    task, printed = Path(shutil.copy(ROOT / "examples/debrief.py", ".")), ""
    for before, language, code in BLOCK.findall(text_of("docs/edits.md")):
        if edit := re.search(r"replace `(.+?)` by `(.+?)`", before):
            task.write_text(task.read_text().replace(*edit.groups()))
        typed_in, _, shown = code.removeprefix("$ ").partition("\n") if language == "text" else (code, "", "")
        for words in commands(typed_in):
            result = CliRunner().invoke(main, words[1:], catch_exceptions=False)
            assert result.exit_code == 2 * shown.startswith("Error") and shown in result.output, result.output
            printed += result.output
    assert re.search(r"reused +544", printed) and "10 episodes have a twin" in printed


def test_the_readmes_commands_that_need_a_key_are_valid_sweeps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = (
        words for _, kind, code in BLOCK.findall(text_of("README.md")) if kind == "text" for words in commands(code)
    )
    sweeps = [words[2:] for words in shown if words[:2] == ["episweep", "run"]]
    assert sweeps
    for settings in sweeps:
        perform(["episweep", "plan", *settings])


def defaults(section, prefix=""):
    for name, value in vars(section).items():
        if dataclasses.is_dataclass(value):
            yield from defaults(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(typed.dump(value, name)).strip('"')


def test_the_reference_has_every_command_and_every_key_with_its_default():
    page = text_of("docs/configuration.md")
    rows = re.findall(r"^\| (`.+?`) \| `(.+?)` \|", page.partition("## Operational")[2].partition("\n## ")[0], re.M)
    assert {key: default for keys, default in rows for key in re.findall("`(.+?)`", keys)} == dict(
        defaults(Operation())
    )
    assert [name for name in COMMANDS if f"`episweep {name}" not in page] == []
    assert [key for key in EXPERIMENTAL if f"| `{key}" not in page] == []


def test_the_reference_has_every_field_of_a_plan():
    plan = json.loads(CliRunner().invoke(main, ["plan", "task=is_word", "model=scripted/echo", "--json"]).stdout)
    assert [name for name in [*plan, *plan["cells"][0]] if f"`{name}`" not in text_of("docs/configuration.md")] == []


def test_the_manual_names_the_whole_python_interface():
    manual = text_of("docs/tasks.md") + text_of("docs/python.md")
    names = [f"episode.{name}" for name in vars(episweep.Episode) if not name.startswith("_")]
    names += [f"session.{name}" for name in vars(episweep.Session) if not name.startswith("_")]
    for kind in (episweep.Task, episweep.Summary, episweep.Played, episweep.Trial):
        names += [field.name for field in dataclasses.fields(kind)]
    assert [name for name in [*episweep.__all__, *names] if not re.search(rf"`[^`\n]*\b{name}\b", manual)] == []


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", text_of(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_page_on_statistics_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks, names = BLOCK.findall(text_of("docs/statistics.md")), {}
    for code in (code for _, language, code in blocks if language == "python"):
        exec(code, names)
    assert capsys.readouterr().out == "".join(code for _, language, code in blocks if language == "text")
    assert [name for name in episweep.stats.__all__ if f"`{name}" not in text_of("docs/statistics.md")] == []


def test_the_test_that_the_page_on_tools_shows_passes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task, test = (code for _, language, code in BLOCK.findall(text_of("docs/tools.md")) if language == "python")
    Path("returns.py").write_text(task, encoding="utf-8")
    exec(test, names := {})
    names["test_a_helpful_clerk_solves_the_case"](tmp_path)
