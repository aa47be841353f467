"""This module lays a command's operational settings (quotas, the budget) over the run's stored ones."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from episweep.errors import ConfigError, unknown
from episweep.storage import places
from episweep.sweep import layers, typed
from episweep.sweep.schema import Api, Operation
from episweep.sweep.stored import StoredSettings
from episweep.warning import Warnings

QUOTA_KEYS = ("rpm", "tpm", "input_tpm", "output_tpm", "max_in_flight")
LIVE_KEYS = ("budget.usd", "concurrency", "paused", *(f"api.{key}" for key in QUOTA_KEYS))


class OperationalSettings:
    """This gives the settings that apply now: `operation` for the run, and `api` for each model."""

    def __init__(self, stored: StoredSettings, warnings: Warnings, given: Mapping[str, Any]) -> None:
        self._stored, self._warnings = stored, warnings
        # `change` comes from another thread.
        self._lock = threading.Lock()
        self._changes: dict[str, Any] = {}
        self._given_api: dict[str, Any]
        self.operation: Operation
        self.configure(given)

    def change(self, given: Mapping[str, Any]) -> None:
        """Take on what `episweep set` names, over this command's own settings and for every model of the run."""
        with self._lock:
            store_change(self._stored, given)
            self._changes = typed.merged(self._changes, given)
            self._given_api = typed.merged(self._given_api, given.get("api", {}))
            own = {"out": self.operation.out, "accept_changes": self.operation.accept_changes}
            self.operation = typed.build(Operation, self._stored.operation | own, "")

    def reconfigure(self, earlier: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Lay newly `named` settings over a command's `earlier` ones and the changes since. Gives all of them."""
        with self._lock:
            self.configure(given := typed.merged(typed.merged(earlier, self._changes), named))
            self._changes = {}
            return given

    def configure(self, given: Mapping[str, Any]) -> None:
        given = dict(given)
        entries = given.pop("models", {})
        self._named = set(entries)
        for name, entry in entries.items():
            own = _checked(Api, entry["api"], f"models.{name}.api")
            self._stored.own_apis[name] = _updated(self._warnings, name, self._stored.own_apis.get(name, {}), own)
        if isinstance(given.get("reuse"), Path):
            given["reuse"] = str(given["reuse"])
        given = _checked(Operation, given, "")
        if isinstance(given.get("reuse"), str):
            # A later `resume` may be given in another folder.
            given["reuse"] = places.name_of(given["reuse"])
        self.given = set(given)
        self._given_api = given.get("api", {})
        earlier = self._stored.operation
        if _moves(earlier.get("api", {}), self._given_api):
            # Another server: a model that is new to the run inherits no key, quota or price from the last one.
            earlier = {key: value for key, value in earlier.items() if key != "api"}
        whole = typed.merged(earlier, given)
        self.operation = typed.build(Operation, whole, "")
        _check_together(self.operation, given)
        self._stored.operation = {key: value for key, value in whole.items() if key not in ("out", "accept_changes")}

    def apply_to(self, models: Iterable[str]) -> None:
        """Give these models this command's `api` settings."""
        with self._lock:
            for name in sorted(models):
                earlier = self._stored.shared_apis[name] if name in self._stored.shared_apis else self._inherited(name)
                self._stored.shared_apis[name] = _updated(self._warnings, name, earlier, self._given_api)

    def _inherited(self, model: str) -> dict[str, Any]:
        """What a model that is new to the run takes from earlier commands. Another's price would defeat the budget."""
        api = {key: value for key, value in self._stored.operation.get("api", {}).items() if key != "price"}
        is_placed = "base_url" in self._given_api or self._stored.own_apis.get(model, {}).get("base_url")
        if api.get("base_url") and not is_placed:
            text = f"goes to this run's server, {_address(api)}. For its own, add api.base_url=null."
            _warn(self._warnings, model, text)
        return api

    def check_named_models(self, defined: Iterable[str]) -> None:
        """Settings for a misspelt model would leave the real one without its quota or price."""
        for name in self._named - self._stored.shared_apis.keys() - set(defined):
            raise unknown("model in `models`:", name, self._stored.shared_apis)

    def api(self, model: str) -> Api:
        shared, own = self._stored.shared_apis.get(model, {}), self._stored.own_apis.get(model, {})
        if own.get("base_url") and "base_url" in shared:
            # The shared keys are for the shared server.
            shared = {key: value for key, value in shared.items() if key not in ("key_env", "header_env")}
        return typed.build(Api, typed.merged(shared, own), f"models.{model}.api")


def read_change(words: Sequence[str]) -> dict[str, Any]:
    """The settings that the arguments of `episweep set` give, each as its type reads it."""
    for word in words:
        key, sign, _ = word.partition("=")
        if not sign:
            raise ConfigError(f"Write '{word}' as KEY=VALUE, as in budget.usd=50.")
        if key not in LIVE_KEYS and not re.fullmatch(rf"models\..+\.api\.({'|'.join(QUOTA_KEYS)})", key):
            raise ConfigError(
                f"`set` cannot change {key}. It takes {', '.join(LIVE_KEYS)}, and those of `api` for one model as in "
                "models.NAME.api.rpm. For other operational keys, stop the run and give them to `episweep resume`."
            )
    given = layers.read(words).operational()
    entries = given.pop("models", {})
    models = {name: {"api": _checked(Api, entry["api"], f"models.{name}.api")} for name, entry in entries.items()}
    return _checked(Operation, given, "") | ({"models": models} if models else {})


def store_change(stored: StoredSettings, given: Mapping[str, Any]) -> None:
    """Put settings from `read_change` among those that a run remembers."""
    stored.operation = typed.merged(stored.operation, {key: value for key, value in given.items() if key != "models"})
    for name, api in stored.shared_apis.items():
        stored.shared_apis[name] = typed.merged(api, given.get("api", {}))
    for name, entry in given.get("models", {}).items():
        stored.own_apis[name] = typed.merged(stored.own_apis.get(name, {}), entry["api"])


def _warn(warnings: Warnings, model: str, text: str) -> None:
    if not model.startswith("scripted/"):
        warnings.add(f"{model} {text}")


def _address(api: Mapping[str, Any]) -> str:
    return ", ".join(Api(api["base_url"]).urls)


def _moves(api: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether the model goes to other servers. Adding or removing a replica is no move."""
    if "base_url" not in given or given["base_url"] == api.get("base_url"):
        return False
    return set(Api(given["base_url"]).urls).isdisjoint(Api(api.get("base_url")).urls)


def _updated(warnings: Warnings, model: str, api: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A model's `api` settings. Another address may be the same server restarted; the provider's own is not."""
    if _moves(api, given) and not given["base_url"]:
        api = {}
    elif _moves(api, given) and api.get("price") and "price" not in given:
        text = f"keeps its stated price at {_address(given)}. If that differs there, set api.price."
        _warn(warnings, model, text)
    return typed.merged(api, given)


def _check_together(operation: Operation, given: Mapping[str, Any]) -> None:
    """Refuse a setting that would do nothing without another, which an earlier command may have given."""
    if given.get("engine", {}).get("address") and operation.engine.name != "ray":
        raise ConfigError("engine.address names a Ray cluster. Add engine=ray to use it.")
    precision, named = operation.precision, given.get("precision", {})
    if any(named.values()) and not (precision.metric and precision.half_width):
        raise ConfigError("To stop at a precision, give both keys: precision.metric=won precision.half_width=0.05")


def _checked(kind: type[Any], given: Any, key: str) -> dict[str, Any]:
    """Only the given settings, each as its type reads it."""

    def only(values: Mapping[str, Any], shape: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: only(values[name], inner) if isinstance(inner, Mapping) else values[name]
            for name, inner in shape.items()
        }

    return only(typed.dump(typed.convert(given, kind, key), key), given)
