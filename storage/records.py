"""What the journal holds. Records are stored by position: never reorder fields, and add new ones with a default."""

from typing import Any

from msgspec import Struct

from episweep.storage import spend

# A message's role, its text, and the whole of it as JSON if it holds more than those two. The text of a message that
# makes its prompt `rich` may be left out.
Text = tuple[str, str | None, str | None]
# The whole prompt of a probe, which asks whether a model is back.
PROBE: Text = ("user", "Say OK.", None)
# The status of a call that was not sent, because another episode's reply was copied.
REUSED = "reused"


class Tally(Struct, array_like=True, gc=False):
    """An episode's totals. `rows` counts its calls and steps together."""

    rows: int = 0
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    unpriced_calls: int = 0
    lost_calls: int = 0

    def count(self, status: str, cost_usd: float | None, input_tokens: int | None, output_tokens: int | None) -> None:
        self.calls += 1
        self.input_tokens += input_tokens or 0
        self.output_tokens += output_tokens or 0
        if cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0) + cost_usd
        else:
            spend.count_gap(self, status)


class Began(Struct, array_like=True, gc=False, tag=1):
    """An episode went to a worker. `earlier` covers its rows in Parquet; `replaces` says that it has ended before."""

    episode: str
    cell: str
    case_id: str | None
    seed: int
    worker: str
    at: float
    earlier: Tally
    replaces: bool


class Asked(Struct, array_like=True, gc=False, tag=2):
    """A request that waits for admission.

    Each message is journalled once a play: `fresh` extends the play's list of messages, and `prompt` points into it.
    The coordinator fits `sampling` to the model. If it fits it anew for a retry, the record comes again.
    """

    episode: str
    serial: int
    agent: str
    role: str
    model: str
    key: str
    fresh: list[Text]
    prompt: list[int]
    sampling: str
    size: int  # bytes of the whole request
    max_tokens: int | None
    rich: bool  # whether a message holds more than a role, text and signed reasoning
    images: int = 0
    has_documents: bool = False  # files, sound or video, whose tokens do not follow from their bytes
    defaults: tuple[str, ...] = ()  # the keys of `sampling` that are only the task's defaults
    visible_limit: int | None = None  # the task's default output limit, if `max_tokens` comes from that
    is_probe: bool = False  # its prompt is `PROBE`, and the episode's own request waits


class Sent(Struct, array_like=True, gc=False, tag=3):
    """A request was admitted. If no answer follows, it is a lost call."""

    episode: str
    serial: int
    at: float
    base_url: str | None
    reserved_usd: float | None
    batch_id: str | None = None


class Answered(Struct, array_like=True, gc=False, tag=4):
    """The outcome of an admitted request. The fields from `status` on are columns of `calls`."""

    episode: str
    serial: int
    status: str
    cause: str | None = None
    error: str | None = None
    http_status: int | None = None
    reply: str | None = None
    reasoning: str | None = None
    tool_calls: str | None = None
    finish_reason: str | None = None
    served_model: str | None = None
    fingerprint: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    cache_saved_usd: float | None = None
    latency_s: float | None = None
    logprobs: str | None = None
    signed_reasoning: str | None = None
    reused_from: str | None = None
    reuse_saved_usd: float | None = None


class Stepped(Struct, array_like=True, gc=False, tag=5):
    """Something other than a reply that an episode was told. `step_kinds` has the kinds.

    `changed` names the state of the episode that a step has changed.
    """

    episode: str
    key: str
    name: str
    result: str | None
    kind: str = "step"
    status: str = "ok"
    agent: str | None = None
    arguments: str | None = None
    error: str | None = None
    changed: str | None = None


class Ended(Struct, array_like=True, gc=False, tag=6):
    """An episode was scored, or failed for `cause`."""

    episode: str
    at: float
    metrics: dict[str, Any] = {}
    tables: dict[str, list[dict[str, Any]]] = {}
    cause: str | None = None
    error: str | None = None
    traceback: str | None = None


class Noted(Struct, array_like=True, gc=False, tag=7):
    """Rows of the run's own, which replace the table's earlier rows of the same `episode`."""

    episode: str
    table: str
    rows: list[dict[str, Any]]


Record = Began | Asked | Sent | Answered | Stepped | Ended | Noted
