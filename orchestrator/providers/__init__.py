"""How a request reaches a model, what its answer means and what it costs. Retries and limits sit above this."""
