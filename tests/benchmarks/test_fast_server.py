"""The benchmarks' server writes its bodies by hand, so the makers' own types check them."""

import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from anthropic.types import Message
from google.genai.types import GenerateContentResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

SERVER = Path(__file__).parents[2] / "benchmarks" / "server.py"


def test_every_route_gets_sixty_words_in_its_own_format():
    with subprocess.Popen([sys.executable, SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().strip().removeprefix("http://")

        def answer(path, shape):
            with closing(HTTPConnection(address)) as connection:
                connection.request("POST", path, "{}")
                return shape.model_validate_json(connection.getresponse().read())

        texts = [
            answer("/v1/chat/completions", ChatCompletion).choices[0].message.content,
            answer("/v1/responses", Response).output_text,
            answer("/v1/messages", Message).content[0].text,
            answer("/v1/models/m:generateContent", GenerateContentResponse).text,
            answer("/v1beta/models/m:generateContent", GenerateContentResponse).text,
        ]
    assert [len(text.split()) for text in texts] == [60] * 5
