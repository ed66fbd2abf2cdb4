"""`safeloader run`."""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from safeloader._cli import launch
from safeloader._cli.target import BadCall

_SWITCHES = {
    "--reuse-workers": "keep workers warm between epochs (the default)",
    "--import-script": "have workers import the script (default: decide by its source)",
}
_WITHOUT_VALUE = {"-h", "--help", "--quiet", *_SWITCHES, *(f"--no{x[1:]}" for x in _SWITCHES)}
_NOT_OPTIONS = {"command", "run", "quiet", "words"}


def add_to(subparsers: Any) -> None:
    summary = "run a script with every DataLoader on safeloader's engine"
    parser = subparsers.add_parser(
        "run",
        help=summary,
        description=f"R{summary[1:]}. The options are those of safeloader.install().",
        usage="safeloader run [OPTIONS] script.py|-m module [ARGUMENTS]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--quiet", action="store_true", default=False, help="print no summary at exit")
    add("--device", type=_device, help="deliver batches to this device, such as cuda or auto")
    add("--num-workers", type=_workers, metavar="N|auto", help="replace each loader's count")
    add("--seeding", choices=("worker", "batch"), help="what a batch's random draws depend on")
    add("--fetch-threads", type=_positive, metavar="N", help="threads that fetch a batch's samples")
    add("--max-skipped", type=_count, metavar="N", help="failing samples to drop in an epoch")
    add("--max-restarts", type=_count, metavar="N", help="dead workers to replace in an epoch")
    add("--pickling", choices=("warn", "strict", "quiet"), help="what to do about lambdas")
    for name, text in _SWITCHES.items():
        add(name, action=argparse.BooleanOptionalAction, help=text)
    parser.set_defaults(run=run)


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The options of `run`, and the program with its own arguments, which argparse must not see."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        word = arguments[at]
        if word == "--":
            return [*arguments[:at]], [*arguments[at + 1 :]]
        if word.startswith("-m"):
            break
        at += 1 if "=" in word or word in _WITHOUT_VALUE else 2
    return [*arguments[:at]], [*arguments[at:]]


def run(options: argparse.Namespace) -> int:
    """Become the program, so that its signals and its exit status are its own."""
    command = launch.command_for(options.words)
    given = {name: value for name, value in vars(options).items() if name not in _NOT_OPTIONS}
    if "device" in given:
        _check_device(given["device"])
    environment = launch.environment_for({"options": given, "summary": not options.quiet})
    if sys.platform == "win32":  # there, exec starts another process and does not wait for it
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)  # the console sends them to the program too
        return ctypes.c_int32(subprocess.call(command, env=environment)).value  # as exit takes it
    else:
        os.execve(command[0], command, environment)


def _check_device(device: str | int) -> None:
    from safeloader._device import resolve_device

    try:
        resolve_device(device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise BadCall(str(error)) from error


def _device(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _workers(text: str) -> str | int:
    return text if text == "auto" else _count(text)


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, not {text!r}")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, 1)
