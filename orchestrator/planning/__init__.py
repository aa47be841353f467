"""This package estimates what the episodes that are left of a sweep may cost and take."""
