"""This module holds the version, so that other modules can read it without importing the package's root."""

__version__ = "0.1.0"
