"""Asking the critic, reading its replies, and turning its verdicts into outcomes and rewards."""
