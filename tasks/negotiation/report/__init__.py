"""The study's report: what was played, its debiased means, ratings, tables and charts."""
