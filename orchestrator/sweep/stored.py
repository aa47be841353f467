"""This module defines the settings that a run remembers from one command to the next."""

from typing import Any

import msgspec
from msgspec import Struct

from episweep.storage.plan import Plan
from episweep.sweep.sources import TaskSource


class StoredSettings(Struct):
    """This is the content of `Plan.settings`: what later commands need to know without being told again.

    Each model keeps the `api` group as it stood when the model was last named, so that sweeps of one run can use
    different servers. Replies from before a task's `accepted` time need not be asked for again in a replay.

    `code_since` is when a task's present code took the place of other code. `edited` has the times at which episodes
    went on with other code, until a `rescore` shows that all agree.
    """

    operation: dict[str, Any] = {}
    shared_apis: dict[str, dict[str, Any]] = {}
    own_apis: dict[str, dict[str, Any]] = {}
    sources: dict[str, TaskSource] = {}
    accepted: dict[str, float] = {}
    code_since: dict[str, float] = {}
    edited: dict[str, list[float]] = {}
    twins: list[str] = []
    resume_with: list[str] | None = None
    directory: str | None = None


def settings_of(plan: Plan) -> StoredSettings:
    return msgspec.convert(plan.settings, StoredSettings)
