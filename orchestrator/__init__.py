"""Episweep runs sweeps of multi-turn language-model experiments.

The names in `__all__` are the public Python interface. Every submodule is private, unless the manual names it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from episweep.version import __version__ as __version__

if TYPE_CHECKING:
    from episweep import stats
    from episweep.authoring.agent import Agent
    from episweep.authoring.episode import Episode
    from episweep.authoring.reply import Reply, Usage
    from episweep.authoring.report import Chart, Line, Note, Results, Table
    from episweep.authoring.task import Case, Setup, Task, task
    from episweep.authoring.tools import once
    from episweep.errors import ConfigError, ContextOverflow, Refusal, Stopped, ToolError, TooManyTurns, Unscorable
    from episweep.forking.command import fork
    from episweep.judging.commands import judge
    from episweep.results.tables import connect
    from episweep.runner import Summary
    from episweep.session import Played, Session, Trial, resume, run
    from episweep.sweep.cases import read_cases

__all__ = [
    "Agent",
    "Case",
    "Chart",
    "ConfigError",
    "ContextOverflow",
    "Episode",
    "Line",
    "Note",
    "Played",
    "Refusal",
    "Reply",
    "Results",
    "Session",
    "Setup",
    "Stopped",
    "Summary",
    "Table",
    "Task",
    "TooManyTurns",
    "ToolError",
    "Trial",
    "Unscorable",
    "Usage",
    "connect",
    "fork",
    "judge",
    "once",
    "read_cases",
    "resume",
    "run",
    "stats",
    "task",
]

# Lightest first: a task file that needs only `task` and `Episode` must not load the engine.
_HOMES = (
    "errors",
    "authoring.reply",
    "authoring.report",
    "authoring.episode",
    "authoring.task",
    "authoring.tools",
    "results.tables",
    "sweep.cases",
    "session",
    "forking.command",
    "judging.commands",
)


def __getattr__(name: str) -> Any:
    if name == "stats":
        return import_module("episweep.stats")
    if name in __all__:
        for home in _HOMES:
            if value := getattr(import_module(f"episweep.{home}"), name, None):
                return value
    raise AttributeError(f"module 'episweep' has no attribute {name!r}")
