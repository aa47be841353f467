"""What picks the agent's strategy. Only `networks` needs torch."""
