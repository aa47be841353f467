"""This module has `episweep show`, which prints one episode's transcript or calls."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from episweep.authoring.report import Row
from episweep.errors import unknown
from episweep.reports import transcript
from episweep.reports.grid import terminal_width, wrap
from episweep.reports.schema import one_run
from episweep.reports.values import brief, dollars, plural
from episweep.results.studies import tasks_of
from episweep.storage.records import REUSED
from episweep.terminal import inert

_COLOURS = ("blue", "yellow", "green", "magenta", "cyan")


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("episode")
@click.option("--agent", metavar="NAME", help="Print what this agent was sent and what it answered.")
@click.option("--call", "number", type=click.IntRange(0, 2**31), metavar="N", help="Print this call's exact prompt.")
def show(run: Path, episode: str, agent: str | None, number: int | None) -> None:
    """Print the transcript of an EPISODE, finished or not. The start of its id will do."""
    with one_run(run, with_dropped=True) as results:
        episode_id = transcript.find(results, episode)
        if number is not None:
            blocks = _call(transcript.read_call(results, episode_id, number))
        else:
            played = transcript.read(results, tasks_of(run), episode_id, agent)
            if agent is not None and agent not in played.agents:
                raise unknown("agent", agent, played.agents)
            blocks = _episode(played)
    click.echo("\n\n".join(blocks))


def _block(heading: str, text: str, colour: str | None = None, private: bool = False) -> str:
    """The text is indented, so that a model cannot write what looks like the next speaker's heading."""
    width = terminal_width()
    lines = wrap(text, width and max(min(width, 120) - 4, 20))
    title = click.style(inert(heading).replace("\n", " "), fg=colour, bold=not private)
    return "\n".join([title, *(click.style(f"    {line}", dim=private) for line in lines)])


def _pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name}={brief(value)}" for name, value in values.items())


def _usage(call: Row) -> str:
    tokens = [f"{call[f'{side}put_tokens']:,} {side}" for side in ("in", "out") if call[f"{side}put_tokens"]]
    cost = [] if call["status"] == "lost" else ["unpriced" if call["cost_usd"] is None else dollars(call["cost_usd"])]
    if call["status"] == REUSED:
        cost = [f"reused from {call['reused_from']}" if call["reused_from"] else "given with --reply"]
    cut = ["cut off"] if call["finish_reason"] == "length" else []
    return ", ".join([f"call {call['number']}", *tokens, *cost, *cut])


def _episode(played: transcript.Transcript) -> Iterator[str]:
    about = [
        _pairs({name: played.settings[name] for name in played.swept}),
        ", ".join(f"{agent}: {model}" for agent, model in played.agents.items()),
    ]
    yield _block(f"Episode {played.id} ({played.status})", "\n".join(filter(None, [*about, played.note])))
    voices = played.voices
    for entry in played.entries:
        line = entry.line
        heading = f"{'to ' if line.kind.endswith('prompt') else ''}{line.speaker} ({line.kind}"
        heading += (", private)" if line.private else ")") + (f"  [{_usage(entry.call)}]" if entry.call else "")
        yield _block(heading, line.text, _COLOURS[voices[line.speaker] % len(_COLOURS)], line.private)
    if played.metrics:
        yield _block("Metrics", _pairs(played.metrics))
    for judged in played.judgments:
        answer = judged["answer"] or f"failed ({judged['cause']})"
        heading = f"Judgment {judged['judgment_id']}: {judged['question']}, by {judged['model']}"
        yield _block(heading, "\n".join(filter(None, [answer, judged["reason"]])))
    if (episode := played.episode) and episode["status"] == "failed":
        yield _block(f"Failed: {episode['cause']}", episode["traceback"] or episode["error"] or "", "red")
    usage = played.usage
    yield _block(
        "Cost",
        f"{dollars(usage['cost_usd'])} for {plural(len(played.calls), 'call')}, of which {usage['unpriced_calls']} "
        f"unpriced and {usage['lost_calls']} lost. "
        f"Tokens: {usage['input_tokens']:,} in, {usage['output_tokens']:,} out.",
    )


def _call(call: Row) -> Iterator[str]:
    shown = ("agent", "model", "served_model", "status", "finish_reason", "latency_s", "sampling")
    yield _block(f"Episode {call['episode_id']}, {_usage(call)}", _pairs({k: call[k] for k in shown if call[k]}))
    for message in call["messages"]:
        yield _block(message["role"], message["content"] or "", "blue")
    for part in ("messages_json", "reasoning", "tool_calls", "reply", "error"):
        if call[part] is not None:
            yield _block(part, call[part], "green")
