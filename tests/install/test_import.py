import json
import os
import subprocess
import sys

PROBE = """
import json, os, sys, time
import psutil, torch

# An installed package has its bytecode, and a checkout may not. So a child makes it first.
sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[1], False
if not os.fork():
    import fzero
    os._exit(0)
os.wait()

def running():
    me, joined = psutil.Process(), torch.distributed.is_initialized()
    return [me.num_threads(), len(me.children()), joined, torch.cuda.is_initialized()]

before, modules, started = running(), set(sys.modules), time.process_time()
import fzero
seconds = time.process_time() - started
print(json.dumps([seconds, before, running(), sorted(sys.modules.keys() - modules)]))
"""
HEAVY = {
    "h5py",
    "hjson",
    "llvmlite",
    "rich",
    "sympy",
    "tensorboard",
    "torch._dynamo",
    "transformers",
    "triton",
}


def test_import_is_quick_and_starts_nothing_even_under_a_launcher(tmp_path):
    launcher = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    output = subprocess.check_output(
        [sys.executable, "-c", PROBE, tmp_path], env=os.environ | launcher, timeout=120
    )
    seconds, before, after, modules = json.loads(output)
    assert after == before and after[1:] == [0, False, False]
    assert not HEAVY.intersection(modules)
    assert seconds < 0.3  # of processor time, which a busy machine does not stretch
