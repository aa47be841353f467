"""This package sends a request to a model, and says what its answer means and what it costs.

Retries and limits sit above this.
"""
