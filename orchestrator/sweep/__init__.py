"""This package turns settings into the cells that a sweep asks for."""
