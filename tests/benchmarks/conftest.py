import json
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(FOLDER))  # the scripts import their neighbours


@pytest.fixture
def script(tmp_path):
    """Runs a benchmark as a user does, and returns what it printed and the JSON that it wrote."""

    def run(name, arguments, launcher=""):
        out = tmp_path / "out.json"
        command = [sys.executable, *launcher.split(), FOLDER / name, *arguments.split(), "--json", out]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=280)
        assert done.returncode == 0, done.stdout + done.stderr[-4000:]
        return done.stdout, json.loads(out.read_text())

    return run
