"""The dialogue as a bare loop of aiohttp, orjson and uvloop: the floor for a runner built on these."""

import aiohttp
import orjson
import uvloop
from lines import MAX_TOKENS, arguments, play_all


async def main() -> None:
    size = arguments()
    url, headers = f"{size.root}/v1/chat/completions", {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:

        async def ask(messages: list[dict[str, str]]) -> str:
            body = orjson.dumps({"model": "m", "messages": messages, "max_tokens": MAX_TOKENS})
            async with session.post(url, data=body) as response:
                return orjson.loads(await response.read())["choices"][0]["message"]["content"]

        await play_all(ask, size)


if __name__ == "__main__":
    uvloop.run(main())
