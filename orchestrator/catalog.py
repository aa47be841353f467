"""This module finds the tasks and commands that the built-in studies declare, without loading their code."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from episweep.authoring.task import Task


def entries(kind: str) -> dict[str, tuple[str, str]]:
    """Every study's `TASKS` or `COMMANDS`, as name: (`module:attribute`, summary)."""
    studies = import_module("episweep.tasks")
    found = {}
    for study in pkgutil.iter_modules(studies.__path__, "episweep.tasks."):
        for name, entry in getattr(import_module(study.name), kind, {}).items() if study.ispkg else ():
            target, summary = (entry, "") if isinstance(entry, str) else entry
            found[name] = (f"{study.name}.{target}", summary)
    return found


def builtin_task(name: str) -> "Task[Any]":
    module, _, attribute = entries("TASKS")[name][0].partition(":")
    task: Task[Any] = getattr(import_module(module), attribute)
    return task
