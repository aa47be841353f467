"""Turns the exception that ended an episode into its cause and its stored text."""

import time
import traceback
from collections.abc import Callable, Iterator

from episweep.errors import ContextOverflow, Refusal, Unscorable
from episweep.storage.records import Ended
from episweep.worker import step_errors
from episweep.worker.watchdog import EpisodeOverdue

_CAUSES = {
    Refusal: "refusal",
    ContextOverflow: "context_overflow",
    Unscorable: "unscorable",
    EpisodeOverdue: "episode_timeout",
}
_OVERDUE = "Its code held the event loop for longer than episode_timeout. If meant, raise that."


def ending(episode: str, error: BaseException, hide_keys: Callable[[str], str]) -> Ended:
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    details = hide_keys("".join(traceback.format_exception(type(error), error, frames)))
    error = _first_of_group(error)
    cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "exception")
    line = _OVERDUE if cause == "episode_timeout" else step_errors.summary(error)
    return Ended(episode, time.time(), cause=cause, error=hide_keys(line)[:2000], traceback=details[-20_000:])


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it. `raise first from last` makes a circle of them."""
    seen: set[int] = set()
    while error is not None and id(error := _first_of_group(error)) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _first_of_group(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
