"""Installs fzero as a user would, with its declared dependencies alone. pip needs a package index."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.support import ROOT, STANDALONE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
LOCKS = (".cache/torch_extensions/py311_cpu/fzero/lock", ".triton/cache/lock")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(venv, *arguments):
    return run(sys.executable, "-m", "pip", "--python", venv / "bin/python", *arguments, cwd=venv)


def install(venv, source):
    pip(venv, "uninstall", "--yes", "fzero")
    pip(venv, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)


def use(venv, folder, *command, locks=()):
    """Runs with nothing but the venv on PATH, so with no compiler, and with a read-only home."""
    home = folder / "home"
    home.mkdir()
    for lock in locks:
        (home / lock).parent.mkdir(parents=True)
        (home / lock).touch()
    before = sorted(home.rglob("*"))
    home.chmod(0o555)
    environment = {
        "HOME": home,
        "PATH": f"{venv}/bin",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    output = run(*command, cwd=folder, env=environment, timeout=280)
    assert sorted(home.rglob("*")) == before  # root could write in spite of the mode
    return output


def assert_the_demo_learns(venv, folder):
    output = use(venv, folder, "fzero", "demo", "--steps", 20)
    losses = [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", output)]
    assert losses[-1] < losses[0] - 1
    assert "2 ranks on cpu" in output and "A sample" in output


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")  # a copy, because a build leaves files behind
    for name in ("fzero", "fzero_kernels"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=source)
    (built,) = source.glob("fzero-*-py3-none-any.whl")
    return built


def test_the_demo_runs_from_a_wheel(venv, wheel, tmp_path):
    install(venv, wheel)
    assert_the_demo_learns(venv, tmp_path)


def test_optimizers_and_offloads_need_no_build_tools_and_ignore_stale_locks(venv, wheel, tmp_path):
    install(venv, wheel)
    script = shutil.copy(Path(__file__).with_name("smoke.py"), tmp_path)
    output = use(venv, tmp_path, "torchrun", *STANDALONE, "--nproc-per-node=2", script, locks=LOCKS)
    assert output.count("matches") == 2 * 6


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_the_demo_runs_from_a_git_url(venv, tmp_path):
    install(venv, f"git+{ROOT.as_uri()}")
    assert_the_demo_learns(venv, tmp_path)
