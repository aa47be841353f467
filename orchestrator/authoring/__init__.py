"""What the author of a task or study writes against."""
