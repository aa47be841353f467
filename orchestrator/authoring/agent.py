"""An agent: one speaker of an episode, with a model, a history and perhaps tools."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, overload

from episweep.authoring.reply import GrowingPrompt, Message, Reply
from episweep.authoring.schemas import Misfit, Schema, answer_schema
from episweep.authoring.toolbox import RunTool, Toolbox, sendable, well_formed
from episweep.errors import TooManyTurns, Unscorable

T = TypeVar("T")
_ANSWER_ATTEMPTS = 3
_NO_RESULT = "Error: This call has no result."


class Channel(Protocol):
    """One agent's way to its model. A fork's `changes` replace sampling where a call lists it among its defaults."""

    model: str
    sampling: Mapping[str, Any]
    changes: Mapping[str, Any]

    def call(
        self, messages: Sequence[Message], sampling: Mapping[str, Any], defaults: frozenset[str]
    ) -> Awaitable[Reply]:
        """Ask for one sample. `defaults` names the keys of `sampling` that may be fitted to the model."""
        ...


class Agent:
    """One speaker, with a model and a history. Get one from `Episode.agent`."""

    def __init__(
        self,
        name: str,
        channel: Channel,
        system: str | None,
        sampling: Mapping[str, Any],
        defaults: frozenset[str],
        run_tool: RunTool,
        max_tool_turns: int | None,
        max_tool_result: int,
    ) -> None:
        if not (_is_count(max_tool_result) and (max_tool_turns is None or _is_count(max_tool_turns))):
            raise ValueError("max_tool_turns and max_tool_result must be whole numbers above 0.")
        self.name = name
        self.model = channel.model
        self._history: list[Message] = [{"role": "system", "content": system}] if system else []
        self._channel, self._defaults = channel, defaults
        self._run_tool, self._max_tool_turns, self._max_tool_result = run_tool, max_tool_turns, max_tool_result
        self._sampling, self._toolbox = self._with_schemas(sampling)
        self._has_called_tools = self._task_has_history = False

    @property
    def history(self) -> list[Message]:
        """The messages so far, which the task may change."""
        self._task_has_history = True
        return self._history

    @history.setter
    def history(self, messages: list[Message]) -> None:
        self._history, self._task_has_history = messages, True

    @overload
    async def reply(self, text: str, schema: None = None) -> str: ...
    @overload
    async def reply(self, text: str, schema: type[T]) -> T: ...
    async def reply(self, text: str, schema: type[Any] | None = None) -> Any:
        """Add a user message to the history, and return the answer, which is added too. A refusal adds neither.

        The agent's tools are run until the model answers in text. With a `schema`, the answer is an instance of it.
        """
        if schema is not None:
            return await self._structured_answer(text, answer_schema(schema))
        if self._toolbox:
            return (await self._use_tools(text, self._toolbox)).text
        return (await self._ask(text, self._sampling)).text

    async def complete(self, messages: Sequence[Message], **sampling: Any) -> Reply:
        """Send exactly these messages for one sample. The history is neither sent nor changed, and no tool is run."""
        if not sampling:
            return await self._channel.call(messages, self._sampling, self._defaults)
        given, _ = self._with_schemas(sampling)
        return await self._channel.call(messages, {**self._sampling, **given}, self._defaults.difference(sampling))

    def _with_schemas(self, sampling: Mapping[str, Any]) -> tuple[Mapping[str, Any], Toolbox | None]:
        """The sampling with schemas in the place of functions and classes, and a toolbox if there are functions."""
        if isinstance(kind := sampling.get("response_format"), type):
            sampling = {**sampling, "response_format": answer_schema(kind).response_format}
        if not (tools := sampling.get("tools")):
            return sampling, None
        if callable(tools) or isinstance(tools, str | Mapping):
            raise TypeError("Give the tools as a list, as in tools=[search].")
        tools = list(tools)
        if all(isinstance(tool, Mapping) for tool in tools):
            return {**sampling, "tools": tools}, None
        toolbox = Toolbox(tools, self._run_tool, self._max_tool_result)
        return {**sampling, "tools": toolbox.schemas}, toolbox

    def _prompt(self, question: Message) -> list[Message]:
        prompt = [*self._history, question]
        return _without_open_tool_calls(prompt) if self._has_called_tools else prompt

    async def _ask(self, text: str, sampling: Mapping[str, Any]) -> Reply:
        question = {"role": "user", "content": text}
        answer = await self._channel.call(self._prompt(question), sampling, self._defaults)
        self._has_called_tools |= bool(answer.tool_calls)
        self._history += question, answer.message
        return answer

    async def _use_tools(self, text: str, toolbox: Toolbox) -> Reply:
        """The tool loop. A turn is one reply with the results of its calls, and joins the history as a whole."""
        turn: list[Message] = [{"role": "user", "content": text}]
        prompt, turns = GrowingPrompt(self._prompt(turn[0])), 0
        while True:
            # Once the task has had the history, a tool may change a message in it.
            messages = list(prompt) if self._task_has_history else prompt
            answer = await self._channel.call(messages, self._sampling, self._defaults)
            calls, message, start = well_formed(answer.tool_calls, len(prompt)), answer.message, len(turn)
            turn.append(message | {"tool_calls": list(map(sendable, calls))} if calls else message)
            self._has_called_tools |= bool(calls)
            try:
                self._check_turn(answer, turns)
                if not (calls and await toolbox.answer(calls, turn)):
                    return answer
            finally:  # Tools that ran have changed the world, so the history shows them even if a later one raised.
                self._history += turn
            prompt += turn[start:]
            turn, turns = [], turns + 1

    def _check_turn(self, answer: Reply, turns: int) -> None:
        # Gemini leaves out a call that was cut off, so an empty reply may have been one.
        if answer.truncated and (answer.tool_calls or not answer.text.strip()):
            raise Unscorable(
                f"A reply of {self.model} as '{self.name}' was cut off before its tool call or answer was whole. "
                "Raise sampling.max_tokens."
            )
        if answer.tool_calls and turns == self._max_tool_turns:
            raise TooManyTurns(
                f"{self.model} as '{self.name}' still calls tools after {turns:,} turns. "
                "Raise max_tool_turns, or catch episweep.TooManyTurns to score this."
            )

    async def _structured_answer(self, text: str, schema: Schema) -> Any:
        """Ask, and after an answer that does not fit, say what is wrong with it and ask again."""
        sampling, has_tools = self._sampling, bool(self._sampling.get("tools"))
        is_enforced = schema.can_be_enforced and "response_format" not in sampling
        if is_enforced:
            sampling = {**sampling, "response_format": schema.response_format}
        if has_tools:
            sampling = {**sampling, "tool_choice": "none"}
        # A server that holds the model to a schema may leave it no way to call a tool, so at first it is only told.
        if has_tools or not is_enforced:
            text = f"{text}\n\n{'When you need no more tools: ' * has_tools}{schema.request}"
        for attempt in range(_ANSWER_ATTEMPTS):
            if self._toolbox and not attempt:
                answer = await self._use_tools(text, self._toolbox)
            else:
                answer = await self._ask(text, self._sampling if has_tools and not attempt else sampling)
            try:
                if answer.truncated:
                    raise Misfit("It was cut off at the output limit.")
                return schema.read_answer(answer.text)
            except Misfit as misfit:
                problem, text = misfit, f"That answer cannot be used. {misfit} {schema.request}"
        remedy = "Raise sampling.max_tokens." if answer.truncated else "Simplify the schema, or use another model."
        raise Unscorable(
            f"{self.model} as '{self.name}' gave no answer that fits {schema.name} in {_ANSWER_ATTEMPTS} attempts. "
            f"Of the last: {problem} {remedy}"
        )


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _without_open_tool_calls(prompt: list[Message]) -> list[Message]:
    """Providers refuse a tool call that no result follows.

    A message with no results at all is sent with its text alone. One with some gets an error for each of the others.
    """
    closed: list[Message] = []
    waiting: list[Any] = []
    for message, following in zip(prompt, [*prompt[1:], {}], strict=True):
        if message.get("role") == "tool":
            waiting = [id for id in waiting if id != message.get("tool_call_id")]
        else:
            closed += [{"role": "tool", "tool_call_id": id, "content": _NO_RESULT} for id in waiting]
            waiting = [call.get("id") for call in message.get("tool_calls") or ()]
            if waiting and following.get("role") != "tool":
                message, waiting = {"role": "assistant", "content": message.get("content") or ""}, []
        closed.append(message)
    return closed
