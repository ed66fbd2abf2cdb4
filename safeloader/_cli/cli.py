"""The `safeloader` command line: its options, and which function carries out each command.

There are three ways through `main`:

    safeloader check data.py:train           `checking.check` runs in this process, as `bench` does
    safeloader check -- train.py --lr 0.1    the same function runs inside the script's process
    safeloader run train.py --lr 0.1         `subcommands.run` makes this process the script

A script's own arguments are split off before argparse sees the line, since argparse would take
them for ours.

`safeloader check` looks up the stack for the user's lines, and stops at a frame of this module:
above that there is only the console script. Under `check --` the user's script is above the
command on the stack, and its lines must be seen. That is why the commands are in other files.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from safeloader._check.report import PICKLERS
from safeloader._cli import checking, launcher, subcommands
from safeloader._cli.target import BadCall, exit_status, is_target
from safeloader._engine.arguments import ARGUMENTS
from safeloader._version import __version__

_TARGET_HELP = (
    "file.py:name or module:name, naming a dataset, a loader, or a function without arguments "
    "that returns one; or `-- script.py ARGUMENTS`, or `-- -m module ARGUMENTS`, for the loaders "
    "that it builds"
)
_FLAGS = {"--" + name.replace("_", "-"): accepts for name, accepts in ARGUMENTS.items()}
# The options of `run` that also have a form such as --no-reuse-workers.
_SWITCHES = [flag for flag, accepts in _FLAGS.items() if accepts.switch]
# Every other option of `run` takes a value. `split_run_arguments` must know which do not.
_WITHOUT_VALUE = {"-h", "--help", "--quiet", *_SWITCHES, *(f"--no{x[1:]}" for x in _SWITCHES)}


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise BadCall(f"{message} (see `{self.prog} --help`)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    That is 0 when all is well, 1 for findings, and 2 for a bad call.
    """
    return exit_status(lambda: _dispatch([*(sys.argv[1:] if arguments is None else arguments)]))


