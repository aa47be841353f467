"""Rewrites English numbers as plain digits, for the studies that read amounts in a model's reply."""

import re

_UNITS = "one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SCALES = {"billion": 10**9, "million": 10**6, "thousand": 10**3}
_VALUES = {word: value for value, word in enumerate(f"zero {_UNITS} {_TEENS}".split())}
_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)} | {"a": 1}


def _any_of(words: str) -> str:
    return rf"(?:{words.replace(' ', '|')})\b"


_SCALE = _any_of(" ".join(["hundred", *_SCALES]))
_WORD = _any_of(f"zero {_UNITS} {_TEENS} {_TENS} half quarter point")
# A run takes in fractions and digits too, so that no part of "two and a half thousand" passes for the whole.
_RUN = re.compile(
    rf"\b(?:(?:a|\d++) {_SCALE}|{_WORD})(?:[ -](?:a )?(?:{_WORD}|{_SCALE})| and a (?:half|quarter)"
    rf"|(?:(?<=hundred)|(?<=thousand)|(?<=illion))(?: and|,(?= [\w-]+ {_SCALE})) {_WORD})*+"
)
_SMALL = rf"(?:{_any_of(_TENS)}(?: {_any_of(_UNITS)})?|{_any_of(f'{_UNITS} {_TEENS}')})"
_GROUP = rf"(?:(?:a|{_SMALL}) hundred(?: {_SMALL})?|{_SMALL}|a)"
_WHOLE = re.compile("zero |" + "".join(f"(?:{_GROUP} {scale} )?" for scale in _SCALES) + f"(?:{_GROUP} )?")
_SPACED = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3})++(?![\d%])")
_FIGURE = r"[$€£]?\d[\d,.]*+k?"
# "From $300 to $240" is a move, and ends at one figure.
RANGE = re.compile(
    rf"\bbetween {_FIGURE} and {_FIGURE}|(?<![\w,.$€£])(?<!from ){_FIGURE}(?<![,.])(?: to | or |[-\u2013]){_FIGURE}"
)


def in_digits(text: str, least: int = 0) -> str:
    """For text in lower case. A number below `least` stays, and so does "two fifty", which has no single reading."""

    def rewrite(run: re.Match[str]) -> str:
        words = [word for word in re.findall(r"\w+", run.group()) if word != "and"]
        if not _WHOLE.fullmatch(" ".join(words) + " "):
            return run.group()
        total = group = 0
        for word in words:
            if word in _SCALES:
                total, group = total + group * _SCALES[word], 0
            else:
                group = group * 100 if word == "hundred" else group + _VALUES[word]
        return str(total + group) if total + group >= least else run.group()

    return _RUN.sub(rewrite, _SPACED.sub(lambda found: found.group().replace(" ", ""), text))
