"""Reads the questions for a judge from a YAML file or a mapping."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from episweep.errors import ConfigError, unknown
from episweep.judging.answers import normal
from episweep.storage.plan import NUMBER, YES_NO, Question

_MAX_BYTES = 1 << 20
_MAX_QUESTIONS, _MAX_CHOICES = 200, 50
_NAME = re.compile(r"\w[\w -]{0,62}")
_EXAMPLE = 'polite: {ask: "Was the seller polite?", answer: yes_no}'


class _TextLoader(yaml.BaseLoader):
    """Every value stays text, or the choices `[yes, no]` would become booleans."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' stands twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_questions(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Question]:
    """A mapping is shaped like the file, or like its `questions`."""
    if isinstance(source, Mapping):
        where, content = "The questions", source if "questions" in source else {"questions": source}
    else:
        where, content = str(source), _load(Path(source).expanduser())
    if not (isinstance(content, Mapping) and isinstance(entries := content.get("questions"), Mapping) and entries):
        raise ConfigError(f"{where} must have `questions:`, and indented below it one line for each: {_EXAMPLE}")
    for key in content.keys() - {"questions"}:
        raise ConfigError(
            f"{where} can only have `questions`, not '{key}'. Settings such as model=... follow the file."
        )
    if len(entries) > _MAX_QUESTIONS:
        raise ConfigError(f"{where} has {len(entries):,} questions, and the limit is {_MAX_QUESTIONS}. Split them.")
    try:
        return {_name(name): _question(name, entry) for name, entry in entries.items()}
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from error


def _load(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"{path} is larger than 1 MB. Split it.")
        return yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        order = "The file comes before the settings, as in: episweep judge RUN FILE.yaml model=NAME"
        raise ConfigError(f"Cannot read the questions in {path}: {error.strerror}. {order}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        remedy = "Indent with spaces, and put a question in quotes if it holds a colon or stands between braces"
        raise ConfigError(f"{path}, line {line}, is not valid YAML: {error.problem}. {remedy}.") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from error
    except RecursionError as error:
        raise ConfigError(f"{path} nests too deeply. A question has only `ask` and `answer`.") from error


def _name(name: Any) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name == "episode_id":
        raise ConfigError(f"{name!r:.80} cannot name a question. Use up to 63 letters, digits and underscores.")
    return name


def _question(name: str, entry: Any) -> Question:
    if not isinstance(entry, Mapping):
        raise ConfigError(f"The question '{name}' needs `ask` and `answer`, as in {_EXAMPLE}")
    for key in entry.keys() - {"ask", "answer"}:
        error = unknown(f"key of the question '{name}':", str(key), ["ask", "answer"])
        raise ConfigError(f"{error} Between braces, a text with a comma needs quotes.")
    if not (isinstance(ask := entry.get("ask"), str) and ask.strip()):
        raise ConfigError(f"The question '{name}' needs its text under `ask`.")
    # What cannot be seen is no reason to buy the answers again.
    ask = "\n".join(
        line.rstrip() for line in unicodedata.normalize("NFC", ask).replace("\xa0", " ").strip().splitlines()
    )
    if isinstance(answer := entry.get("answer"), list | tuple):
        return Question(ask, _choices(name, answer))
    if not (isinstance(answer, str) and answer in (YES_NO, NUMBER)):
        raise ConfigError(
            f"Set `answer` of the question '{name}' to {YES_NO}, {NUMBER} or a list such as [warm, cold]."
        )
    return Question(ask, answer)


def _choices(name: str, given: list[Any] | tuple[Any, ...]) -> list[str]:
    choices = [str(each).strip() for each in given if type(each) in (str, int, float)]
    distinct = set(map(normal, choices)) - {""}
    if not 2 <= len(distinct) == len(given) <= _MAX_CHOICES:
        raise ConfigError(
            f"The question '{name}' needs 2 to {_MAX_CHOICES} choices, as texts that differ in more than case."
        )
    return choices