def _dispatch(arguments: list[str]) -> int:
    """Parse the arguments, and carry out the command that they name."""
    parser = _Parser(prog="safeloader", description="Tools for PyTorch datasets and loaders.")
    parser.add_argument("--version", action="version", version=f"safeloader {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    _add_run(subparsers)
    _add_check(subparsers)
    _add_bench(subparsers)
    if arguments[:1] == ["run"]:
        own, words = split_run_arguments(arguments[1:])
        return subcommands.run(parser.parse_args(["run", *own], argparse.Namespace(words=words)))
    if "--" in arguments:
        at = arguments.index("--")
        own, words = arguments[:at], arguments[at + 1 :]
        # What follows is a script, unless it is all TARGETs, as in `check -- data.py:train`.
        if not words or os.path.exists(words[0]) or not all(map(is_target, words)):
            # argparse requires a TARGET. A placeholder stands in for the script.
            options, rest = parser.parse_known_args([*own, "SCRIPT"])
            if options.target not in ("SCRIPT", ["SCRIPT"]):
                parser.error("give a TARGET or a script after --, not both")
            if rest:
                parser.error(f"unrecognized arguments: {' '.join(rest)}")
            return launcher.run_in_script(options, words)
    options = parser.parse_args(arguments)
    return int(options.run(options))


# ---- The options of each command ----


def _add_run(subparsers: Any) -> None:
    """Add `run`. Each option but --quiet goes to `install` as the argument of the same name."""
    summary = "run a script with every DataLoader on safeloader's engine"
    parser = subparsers.add_parser(
        "run",
        help=summary,
        description=f"R{summary[1:]}. The options are those of safeloader.install().",
        usage="safeloader run [OPTIONS] script.py|-m module [ARGUMENTS]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,  # so `install` gets only the options that were given
    )
    add = parser.add_argument
    add("--quiet", action="store_true", default=False, help="print no summary at exit")
    add("--num-workers", type=_workers, metavar="N|auto", help="replace each loader's count")
    for flag, accepts in _FLAGS.items():
        if accepts.switch:
            add(flag, action=argparse.BooleanOptionalAction, help=accepts.help)
        else:
            choices, metavar = accepts.choices or None, None if accepts.least is None else "N"
            add(flag, type=_name_or_number, choices=choices, metavar=metavar, help=accepts.help)
    parser.set_defaults(run=subcommands.run)


def split_run_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split what follows `run` into our options, and the program with its own arguments.

    For example, `--device cuda train.py --quiet` splits just before `train.py`.
    """
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        word = arguments[at]
        if word == "--":
            return [*arguments[:at]], [*arguments[at + 1 :]]
        if word.startswith("-m"):
            break
        at += 1 if "=" in word or word in _WITHOUT_VALUE else 2
    return [*arguments[:at]], [*arguments[at:]]


def _add_check(subparsers: Any) -> None:
    summary = "find what cannot be sent to a spawned worker"
    parser = subparsers.add_parser("check", help=summary, description=summary.capitalize())
    add = parser.add_argument
    add("target", metavar="TARGET", nargs="+", help=_TARGET_HELP)
    add(
        "--pickler",
        choices=PICKLERS,
        default="pickle",
        help="pickle: what torch's spawn loader can send (default); safeloader: what ours can",
    )
    add("--probe", type=_count(0), default=0, metavar="N", help="compare N samples with a worker's")
    output = parser.add_mutually_exclusive_group()
    output.add_argument(
        "--format",
        choices=("full", *checking.ONE_LINE_FORMATS),
        default="full",
        help="full: with source and fixes (default); concise: file:line:column: kind message; "
        "github: annotations for GitHub Actions",
    )
    output.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=checking.check)


def _add_bench(subparsers: Any) -> None:
    summary = "measure loading at several worker counts, and recommend one"
    parser = subparsers.add_parser("bench", help=summary, description=summary.capitalize())
    add = parser.add_argument
    add("target", metavar="TARGET", help=_TARGET_HELP)
    add(
        "--workers",
        type=lambda text: [_workers(word.strip()) for word in text.split(",")],
        metavar="N,N,...",
        help="the counts to try, or auto (default: 0 and the powers of two up to the usable CPUs)",
    )
    add("--seconds", type=_duration, help="time each count for this long (default: 3)")
    add("--step-ms", type=_duration, metavar="MS", help="pause after each batch, as training would")
    add("--loader", type=_count(1), metavar="N", help="measure the Nth loader that a script uses")
    add("--compare", action="store_true", help="also measure torch's fork and spawn loaders")
    add("--profile", action="store_true", help="time each line of yours, and each transform")
    add("--device", help="include the transfer to this device, such as cuda or auto")
    add("--batch-size", type=_count(1), metavar="N", help="default: the loader's, or else 1")
    add("--fetch-threads", type=_count(1), metavar="N", help="default: the loader's, or 1")
    add("--json", action="store_true", help="print the result as JSON")
    # Made absolute at once, since the target may change the working directory.
    add("--plot", type=os.path.abspath, metavar="FILE", help="also draw a .png, .svg or .pdf file")
    parser.set_defaults(run=subcommands.bench)


# ---- The types of the options ----


def _name_or_number(text: str) -> str | int:
    """Parse a word such as "auto" or "cuda:1", or else a whole number."""
    return int(text) if text.isdecimal() else text


def _duration(text: str) -> float:
    """Parse a length of time, so that a mistake shows before the user's script has run."""
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"expected a number, 0 or more, not {text!r}")


def _count(least: int, or_auto: bool = False) -> Callable[[str], str | int]:
    """Make the type of an option that takes a whole number."""

    def convert(text: str) -> str | int:
        if (text.isdecimal() and int(text) >= least) or (or_auto and text == "auto"):
            return _name_or_number(text)
        expected = f"a whole number, {least} or more{', or auto' if or_auto else ''}"
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return convert


_workers = _count(0, or_auto=True)
