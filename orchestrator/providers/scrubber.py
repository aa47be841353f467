"""This module takes keys out of an answer, in case the provider echoes them."""

import re
from collections.abc import Iterable

from episweep.providers.untrusted import mend
from episweep.providers.wire import Answer, Endpoint

_LONGEST_ERROR = 1000
# Local servers take placeholders such as "EMPTY", "anything" or "12345678", and a reply may well use that word.
REAL_KEY = re.compile(r".{20}|(?=.*\d)(?=.*[A-Za-z]).{8}")
SECRET_NAME = re.compile(
    r"(^|[-_])(api_?)?(key|token|secret|password|credentials?|authorization|cookie)($|[-_])|^(sig|signature|code|auth)$",
    re.IGNORECASE,
)


def _is_secret(variable: str) -> bool:
    """Google's variable holds the path of a file, which an error should be able to name."""
    return variable != "GOOGLE_APPLICATION_CREDENTIALS" and bool(SECRET_NAME.search(variable))


def secrets_of(endpoint: Endpoint) -> list[str]:
    """Every credential that the endpoint holds."""
    variables = (value for name, value in endpoint.environment.items() if _is_secret(name))
    headers = (value.removeprefix("Bearer ") for value in endpoint.headers.values())
    return [secret for secret in (endpoint.key, *variables, *headers) if secret]


class Scrubber:
    """This hides the secrets in an answer, and cuts its error to one line."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._in_errors = sorted({secret for secret in secrets if len(secret) > 3}, key=len, reverse=True)
        self._in_replies = list(filter(REAL_KEY.match, self._in_errors))

    def __call__(self, answer: Answer) -> Answer:
        if answer.error is not None:
            answer.error = self._line(answer.error)
        for secret in self._in_replies:
            if secret in (
                f"{answer.text} {answer.reasoning} {answer.finish_reason} {answer.tool_calls} {answer.logprobs} "
                f"{answer.signed} {answer.served_model} {answer.fingerprint} {answer.service_tier}"
            ):
                for field in Answer.__struct_fields__:
                    setattr(answer, field, mend(getattr(answer, field), (secret,)))
        return answer

    def _line(self, text: str) -> str:
        # Cut last, or half a key could remain.
        words = " ".join(mend(text, self._in_errors)[: 4 * _LONGEST_ERROR].split())
        return "".join(filter(str.isprintable, words))[:_LONGEST_ERROR]
