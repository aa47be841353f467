"""`episode.endpoint`: an OpenAI-compatible address on loopback, through which other code calls as one agent.

The `server` speaks HTTP in a thread of its own. A `relay` turns its requests into the agent's calls, on the worker's
event loop. `chat` and `responses` translate the two APIs, and `memory` keeps what a client cannot carry itself.
"""
