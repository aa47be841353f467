"""Clients for the providers' batch APIs. Each writes one batch, and the engine records what it submits."""

from episweep.providers.batches.anthropic import AnthropicBatches
from episweep.providers.batches.client import BatchClient
from episweep.providers.batches.gemini import GeminiBatches
from episweep.providers.batches.openai import OpenAIBatches
from episweep.providers.wire import Endpoint

__all__ = ["BatchClient", "open_batches"]


def open_batches(endpoint: Endpoint) -> BatchClient:
    if endpoint.provider == "anthropic":
        return AnthropicBatches(endpoint)
    return GeminiBatches(endpoint) if endpoint.provider == "gemini" else OpenAIBatches(endpoint)
