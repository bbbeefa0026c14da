"""Needs root and iproute2: `FZERO_TEST_NETNS=1 pytest -m slow tests/faults/test_two_nodes.py`."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.faults.support import assert_matches_plain_pytorch, launch, torchrun, trace

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("FZERO_TEST_NETNS"), reason="set FZERO_TEST_NETNS=1, as root"),
]
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # They exist inside the two namespaces only.


def ip(line):
    return subprocess.run(["ip", *line.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def nodes():
    names = [f"fzero-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/30 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def test_two_nodes_train_across_a_wire_and_restart_together(tmp_path, nodes):
    with ExitStack() as stack:
        runs = []
        for index, (name, address) in enumerate(zip(nodes, ADDRESSES, strict=True)):
            flags = (
                *("--nnodes=2", "--nproc-per-node=1", "--max-restarts=1", f"--local-addr={address}"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", "--rdzv-id=test"),
                f"--rdzv-conf=is_host={int(index == 0)}",
            )
            command = torchrun(tmp_path, *flags, faults=[(1, 7, "SIGKILL")], late=0)
            runs.append(
                stack.enter_context(launch("ip", "netns", "exec", name, *command, GLOO_SOCKET_IFNAME="wire"))
            )
        assert [run.finish() for run in runs] == [0, 0], "\n".join(run.output for run in runs)
    assert trace(tmp_path, 1) == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    assert_matches_plain_pytorch(tmp_path)
    (wire,) = json.loads(ip(f"-n {nodes[1]} -json -statistics link show wire"))
    assert wire["stats64"]["tx"]["bytes"] > 100_000
