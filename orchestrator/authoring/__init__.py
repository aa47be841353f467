"""This package holds what the author of a task or study writes against."""
