"""What the test server charges for a reply, and the prompt cache that lowers it."""

import re
import time

FLAT = {"input": 1, "output": 2, "cache_read": 0.1, "cache_write": 1.25}  # USD a million tokens


def flat_cost(usage, tier):
    """The USD for the input and for the output."""
    scale = 0.5e-6 if tier == "batch" else 1e-6
    premium = 1 if usage.for_an_hour else 0.25
    return (usage.input - 0.9 * usage.read + premium * usage.written) * scale, 2 * usage.output * scale


def table_cost(usage, tier, facts, body):
    """The same, at a model's own rates. Off-peak hours and regional endpoints are not priced."""
    sizes = {int(found[1]) for key in facts if (found := re.search(r"_above_(\d+)k_tokens", key))}
    passed = max((size for size in sizes if usage.input > size * 1000), default=None)
    suffix = {"default": "", "batch": "_batches"}.get(tier, f"_{tier}")

    def rate(*keys):
        key = next(key for key in (*keys, "input_cost_per_token") if key in facts)
        key = longer if (longer := f"{key}_above_{passed}k_tokens") in facts else key
        return facts.get(key + suffix, facts[key] / (2 if tier == "batch" else 1))

    write = "cache_creation_input_token_cost"
    input_usd = (usage.input - usage.read - usage.written) * rate() + usage.read * rate("cache_read_input_token_cost")
    input_usd += usage.written * (rate(f"{write}_above_1hr", write) if usage.for_an_hour else rate(write))
    factors = facts.get("provider_specific_entry", {})
    factor = factors.get(body.get("speed"), 1) * factors.get(body.get("inference_geo"), 1)
    return input_usd * factor, usage.output * rate("output_cost_per_token") * factor


class PromptCache:
    """Anthropic caches marked prefixes, and looks 20 blocks back from a mark. The others cache every prefix.

    An entry exists once its request is answered and lives five minutes. Each `prompt_cache_key` has its own entries.
    """

    def __init__(self):
        self._entries = {}

    def use(self, owner, blocks, only_marked, minimum, latency):
        """The tokens read and the tokens written."""
        now, prefixes, digest, characters = time.monotonic(), [], hash(owner), 0
        for role, text, _ in blocks:
            digest, characters = hash((digest, role, text)), characters + len(text)
            prefixes.append((digest, characters // 4))
        marks = [place for place, block in enumerate(blocks) if block[2] or not only_marked]
        marks = [place for place in marks if prefixes[place][1] >= minimum]

        read = 0
        for place in {max(0, mark - back) for mark in marks for back in range(20)}:
            digest, tokens = prefixes[place]
            ready, expires = self._entries.get(digest, (0, 0))
            if ready <= now < expires:
                read, self._entries[digest] = max(read, tokens), (ready, now + 300)
        for place in marks:
            if self._entries.get(prefixes[place][0], (0, 0))[1] <= now:
                self._entries[prefixes[place][0]] = now + latency / 2, now + 300
        return read, prefixes[marks[-1]][1] - read if marks else 0
