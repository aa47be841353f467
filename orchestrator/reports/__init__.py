"""This package shows what a run found, as tables, charts and transcripts, in every output format."""
