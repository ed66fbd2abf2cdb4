"""The `safeloader` command.

Each subcommand is a module with `add_to(subparsers)`, which sets a `run` default. torch is imported
only once one of them runs.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from safeloader._cli import bench, capture, check, run
from safeloader._cli.target import BadCall, exit_status, is_target

_SUBCOMMANDS = (run, check, bench)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadCall(f"{message} (see `{self.prog} --help`)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 0 when all is well, 1 for findings, 2 for a bad call."""
    return exit_status(lambda: _run([*(sys.argv[1:] if arguments is None else arguments)]))


def _run(arguments: list[str]) -> int:
    parser = _Parser(prog="safeloader", description="Tools for PyTorch datasets and loaders.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_to(subparsers)
    if arguments[:1] == ["run"]:
        own, words = run.split(arguments[1:])
        return run.run(parser.parse_args(["run", *own], argparse.Namespace(words=words)))
    if "--" in arguments:
        at = arguments.index("--")
        own, words = arguments[:at], arguments[at + 1 :]
        if len(words) != 1 or os.path.exists(words[0]) or not is_target(words[0]):
            options, rest = parser.parse_known_args([*own, "SCRIPT"])
            if rest == ["SCRIPT"]:
                parser.error("give a TARGET or a script after --, not both")
            if rest:
                parser.error(f"unrecognized arguments: {' '.join(rest)}")
            return capture.run_in_script(options, words)
    options = parser.parse_args(arguments)
    return int(options.run(options))
