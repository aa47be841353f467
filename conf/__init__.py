"""Hydra groups and ready-made experiments."""
