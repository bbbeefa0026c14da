"""Only the device module names a vendor."""

import re
from pathlib import Path

import fzero
import fzero_kernels

VENDOR = re.compile(r"""torch\.(cuda|xpu)\b|\.is_cuda\b|\.cuda\(|["'](cuda|xpu)\b""")
DEVICE_API = re.compile(r"torch\.(accelerator\.|get_device_module\(|Stream\(|Event\()|pin_memory[=(]")
SEAM = "fzero/storage/device.py"
# What each other file may say, and why.
EXCEPTIONS = {
    "fzero/update/capture.py": "CUDA graphs",
    "fzero_kernels/gpu.py": "Triton's targets and CUDA graphs",
    "fzero/interop/ort.py": "a word in ORTTrainer's options",
    "fzero/interop/ort_keys.py": "a word in ORTTrainer's options",
    "fzero/planner/rehearsal.py": "the planner's argument",
    "fzero/planner/meshes.py": "the planner's argument",
    "fzero/cli/plan.py": "the planner's argument",
}


def files_with(pattern, *packages):
    root = Path(fzero.__file__).parents[1]
    paths = [path for package in packages for path in Path(package.__file__).parent.rglob("*.py")]
    return {path.relative_to(root).as_posix() for path in paths if pattern.search(path.read_text())}


def test_no_other_code_asks_for_cuda():
    assert files_with(VENDOR, fzero, fzero_kernels) == {SEAM, *EXCEPTIONS}


def test_streams_events_and_pinning_go_through_one_module():
    assert files_with(DEVICE_API, fzero) == {SEAM}
