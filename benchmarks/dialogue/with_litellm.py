"""The dialogue as a plain LiteLLM script. It calls Anthropic's API, as Episweep's LiteLLM route does."""

import os

import uvloop
from lines import MAX_TOKENS, arguments, play_all

# Without these, LiteLLM fetches its tables from the internet and loads `.env` files.
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_MODE": "PRODUCTION",
}


async def main() -> None:
    size = arguments()
    os.environ.update(OFFLINE)
    import litellm

    async def ask(messages: list[dict[str, str]]) -> str:
        response = await litellm.acompletion(
            "anthropic/claude-haiku-4-5", messages, api_base=size.root, api_key="none", max_tokens=MAX_TOKENS
        )
        return response.choices[0].message.content

    await play_all(ask, size)


if __name__ == "__main__":
    uvloop.run(main())
