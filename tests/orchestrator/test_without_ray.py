"""Episweep installs and plays where Ray has no wheel."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from episweep import ConfigError
from episweep.preview import preview

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("python", "system", "machine", "has_wheel"),
    [
        ("3.11", "linux", "x86_64", True),
        ("3.14", "darwin", "arm64", True),
        ("3.15", "linux", "x86_64", False),
        ("3.12", "darwin", "x86_64", False),
    ],
)
def test_ray_is_required_only_where_it_has_a_wheel(python, system, machine, has_wheel):
    lists = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    markers = [found.marker for each in lists for line in each if (found := Requirement(line)).name == "ray"]
    place = {"python_version": python, "sys_platform": system, "platform_machine": machine}
    assert {marker.evaluate(place) for marker in markers} == {has_wheel}


def test_a_missing_ray_is_named_before_anything_is_played(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    settings = [lab.talk, "model=scripted/echo", "engine=ray"]
    for start in (lambda: lab.run(*settings), lambda: preview(settings)):
        with pytest.raises(ConfigError, match=r"engine=ray cannot run here: Ray .* Use engine=local"):
            start()
    assert not lab.out.exists()
    lab.run(*settings, "engine=local", "max_calls=1")
    with pytest.raises(ConfigError, match="cannot run here"):
        lab.resume("engine=ray", "max_calls=9")
    assert lab.resume("engine=local", "max_calls=9").scored == 1
