"""Lists the packages, which setuptools cannot discover through the folder mapping in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = {"orchestrator": "episweep"} | {name: f"episweep.{name}" for name in ("conf", "storage", "tasks")}

setup(
    packages=[
        name
        for folder, package in FOLDERS.items()
        for name in [package, *(f"{package}.{child}" for child in find_packages(folder))]
    ]
)
