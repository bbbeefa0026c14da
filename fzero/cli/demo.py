"""`fzero demo`: starts the ranks of the demo."""

import argparse
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from fzero.comm.job import choose_device, default_backend, timeout
from fzero.errors import FzeroError, check_count
from fzero.storage.device import device_count

HELP = "train a small GPT on two ranks, or on every GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", metavar="FILE", help="what to learn (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=800, help="default: %(default)s")
    parser.add_argument("--stage", type=int, choices=range(4), default=2, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    from fzero.demo.text import read_text
    from fzero.demo.train import CONTEXT, train

    check_count("demo", "--steps", args.steps)
    text = read_text(args.text, at_least=CONTEXT + 1)
    world_size = device_count() or 2
    if "WORLD_SIZE" in os.environ or world_size == 1:
        train(text, args.steps, args.stage)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, Path(folder, "rendezvous").as_uri(), text.numpy(), args.steps, args.stage)
        try:
            start_processes(_rank, arguments, nprocs=world_size, daemon=True)
        except ProcessException as error:
            raise FzeroError(str(error).strip()) from error
    return 0


def _rank(rank: int, world_size: int, rendezvous: str, text: object, steps: int, stage: int) -> None:
    from fzero.demo.train import train

    os.environ["LOCAL_RANK"] = str(rank)
    # The machine's name need not resolve for ranks that share it.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    choose_device(None)
    dist.init_process_group(default_backend(), rendezvous, timeout(), world_size, rank)
    with suppress(KeyboardInterrupt):
        train(torch.as_tensor(text), steps, stage)
        dist.destroy_process_group()
