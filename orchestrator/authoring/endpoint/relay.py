"""Makes the calls that clients ask of one endpoint, and notes anything that must keep its episode from a score."""

import asyncio
import contextvars
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from episweep.authoring.endpoint.address import without_keys
from episweep.authoring.endpoint.memory import AgentMemory, Conversation
from episweep.authoring.endpoint.wire import ClientReply, Dialect, Json
from episweep.authoring.reply import Reply
from episweep.errors import ContextOverflow, Refusal

# OpenAI's codes and words, by which clients recognise these errors.
_PASSED_ON: dict[type[Exception], tuple[str, str]] = {
    Refusal: ("content_policy_violation", "The request was refused under the provider's content policy."),
    ContextOverflow: ("context_length_exceeded", "The prompt exceeds this model's maximum context length."),
}
_IN_STEP = (
    "A step is not run again in a replay, so it cannot call the endpoint. "
    "Run a blocking client with asyncio.to_thread, or as a subprocess."
)
_UNANSWERED = (
    "A client of the endpoint did not wait for its reply, so a score would depend on how long the call took. "
    "Turn off the client's timeout, and let every call finish inside the `async with` block."
)


class HttpReply(NamedTuple):
    """What the server sends to a client."""

    status: int
    body: str
    content_type: str = "application/json"


def error_reply(status: int, code: str, message: str) -> HttpReply:
    error = {"message": without_keys(message), "type": "invalid_request_error", "param": None, "code": code}
    return HttpReply(status, json.dumps({"error": error}))


WRONG_KEY = error_reply(401, "invalid_api_key", "The key is wrong, or the `async with` block that gave it has ended.")


@dataclass
class HttpAttempt:
    """One HTTP request for a call. A client that retries makes several. The server's thread shares this."""

    connection: asyncio.BaseTransport
    is_retry: bool
    is_taken: bool = False
    is_answered: bool = False


@dataclass
class _RelayedCall:
    """A call, and the latest attempt of its client to get the reply."""

    completion: "asyncio.Task[ClientReply]"
    attempt: HttpAttempt


class Relay:
    """Belongs to the task that opened the endpoint. Only `submit`, `fail` and `is_blocking` suit another thread.

    A failure cancels that task through `alarm`, since a client may catch any error that it is sent, and go on.
    """

    def __init__(
        self, model: str, complete: Callable[[list[Json], Json], Awaitable[Reply]], memory: AgentMemory, step: CodeType
    ) -> None:
        self.model = model
        self.alarm = asyncio.timeout(None)
        self.calls: dict[str, list[_RelayedCall]] = defaultdict(list)  # by the digest of their request
        self._complete, self._memory, self._step = complete, memory, step
        self._loop, self._owner = asyncio.get_running_loop(), asyncio.current_task()
        self._context = contextvars.copy_context()
        self._serving: set[asyncio.Task[Any] | None] = set()
        self._failure: Exception | None = None
        self._passed_on: Exception | None = None
        self._is_open = True

    def submit(self, attempt: HttpAttempt, dialect: Dialect, body: bytes) -> "Future[HttpReply]":
        """The future is cancelled if the endpoint closes first."""
        return self._context.copy().run(
            asyncio.run_coroutine_threadsafe, self._serve(attempt, dialect, body), self._loop
        )

    def fail(self, error: Exception) -> HttpReply:
        """End the block with this error, unless another came first. Gives what to tell the client."""
        if not self._failure:
            self._failure = error
            self._loop.call_soon_threadsafe(self._interrupt)
        return error_reply(400, "episode_failed", str(self._failure))

    def is_blocking(self) -> bool:
        """Whether the task that opened the endpoint holds the event loop at this moment."""
        return asyncio.current_task(self._loop) is self._owner

    def _interrupt(self) -> None:
        if self._is_open and not self.alarm.expired():
            self.alarm.reschedule(self._loop.time())

    async def _serve(self, attempt: HttpAttempt, dialect: Dialect, raw: bytes) -> HttpReply:
        attempt.is_taken = True
        if not self._is_open:
            return WRONG_KEY
        if self._failure:
            return self.fail(self._failure)
        self._serving.add(serving := asyncio.current_task())
        try:
            body = _decode(raw)
            completion = await asyncio.shield(self._call(self._memory.conversation(dialect.read(body)), attempt))
            if body.get("stream"):
                return HttpReply(200, "".join(dialect.stream(body, completion)), "text/event-stream")
            return HttpReply(200, json.dumps(dialect.whole(body, completion)))
        except (Refusal, ContextOverflow) as error:
            self._passed_on, (code, words) = error, _PASSED_ON[type(error)]
            return error_reply(400, code, f"{words} {error}")
        except Exception as error:
            return self.fail(error)
        finally:
            self._serving.remove(serving)

    def _call(self, conversation: Conversation, attempt: HttpAttempt) -> Awaitable[ClientReply]:
        """Identical requests are distinct samples, except where one repeats a request whose client has hung up."""
        if self._step in _awaited_code(self._owner):
            raise RuntimeError(_IN_STEP)
        calls = self.calls[conversation.digest]
        left = [call for call in calls if call.attempt.connection.is_closing()]
        waiting = [call for call in left if not call.attempt.is_answered]
        # A reply that is sent just as its client gives up counts as answered, but OpenAI's clients mark their retries.
        if call := next(iter(waiting or (left[-1:] if attempt.is_retry else ())), None):
            call.attempt = attempt
        else:
            asking = self._loop.create_task(self._ask(self._memory.new_id(conversation), conversation))
            calls.append(call := _RelayedCall(asking, attempt))
        return call.completion

    async def _ask(self, id: str, conversation: Conversation) -> ClientReply:
        reply = await self._complete(self._memory.with_reasoning(conversation), conversation.query.sampling)
        self._memory.remember(conversation, completion := ClientReply(id, reply))
        return completion

    def cancel_calls(self) -> None:
        for call in self._all_calls():
            call.completion.cancel()

    def close(self) -> None:
        self._is_open = False
        for serving in filter(None, self._serving):
            serving.cancel()

    def verdict(self, raised: Exception | None) -> Exception | None:
        """The error with which the block must end, in place of what it `raised` itself."""
        if self._failure:
            return self._failure
        if not all(call.attempt.is_answered for call in self._all_calls()):
            return RuntimeError(f"{_UNANSWERED} The block ended with {raised!r:.500}." if raised else _UNANSWERED)
        # The client's own exception for a refusal would be retried by every resume, and counted as a bug.
        if self._passed_on and _PASSED_ON[type(self._passed_on)][1] in str(raised):
            return self._passed_on
        return None

    def _all_calls(self) -> Iterator[_RelayedCall]:
        return (call for calls in self.calls.values() for call in calls)


def _decode(raw: bytes) -> Any:
    """A key that has found its way into a prompt must not be stored, and would differ in a replay."""
    try:
        return json.loads(without_keys(raw.decode()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The endpoint cannot read a request as JSON: {error}") from None


def _awaited_code(task: "asyncio.Task[Any] | None") -> Iterator[CodeType]:
    """The code of each coroutine in which a task is waiting."""
    waiting: Any = task and task.get_coro()
    while code := getattr(waiting, "cr_code", None):
        yield code
        waiting = waiting.cr_await
