"""The rules that hold for a reply in any wire format: how it ended, what is thought, and how its usage adds up."""

import re

from episweep.providers.wire import Answer

_SAME_AS = {
    **dict.fromkeys(["stop", "end_turn", "stop_sequence", "completed"], "stop"),
    **dict.fromkeys(["tool_calls", "tool_use"], "tool_calls"),
    **dict.fromkeys(["length", "max_tokens", "max_output_tokens", "model_length", "continuation"], "length"),
    **dict.fromkeys(["model_context_window_exceeded", "max_messages", "reasoning_deadline_exceeded"], "length"),
}
_BLOCKED = frozenset(
    "content_filter refusal safety recitation prohibited_content blocklist spii language escalation model_armor "  # noqa: SIM905
    "image_safety image_prohibited_content image_recitation sensitive guardrail_intervened content_filtered".split()
)
_BROKEN_OFF = frozenset(
    "error failed abort aborted cancelled timeout network_error insufficient_system_resource other image_other "  # noqa: SIM905
    "finish_reason_unspecified malformed_function_call malformed_response malformed_model_output malformed_tool_use "
    "unexpected_tool_call too_many_tool_calls missing_thought_signature pup_limited_disabled no_image "
    "schema_enforcement_failed steered incomplete in_progress queued pause_turn".split()
)
_OTHER_WHOLE = frozenset({"eos", "eos_token", "function_call", "complete"})
# After a quote, a backtick or a space, the text only mentions the tag, unless the tag ends its line.
_BARE_THOUGHT_END = re.compile(r"""(?<!["'`\u2018\u201c ])</think>|</think>(?=[\r\n])""")


def set_ending(answer: Answer, reason: str | None) -> None:
    """Give the answer its finish reason in OpenAI's words, and a cause if the reply is not a whole one."""
    word = (reason or "").lower()
    answer.finish_reason = _SAME_AS.get(word, reason)
    if word in _SAME_AS:
        return
    if word in _BLOCKED:
        answer.cause, answer.error = "refusal", f"The provider blocked the reply ({reason})."
    elif word in _BROKEN_OFF:
        answer.cause, answer.error = "temporary", f"The reply was broken off ({reason})."
    elif word and word not in _OTHER_WHOLE:
        answer.warning = "ended a reply for a reason that Episweep does not know. Check calls.finish_reason."


def split_thoughts(answer: Answer) -> None:
    """Move a leading `<think>` block from the text to the reasoning.

    The block may lack its end, if the reply was cut off, or its start, which some chat templates put into the prompt.
    """
    if not (text := answer.text) or "think>" not in text:
        return
    end = None if answer.reasoning else _BARE_THOUGHT_END.search(text)
    if end and "<think>" not in text[: end.start()]:
        answer.reasoning, text = text[: end.start()].strip(), text[end.end() :].lstrip()
        answer.opens_thought = True
    while text.lstrip().startswith("<think>"):
        thought, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
        answer.reasoning = "\n\n".join(filter(None, [answer.reasoning, thought.strip()]))
        text = rest.lstrip()
    answer.text = text


def reconcile(answer: Answer, total: int | None) -> None:
    """Bill every token of the total, and make every part fit its whole, so that no cost comes out negative."""
    inputs, outputs = answer.input_tokens or 0, answer.output_tokens or 0
    cached = answer.cache_read_tokens + answer.cache_write_tokens
    if total and (unlisted := total - inputs - outputs) > 0 and answer.input_tokens is not None:
        if unlisted == cached:  # a gateway that passes on Anthropic's way of counting
            inputs = answer.input_tokens = inputs + cached
        else:  # thoughts that are counted apart
            outputs = answer.output_tokens = outputs + unlisted
            answer.reasoning_tokens = max(answer.reasoning_tokens, unlisted)
    answer.reasoning_tokens = min(answer.reasoning_tokens, outputs)
    if cached > inputs:
        answer.cache_read_tokens = answer.cache_write_tokens = 0
    answer.cache_write_1h_tokens = min(answer.cache_write_1h_tokens, answer.cache_write_tokens)
