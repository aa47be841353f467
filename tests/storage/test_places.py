import os
from pathlib import Path

import pytest

from episweep.storage import places
from support.commands import command


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("s3://bucket/runs/a", "s3://bucket/runs/a"),
        ("S3://bucket/runs/a/", "s3://bucket/runs/a"),
        (Path("s3://bucket/a b"), "s3://bucket/a b"),
        ("/var/tmp/episweep-mirrors-x_1/0f3a/s3:/bucket/a", "s3://bucket/a"),
        ("runs/s3://a", None),
        ("today:/a", None),
    ],
)
def test_an_address_is_told_from_a_folder(given, url):
    assert places.url_of(given) == url


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ("ftp://host/run", "no place for a run"),
        ("file:///tmp/run", "no place for a run"),
        ("s3://bucket/../run", "empty or relative part"),
        ("s3://bucket/try#1", "an address cannot hold"),
        ("s3://bucket/%2e%2e/run", "an address cannot hold"),
        ("s3://", "empty or relative part"),
        ("s3://bucket/run", "AWS_ACCESS_KEY_ID"),
        ("gs://bucket/run", "needs credentials"),
    ],
)
def test_an_address_that_cannot_be_used_is_refused_and_makes_no_folder(lab, monkeypatch, out, words):
    monkeypatch.chdir(lab.folder)
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    assert words in command("run", lab.talk, "model=scripted/echo", f"out='{out}'", code=2)
    assert [path.name for path in lab.folder.iterdir()] == ["talk.py"]
