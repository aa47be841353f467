"""Runs the real core in a simulated world, in which one seed decides everything.

`scenario` says what is played and what goes wrong, `world` plays it, and `promises` judges the outcome.
"""
