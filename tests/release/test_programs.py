"""Programs that were written for a release still run, and nobody has edited them to make it so."""

import contextlib
import hashlib
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROGRAMS = sorted(HERE.glob("programs/*.py"))
# A release adds its own files here. Those of earlier releases never change.
SHA256 = {
    "programs/checkpoints.py": "a2a5edcc7f210e34009edf82ccabecccef7ffe3d94a27be38ebdc71cd45cc662",
    "programs/configs_and_extras.py": "097b6f886983c9bc07338a7ff8d9f3dafe336a3684174823b548f86c13b4b6c6",
    "programs/custom_loop.py": "edf35f32a10a40b1db90be60a3b05b3f7542eafcc3d824bd8584ca9c56d7e36f",
    "programs/hugging_face.py": "720697543e5540401ccd42af49c8ebf4514cb842073ca2d79c7b51a2faa1e14e",
    "programs/params_dict.py": "dbd50d6d3ecefdd472d4224c7e98042fb70c02c57eca5084260909e7cf1efb0e",
    "programs/rules_and_kernels.py": "ae032bb0e2ef0e4636538f2956adadfe13cd6475e7d625fcc88f89f08528a2fa",
    "programs/rules_and_states.py": "9cb3be99f8abe290693a789cc2b1a28233b23fa366cd6fe71f4da069ce869b03",
    "programs/splits_and_numerics.py": "f45e2e5120d2b313c9b087ce384aee58bf8e02c59df88796fd25c8104751e997",
    "programs/training_loop.py": "d53e79e66faed0ad6373ce16be942d2aa007a3445c6a47dd43ef4dc28fbf0834",
    "snapshots/0.1.0.json": "639768b186d8e0bcc9448c12faf186666496ba62962af8b6ebff36e30e5c0cf1",
    "snapshots/0.2.0.json": "49b54008ffb40ce2d8367b576b2cade13317f12747d5bc50d6180431f16fa17d",
}


def run(program, folder):
    with contextlib.chdir(folder):
        runpy.run_path(str(program), run_name="__main__")


def run_as_launched(program, folder):
    from tests.hf.trainer.runs import launched

    launched(run, program, folder)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
@pytest.mark.parametrize("world", [2, 1])  # two first, so that the processes start side by side
def test_the_program_runs(ranks, tmp_path, program, world):
    ranks(world, run_as_launched if program.stem == "hugging_face" else run, program, tmp_path)


def test_the_pinned_files_are_unchanged():
    found = {
        path.relative_to(HERE).as_posix(): hashlib.sha256(path.read_text("utf-8").encode()).hexdigest()
        for path in [*PROGRAMS, *HERE.glob("snapshots/*.json")]
    }
    assert found == SHA256, "a pinned file stands for a user's code: change fzero to suit it, not the reverse"
