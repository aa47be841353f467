import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[1]
pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo_beside_the_users_own_modules(tmp_path, source):
    if not (PROJECT / ".git").exists():
        pytest.skip("needs a git checkout")
    package = f"git+file://{PROJECT}"
    if source == "wheel":
        call("git", "clone", PROJECT, tmp_path / "clone")
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone")
        [package] = tmp_path.glob("dist/*.whl")
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    # Borrow the dependencies. A folder named in a .pth file is not searched for the editable install's own hook.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (work := tmp_path / "work" / "conf").mkdir(parents=True)
    for name in ("tasks.py", "storage.py", "conf/__init__.py"):
        (work.parent / name).write_text("raise SystemExit('The wrong module was imported.')")
    there = {"cwd": work.parent, "env": os.environ | {"PYTHONPATH": str(work.parent)}}
    assert str(site) in call(python, "-c", "import episweep; print(episweep.__file__)", **there)
    command = python.with_name("episweep")
    assert " 0 failed, 0 pending" in call(command, "run", "experiment=demo", "out=run", **there)
    assert "<svg" in call(command, "report", "run", "--format", "html", **there)
    call(command, "init", "starter", **there)
