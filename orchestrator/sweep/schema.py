"""The structured config of the operational keys: those that change no result, and so cannot be swept."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from episweep.providers.scrubber import SECRET_NAME


def _check_positive(config: Any, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None and not 0 < value < float("inf"):
            raise ValueError(f"{name} must be a number above 0, not {value}")


def _check_not_negative(config: Any, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None and not value >= 0:
            raise ValueError(f"{name} cannot be negative")


@dataclass(frozen=True)
class Prices:
    """USD for a million tokens."""

    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    reasoning: float | None = None

    def __post_init__(self) -> None:
        _check_positive(self, *(name for name, value in self.given().items() if value != 0))

    def given(self) -> dict[str, float]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}


@dataclass(frozen=True)
class Api:
    base_url: str | list[str] | None = None
    key_env: str | None = None
    header_env: dict[str, str] = field(default_factory=dict)
    timeout: float = 600.0
    stream: bool = False
    retries: int = 9
    outage_wait: float = 3600.0
    transport: Literal["native", "litellm"] | None = None
    rpm: float | None = None
    tpm: float | None = None
    input_tpm: float | None = None
    output_tpm: float | None = None
    max_in_flight: int | None = None
    pool: str | None = None
    share: str | None = None
    cache: bool = True
    batch: bool = False
    batch_stragglers: int = 0
    batch_cancel: bool = False
    price: Prices = Prices()

    def __post_init__(self) -> None:
        _check_positive(self, "timeout", "rpm", "tpm", "input_tpm", "output_tpm", "max_in_flight")
        _check_not_negative(self, "retries", "outage_wait", "batch_stragglers")
        # Neither message repeats the value, which may be a key.
        if self.key_env is not None and not (self.key_env.isidentifier() and self.key_env.isascii()):
            raise ValueError("key_env is the name of the variable that holds the key, such as MY_KEY, not the key")
        for header, variable in self.header_env.items():
            if not (re.fullmatch(r"[A-Za-z0-9_-]+", header) and re.fullmatch(r"[A-Z_][A-Z0-9_]{0,79}", variable)):
                raise ValueError("header_env gives a header's variable, in capitals, as in header_env.api-key=MY_KEY")
        if self.share is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", self.share):
            raise ValueError("share is a name of up to 64 letters, digits, dots, dashes and underscores, such as main")
        for url in map(urlsplit, self.urls):
            if re.search(r",\s*https?:", url.netloc + url.path):
                raise ValueError("base_url holds several addresses in one text. Write them as a list: [URL,URL]")
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("base_url must look like http://localhost:8000/v1")
            if url.username or url.password or any(SECRET_NAME.search(name) for name, _ in parse_qsl(url.query)):
                raise ValueError("base_url is stored, so it cannot hold a password or a key; use key_env")
        if self.base_url == []:
            raise ValueError("base_url is an empty list. Name at least one server, or write null")
        if len({url.strip().rstrip("/").removesuffix("/v1") for url in self.urls}) < len(self.urls):
            raise ValueError("base_url names one server twice. Give each replica once")
        if self.batch and len(self.urls) > 1:
            raise ValueError("batch needs a single base_url, since a batch stays with the server that took it")

    @property
    def urls(self) -> list[str]:
        """The address of each replica."""
        return [self.base_url] if isinstance(self.base_url, str) else self.base_url or []

    @property
    def url(self) -> str | None:
        """The only address, or the first."""
        return next(iter(self.urls), None)


@dataclass(frozen=True)
class Budget:
    usd: float | None = None
    lost_usd: float | None = None

    def __post_init__(self) -> None:
        _check_not_negative(self, "lost_usd")
        _check_positive(self, *(["usd"] if self.usd else []))


@dataclass(frozen=True)
class Precision:
    metric: str | None = None
    half_width: float | None = None

    def __post_init__(self) -> None:
        _check_positive(self, "half_width")


@dataclass(frozen=True)
class Engine:
    name: Literal["local", "ray"] = "local"
    workers: int | None = None
    address: str | None = None
    cpus: float = 1.0
    gpus: float = 0.0
    resources: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_positive(self, "workers", *(name for name in ("cpus", "gpus") if getattr(self, name)))


@dataclass(frozen=True)
class Operation:
    api: Api = field(default_factory=Api)
    budget: Budget = Budget()
    precision: Precision = Precision()
    engine: Engine = field(default_factory=Engine)
    concurrency: int = 1000
    max_calls: int | None = None
    episode_timeout: float | None = None
    grace: float = 20.0
    paused: bool = False
    out: str | None = None
    accept_changes: bool = False
    reuse: bool | str = False

    def __post_init__(self) -> None:
        _check_positive(self, "concurrency", "max_calls", "episode_timeout")
        _check_not_negative(self, "grace")
        if self.reuse == "":
            raise ValueError("reuse is empty. Name a run, or give true or false")
        if self.out == "":
            raise ValueError("out is empty. Name a folder, or leave it out for a new one")


OPERATIONAL = tuple(each.name for each in fields(Operation))
EXPERIMENTAL = ("task", "model", "models", "roles", "sampling", "seed")
