"""What `episweep plan` knows before a sweep runs: what is left, and what that may cost and take."""
