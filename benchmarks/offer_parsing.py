"""Shows that reading a reply is linear: ten times the text takes about ten times as long, whatever its shape.

python benchmarks/offer_parsing.py
"""

import sys
import time
import timeit

from episweep.tasks.negotiation.offers import read_offer
from episweep.tasks.negotiation.speech import label_pattern, says_phrase, without_label

ISSUES = {"rent": tuple(f"${amount}" for amount in range(500, 1501, 100))}
LABEL = label_pattern(["You", "Landlord"])
OFFER = ' {"rent": "$1,200"}'
LIMIT = 20  # Linear gives 10, and quadratic 100.


def filled(piece, size):
    return piece * (size // len(piece))


SHAPES = {
    "prose": lambda size: filled("I don't think that's a fair price. ", size) + OFFER,
    "open braces": lambda size: filled("{", size) + OFFER,
    "nested braces": lambda size: filled("{", size // 2) + filled("}", size // 2) + OFFER,
    "nested objects": lambda size: '{"a":' * (size // 6) + "1" + "}" * (size // 6) + OFFER,
    "nested lists": lambda size: '{"a":' + filled("[", size) + OFFER,
    "unclosed objects": lambda size: filled('{"a": 1, ', size) + OFFER,
    "unclosed strings": lambda size: filled('{\'a": {"', size) + OFFER,
    "escaped quotes": lambda size: '{"' + filled('{\\"', size) + OFFER,
    "many objects": lambda size: filled(OFFER, size),
    "one wide object": lambda size: "{" + filled("'a': 1, ", size) + "'rent': 1200}",
    "one long value": lambda size: '{"rent": "' + filled("1,", size) + '"}',
    "open comments": lambda size: filled("{/*", size) + OFFER,
    "many comments": lambda size: filled("{'a': 1, # it's\n", size) + OFFER,
    "blank space": lambda size: filled(" ", size) + OFFER,
    "quoted phrases": lambda size: filled("Say 'We agree on all issues. \"", size) + OFFER,
}


def seconds(text):
    def read():
        without_label(text, LABEL)
        says_phrase(text)
        assert "rent" in read_offer(text, ISSUES).values

    return min(timeit.repeat(read, timer=time.process_time, number=1, repeat=5))


def main():
    print(f"{'shape':18}{'100 KB':>10}{'1 MB':>10}{'ratio':>7}")
    worst = 0
    for name, make in SHAPES.items():
        small, large = seconds(make(100_000)), seconds(make(1_000_000))
        worst = max(worst, large / small)
        print(f"{name:18}{small * 1000:7.1f} ms{large * 1000:7.1f} ms{large / small:7.1f}")
    return worst > LIMIT


if __name__ == "__main__":
    sys.exit(main())
