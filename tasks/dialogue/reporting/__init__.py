"""The study's report and transcripts."""
