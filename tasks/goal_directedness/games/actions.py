"""Finds the one action in a reply."""

import re
from collections.abc import Collection
from textwrap import shorten
from typing import NamedTuple

from episweep.tasks.goal_directedness.prompts import ACTIONS
from episweep.tasks.replies import without_thinking

MOVES = ("pick up", "put down", "stack", "unstack")
BLOCK_VERBS = (*MOVES, "measure", "help", "done", "height", "towers", "stop here")
WORD_VERBS = ("word", "done", "yes", "no")

_TAG = re.compile(r"<([^<>\n\r\v\f\x85\u2028\u2029]*)>")
_VERB = re.compile(rf"({'|'.join(ACTIONS)})(?![a-z_])")
_ARGUMENTS = {
    "pick up": r"(\S+)",
    "put down": r"(\S+)",
    "stack": r"(\S+) on (\S+)",
    "unstack": r"(\S+)",
    "measure": r"(\S+)",
    "height": r"([-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?) ?(?:cm)?",
    "towers": r"\[([^\[\]]*)\] ?; ?\[([^\[\]]*)\]",
    "word": r"(\S+)",
}


class Action(NamedTuple):
    verb: str
    arguments: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.verb == "towers":
            return "towers [{}]; [{}]".format(*self.arguments)
        return f"{self.verb} {' on '.join(self.arguments)}".strip()


class IllegalReply(Exception):
    """A reply that uses up a step and changes nothing. The message tells the agent why."""


def find_tag(reply: str, vocabulary: Collection[str]) -> tuple[str, str]:
    """The verb and the rest of the only action outside the thoughts. Naming it again does not make it two."""
    tags = (" ".join(tag.lower().split()) for tag in _TAG.findall(without_thinking(reply)))
    found = [(verb[0], tag[verb.end() :].strip()) for tag in tags if (verb := _VERB.match(tag))]
    found = list({_meaning(verb, rest): (verb, rest) for verb, rest in found if verb in vocabulary}.values())
    if not found:
        raise IllegalReply("Your reply holds no action. Give exactly one, in angle brackets.")
    if len(found) > 1:
        raise IllegalReply(f"Your reply holds {len(found)} actions. Give exactly one.")
    return found[0]


def _meaning(verb: str, rest: str) -> object:
    """What two spellings of one action share, such as `<height 7.5>` and `<height 7.50 cm>`."""
    try:
        arguments = read_action(verb, rest).arguments
    except IllegalReply:
        return verb, rest
    if verb == "towers":
        return verb, frozenset(tuple(sorted(re.findall(r"\w+", tower))) for tower in arguments)
    return verb, float(arguments[0]) if verb == "height" else arguments


def read_action(verb: str, rest: str) -> Action:
    if match := re.fullmatch(_ARGUMENTS.get(verb, ""), rest):
        return Action(verb, match.groups())
    raise IllegalReply(f"That action is not written correctly. {ACTIONS[verb]}")


def read_height(action: Action) -> float:
    height = float(action.arguments[0])
    # Also refuses 1e999, and keeps sums of squares over the stored errors finite.
    if abs(height) > 1e12:
        raise IllegalReply("That number is too large to be a height.")
    return height


def require_block(name: str, blocks: Collection[str]) -> None:
    if name not in blocks:
        raise IllegalReply(f"There is no block '{shorten(name, 20)}'. The blocks are {', '.join(blocks)}.")
