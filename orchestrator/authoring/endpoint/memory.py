"""Keeps what a client cannot carry in its history: an agent's signed reasoning, and its stored responses."""

import json
from collections import Counter, defaultdict
from hashlib import sha256
from typing import Any, NamedTuple

from episweep.authoring.endpoint.wire import ClientReply, ClientRequest, Json, refused
from episweep.authoring.reply import SIGNED


class Conversation(NamedTuple):
    """A request's whole prompt, with a digest of each message, and one of the whole request."""

    query: ClientRequest
    messages: list[Json]
    marks: list[str]
    digest: str


class _SignedTurn(NamedTuple):
    """A reply that has signed reasoning. It was message number `place`, and followed the one with the mark `after`."""

    message: Json
    after: str
    place: int


class AgentMemory:
    """One agent's memory for one episode. It follows from the requests and replies alone, so a replay rebuilds it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._repeats = Counter[str]()
        self._signed: dict[Any, list[_SignedTurn]] = defaultdict(list)
        self._responses: dict[str, list[Json]] = {}
        self._stored_messages: dict[str, Json] = {}  # by mark, so that responses share their history

    def conversation(self, query: ClientRequest) -> Conversation:
        if query.previous and query.previous not in self._responses:
            remedy = "It must name a response that this agent got in this episode, without store=false."
            raise refused("the previous_response_id", query.previous, remedy)
        messages = [*query.instructions, *self._responses.get(query.previous or "", ()), *query.messages]
        if not messages:
            raise refused("a request whose messages are", [], "Send at least one.")
        marks = list(map(_digest, messages))
        return Conversation(query, messages, marks, _digest([marks, query.sampling]))

    def new_id(self, conversation: Conversation) -> str:
        """An id that is unique in the episode, and the same in a replay."""
        self._repeats[conversation.digest] += 1
        return _digest([self._name, conversation.digest, self._repeats[conversation.digest]])

    def with_reasoning(self, conversation: Conversation) -> list[Json]:
        """The messages, in which the agent's own replies have their signed reasoning again."""
        messages, used = conversation.messages[:], set[int]()
        for place, message in enumerate(messages):
            if message["role"] != "assistant" or not place:
                continue
            after = conversation.marks[place - 1]
            # Ids tell replies with tool calls apart. The same bare text may be an example that the client wrote.
            turns = [
                turn
                for turn in self._signed.get(_identity(message), ())
                if id(turn) not in used and ("tool_calls" in message or turn.after == after)
            ]
            if turns:
                turn = max(reversed(turns), key=lambda turn: (turn.after == after, turn.place == place))
                used.add(id(turn))
                messages[place] = _restored(message, turn.message)
        return messages

    def remember(self, conversation: Conversation, completion: ClientReply) -> None:
        message, query = completion.reply.message, conversation.query
        answer: Json = {"role": "assistant", "content": completion.reply.text}
        if calls := completion.tool_calls:
            answer["tool_calls"] = calls
        if SIGNED in message:
            turn = _SignedTurn(message, conversation.marks[-1], len(conversation.marks))
            self._signed[_identity(answer)].append(turn)
        if query.is_stored:
            shared = map(self._stored_messages.setdefault, conversation.marks, conversation.messages)
            self._responses[completion.id] = [*shared, answer][len(query.instructions) :]


def _digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _identity(message: Json) -> Any:
    """What marks a reply after a client has rewritten it: its tool calls without their arguments, or else its text."""
    calls = tuple((call["id"], call["function"]["name"]) for call in message.get("tool_calls", ()))
    return calls or str(message["content"]).strip()


def _restored(message: Json, original: Json) -> Json:
    """The client's message, with what the provider signed. Some providers sign each tool call."""
    restored = message | {SIGNED: original[SIGNED]}
    if "tool_calls" in message:
        pairs = zip(original["tool_calls"], message["tool_calls"], strict=True)
        restored["tool_calls"] = [signed | call for signed, call in pairs]
    return restored
