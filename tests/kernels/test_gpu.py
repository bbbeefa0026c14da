"""The Triton kernels: in the interpreter, compiled for absent GPUs, and on a real one."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fzero_kernels as fk
from tests.kernels.cases import assert_same

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")(test))


def start(*args, **env):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, args)], env=inherited | env, cwd=HERE.parents[1], **pipes
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=250)
    finally:
        process.kill()
    assert process.returncode == 0, out + err
    return out


def compile_for(arch, *calls, **env):
    return start("-m", "tests.kernels.offline", arch, *calls, **env)


@pytest.mark.parametrize(
    ("file", "chosen"),
    [
        ("test_formulas.py", "interpreter"),
        ("test_encodings.py", "same_bits or a_box or (neighbour and amsgrad)"),
        pytest.param("test_encodings.py", "interpreter", marks=pytest.mark.slow),
    ],
)
def test_the_interpreter_passes_the_tests_of_the_other_backends(file, chosen):
    arguments = ("-m", "pytest", "-v", "-p", "no:cacheprovider", HERE / file, "-k", chosen)
    assert "[interpreter] PASSED" in finish(start(*arguments, TRITON_INTERPRET="1"))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Two processes fill one empty cache at once, as ranks do."""
    cache = str(tmp_path_factory.mktemp("triton"))
    processes = {arch: compile_for(arch, TRITON_CACHE_DIR=cache) for arch in (80, 90)}
    return cache, {arch: json.loads(finish(process)) for arch, process in processes.items()}


@pytest.mark.parametrize("arch", [80, 90])
def test_aligned_data_moves_16_bytes_at_a_time_without_atomics(compiled, arch):
    # Loads and stores for a thread's eight elements: two for each float32 list, one for each 16-bit list.
    want = {"norm": [(1, 0)], "adam": [(7, 7)], "amsgrad": [(9, 9)], "sgd": [(6, 4)], "scale": [(3, 2)]}
    want |= {
        "lamb": [(7, 4), (6, 3)],
        "lion": [(4, 4)],
        "average": [(4, 2)],
        "low-bit": [(2, 1)],
        "recode": [(2, 0)],
    }
    for call, launches in compiled[1][arch].items():
        wide = [
            block for launch in launches for block in launch["blocks"] if any(".v4." in op for op in block)
        ]
        encoded = {"v2.b32", "b16"} if call in ("low-bit", "recode") else set()  # eight codes, and a scale
        assert {op.partition(".global.")[2] for block in wide for op in block} <= {"v4.b32", *encoded}
        assert [
            (block.count("ld.global.v4.b32"), block.count("st.global.v4.b32")) for block in wide
        ] == want.pop(call)
        assert not any(launch["atomics"] for launch in launches)
    assert not want


def test_a_threads_codes_move_at_once_and_so_does_their_scale(compiled):
    aligned = next(b for b in compiled[1][90]["low-bit"][-1]["blocks"] if "st.global.v4.b32" in b)
    for access in ("ld", "st"):
        assert (aligned.count(f"{access}.global.v2.b32"), aligned.count(f"{access}.global.b16")) == (3, 2)


def test_a_damaged_or_unwritable_cache_is_passed_over(compiled, tmp_path):
    cache, reports = compiled
    for file in Path(cache).glob("*/*"):
        (file.parent / "lock").touch()
        if not file.name.startswith("__grp__"):
            file.write_text("damaged")
    # Nobody can make a directory under a file, root included.
    (tmp_path / "home").touch()
    damaged = compile_for(90, "scale", TRITON_CACHE_DIR=cache, TMPDIR=str(tmp_path))
    homeless = compile_for(90, "scale", HOME=str(tmp_path / "home"), TMPDIR=str(tmp_path))
    for out in [finish(damaged), finish(homeless)]:
        assert json.loads(out)["scale"] == reports[90]["scale"]
    assert not list(tmp_path.glob("fzero-triton-*"))


def train_step(p, g, mu, nu, copies, step, backend=None):
    norm, overflow = fk.norm(g, backend=backend)
    options = {"step": step, "lr": 0.1, "grad_scale": 1 / norm, "skip": overflow, "backend": backend}
    fk.adam_(p, g, mu, nu, copies=copies, **options)
    fk.lamb_(p, g, mu, nu, copies=copies, **options)
    fk.sgd_(p, g, mu, momentum=0.9, copies=copies, **options)
    fk.scale_into_(p[0], g[0], 1 / norm, add=True, backend=backend)


def state(sizes, device):
    torch.manual_seed(0)
    dtypes = [torch.float32, torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    return [list(torch.rand(sum(sizes)).to(device, dtype).split(sizes)) for dtype in dtypes]


def test_launches_and_uploads_do_not_grow_with_the_number_of_tensors(monkeypatch):
    from fzero_kernels import gpu, ops

    launches, uploads, upload = [], [], gpu._upload
    monkeypatch.setattr(ops, "_backend", lambda *args: gpu)
    monkeypatch.setattr(gpu, "_launch", lambda *args, **options: launches.append(args))
    monkeypatch.setattr(gpu, "_upload", lambda *args: uploads.append(args) or upload(*args))
    for sizes in ([5], [5] * 2000):
        gpu._RECENT.clear()
        launches[:], uploads[:], lists = [], [], state(sizes, "cpu")
        for _ in range(2):
            train_step(*lists, 1)
        assert (len(launches), len(uploads)) == (2 * 12, 5)


@on_gpu
def test_cuda_tensors_take_triton_by_default_and_never_make_the_host_wait(monkeypatch):
    from fzero_kernels import twin

    monkeypatch.delattr(twin, "run")
    sizes, step = [70_001, 0, 3], torch.ones((), device="cuda")
    warm, got, want = state(sizes, "cuda"), state(sizes, "cuda"), state(sizes, "cpu")
    train_step(*warm, step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_step(*got, step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    train_step(*want, 1)
    torch.testing.assert_close(torch.cat(got[0]).cpu(), torch.cat(want[0]))


@on_gpu
@pytest.mark.parametrize("prepare", [list, fk.TensorList])
def test_a_cuda_graph_replays_with_the_current_scalars(prepare):
    got, want = ([prepare(tensors) for tensors in state([70_001, 3], "cuda")] for _ in range(2))
    step, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    train_step(*got, step)
    with torch.cuda.graph(graph):
        train_step(*got, step)
    for _ in range(2):
        step += 1
        graph.replay()
    for count in (1, 2, 3):
        train_step(*want, count)
    assert_same(got[0], want[0])


@on_gpu
def test_a_cuda_tensor_of_more_than_2_to_the_31_elements_is_covered():
    if torch.cuda.mem_get_info()[0] < 5 << 30:
        pytest.skip("needs 5 GiB")
    big = torch.ones((1 << 31) + 77, dtype=torch.bfloat16, device="cuda")
    big[-1] = 3
    fk.scale_into_(big, big, 2.0, add=False)
    assert fk.sum_squares([big]).item() == 4 * (len(big) + 8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which Triton's driver fails")
def test_a_driver_that_cannot_start_is_a_warning_and_not_a_crash():
    from fzero_kernels import gpu

    with pytest.warns(UserWarning, match="Python's headers.*driver did not start"):
        assert not gpu.accepts(torch.device("cuda"))
