import os
import re
import subprocess
import sys

from fzero.cli import main


def test_the_demo_learns_on_two_ranks_with_a_read_only_home_and_no_compiler(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    # Nothing can be created below a file, even by root.
    environment = os.environ | {
        "HOME": str(tmp_path / "text" / "home"),
        "PATH": "",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "fzero", "demo", "--steps", "40", "--text", str(tmp_path / "text")]
    output = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True, timeout=200
    ).stdout
    losses = [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", output)]
    assert losses[0] > 5 > 1.5 > losses[-1]
    assert all(part in output for part in ("2 ranks on cpu", "Memory per rank", "40/40", "the quic"))


def test_a_missing_or_short_text_is_named(tmp_path, capsys):
    (tmp_path / "short").write_text("abc")
    assert [main(["demo", "--text", str(tmp_path / name)]) for name in ("absent", "short")] == [1, 1]
    assert re.search(r"absent: No such file.*\n.*short has 3 bytes", capsys.readouterr().err)
