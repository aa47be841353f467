"""A run's folder: one writer appends to a journal, compaction turns that into Parquet, and DuckDB reads both."""
