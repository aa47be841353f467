"""This module has `episweep tasks`, `experiments` and `init`, which list what can be run and start a project."""

import inspect
import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from episweep import catalog
from episweep.authoring.task import Task, has_fields
from episweep.errors import ConfigError, unknown
from episweep.reports.grid import grid, terminal_width
from episweep.sweep import files, sources, typed
from episweep.sweep.blobs import Blobs
from episweep.sweep.cells import parameters
from episweep.terminal import inert, say


@click.command()
@click.argument("name", required=False)
def tasks(name: str | None) -> None:
    """List the built-in tasks. With a NAME, or a path/to/file.py, print that task's parameters."""
    if name is None:
        _print(
            "task", {each: _about(catalog.builtin_task(each)).partition("\n")[0] for each in catalog.entries("TASKS")}
        )
        say("For a task's parameters: episweep tasks NAME")
        return
    task, _ = sources.find(name.removeprefix("task="), None, Blobs(None))
    has_parameters = bool(parameters(task))
    facts = {
        "Task": f"{task.name}, version {task.version}",
        "Roles": ", ".join(role + " (a judge)" * (role in task.judges) for role in task.roles),
        "Scripted": ", ".join(f"scripted/{each}" for each in dict.fromkeys([*task.baselines, "echo"])),
    }
    lines = [_about(task), "\n".join(f"{label:<10}{text}" for label, text in facts.items() if text)]
    click.echo(inert("\n\n".join(filter(None, lines))) + "\n")
    if has_parameters:
        rows = _parameters(task.params_type, typed.defaults(task.params_type), "task")
        columns = zip(("parameter", "default", "takes"), zip(*rows, strict=True), strict=True)
        click.echo(grid([(heading, False, values) for heading, values in columns], terminal_width()))
    else:
        click.echo("It has no parameters.")


def _about(task: Task[Any]) -> str:
    return inspect.getdoc(task.play) or ""


def _parameters(kind: type[Any], defaults: Mapping[str, Any], parent: str) -> Iterator[tuple[str, str, str]]:
    for name, hint in typed.hints(kind).items():
        key, default = f"{parent}.{name}", defaults.get(name)
        if has_fields(hint):
            inner = {each: getattr(default, each) for each in typed.hints(hint)} if default else typed.defaults(hint)
            yield from _parameters(hint, inner, key)
        else:
            value = typed.dump(default, key)
            shown = value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield key, shown if name in defaults else "(required)", typed.describe(hint)


@click.command()
@click.argument("name", required=False)
def experiments(name: str | None) -> None:
    """List the ready-made experiments and those in ./conf/experiment. With a NAME, print its file.

    Run one with `episweep run experiment=NAME`, or save what this prints as a sweep file of your own.
    """
    known = files.options("experiment", [Path("conf")])
    if name is None:
        _print("experiment", {each: _description(files.text_of(path)) for each, path in sorted(known.items())})
        say("To see one: episweep experiments NAME. To run it: episweep run experiment=NAME")
    elif (name := name.removeprefix("experiment=")) in known:
        click.echo(inert(files.text_of(known[name])), nl=False)
    else:
        raise unknown("experiment", name, known)


def _description(text: str) -> str:
    first = next((line for line in text.splitlines() if line.strip() and "@package" not in line), "")
    return first.lstrip("# ") if first.startswith("#") else ""


def _print(kind: str, descriptions: Mapping[str, str]) -> None:
    click.echo(grid([(kind, False, list(descriptions)), ("about", False, [*descriptions.values()])], terminal_width()))


@click.command()
@click.argument("folder", default=".", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Write a task and a sweep file into FOLDER (default: here). No file is ever overwritten."""
    folder = folder.expanduser()
    starter = {folder / source.stem: source for source in sorted(files.SHIPPED.glob("starter/*.txt"))}
    if taken := [str(path) for path in starter if path.exists() or path.is_symlink()]:
        raise ConfigError(f"{' and '.join(taken)} would be overwritten. Name another folder: episweep init FOLDER")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in starter.items():
            with path.open("xb") as file:
                file.write(source.read_bytes())
            click.echo(inert(str(path)))
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}. Name another folder.") from error
    say(f"Next: {'' if folder == Path() else f'cd {shlex.quote(str(folder))} && '}episweep run sweep.yaml")
