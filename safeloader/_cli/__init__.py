"""The `safeloader` command.

Each subcommand is a module with `add_to(subparsers)`, which sets a `run` default. torch is imported
only once one of them runs.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from safeloader._cli import bench, check
from safeloader._cli.target import BadCall

_SUBCOMMANDS = (check, bench)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadCall(f"{message} (see `{self.prog} --help`)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 0 when all is well, 1 for findings, 2 for a bad call."""
    parser = _Parser(prog="safeloader", description="Tools for PyTorch datasets and loaders.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_to(subparsers)
    try:
        options = parser.parse_args(arguments)
        return int(options.run(options))
    except BadCall as error:
        print("safeloader: error:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
