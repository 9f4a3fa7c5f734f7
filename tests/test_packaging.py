import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "src/draftmill": "draftmill",
    "flows": "draftmill/flows",
    "tasks": "draftmill/tasks",
    "recipes": "draftmill/recipes",
}


def copy_source(source):
    """Building in a copy leaves the checkout clean. Returns the files that a wheel should hold."""
    files = set()
    for folder, package in PACKAGES.items():
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
        files |= {f"{package}/{file.relative_to(copy)}" for file in copy.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    return files


@pytest.mark.operations
def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path, prefect_url):
    expected = copy_source(source := tmp_path / "source")
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PREFECT_API_URL": prefect_url}
    where = [sys.executable, "-c", "import draftmill.flows as flows; print(flows.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=env, text=True).startswith(str(tmp_path / "site"))
    command = [sys.executable, "-m", "draftmill", "run", "demo", "--until", "tokenize", "--json"]
    stages = json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))["stages"]
    rows = {"B1": 12, "B2": 64, "B3": 48, "B4": 48, "B5": 48, "B6": 64, "B7": 64, "B8": 12}
    assert [(stage["dataset"][:2], stage["rows"]) for stage in stages] == list(rows.items())
