"""The benchmarks' server writes its bodies by hand, so the makers' own types check them."""

import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from support.lazy import anthropic, genai_types, openai

SERVER = Path(__file__).parents[2] / "benchmarks" / "server.py"


def test_every_route_gets_sixty_words_in_its_own_format():
    with subprocess.Popen([sys.executable, SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().strip().removeprefix("http://")

        def answer(path, shape):
            with closing(HTTPConnection(address)) as connection:
                connection.request("POST", path, "{}")
                return shape.model_validate_json(connection.getresponse().read())

        texts = [
            answer("/v1/chat/completions", openai.types.chat.ChatCompletion).choices[0].message.content,
            answer("/v1/responses", openai.types.responses.Response).output_text,
            answer("/v1/messages", anthropic.types.Message).content[0].text,
            answer("/v1/models/m:generateContent", genai_types.GenerateContentResponse).text,
            answer("/v1beta/models/m:generateContent", genai_types.GenerateContentResponse).text,
        ]
    assert [len(text.split()) for text in texts] == [60] * 5
