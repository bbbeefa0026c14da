"""The command line. Each command is a module with `HELP`, `add_arguments` and `run`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from fzero import __version__
from fzero.errors import FzeroError

COMMANDS = ("demo", "plan", "check", "inspect", "export")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fzero", description="ZeRO as pure functions on PyTorch.")
    parser.add_argument("--version", action="version", version=f"fzero {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {name: importlib.import_module(f"fzero.cli.{name}") for name in COMMANDS}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.HELP, description=module.HELP))
    args = parser.parse_args(argv)
    try:
        status = modules[args.command].run(args)
        print(end="", flush=True)
        return status
    except BrokenPipeError:  # as under `| head`; Python would flush once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except FzeroError as error:
        print(f"fzero {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
