"""Modules that take seconds to import. Every process collects all tests, but only one needs each of these."""

from importlib import import_module


class _LazyModule:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # pytest asks every global whether it is a test
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


anthropic, openai, genai = map(_LazyModule, ["anthropic", "openai", "google.genai"])
genai_errors, genai_types = map(_LazyModule, ["google.genai.errors", "google.genai.types"])
charts = _LazyModule("episweep.reports.charts")
stats = _LazyModule("scipy.stats")
