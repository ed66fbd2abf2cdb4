"""What `safeloader run` and `bench` do, once `cli.py` has parsed their options.

Each takes the parsed options and returns an exit status. `bench` runs either in the command's own
process, where `options.target` is a string such as "data.py:train", or inside the user's script,
where it is a `Captured`. It keeps standard output for its result alone, so that `--json` can be
piped: whatever the user's code prints goes to standard error.

Whatever needs torch is imported inside a function, so that `run` and `--help` start at once.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from safeloader._cli import launcher, target
from safeloader._cli.target import BadCall
from safeloader._errors import PicklabilityError

if TYPE_CHECKING:
    from safeloader._bench.results import BenchmarkResult

# ---- safeloader run ----


_NOT_OPTIONS = {"command", "run", "quiet", "words"}  # parsed, but not arguments of `install`


def run(options: argparse.Namespace) -> int:
    """Replace this process with the user's program, which then gets signals and exits as usual."""
    command = launcher.command_for(options.words)
    given = {name: value for name, value in vars(options).items() if name not in _NOT_OPTIONS}
    if "device" in given:
        from safeloader._device import resolve_device

        _check_ahead(resolve_device, given["device"])
    environment = launcher.environment_to_run(given, options.quiet)
    if sys.platform == "win32":  # there, exec starts another process and does not wait for it
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)  # the console sends them to the program too
        # Windows gives an unsigned status, such as 0xC0000005, and `sys.exit` needs a signed one.
        return ctypes.c_int32(subprocess.call(command, env=environment)).value
    else:
        try:
            os.execve(command[0], command, environment)
        except OSError as error:
            raise launcher.not_a_program(command[0]) from error


def _check_ahead(check: Callable[..., object], *arguments: object) -> None:
    """Call a function that checks an option, and raise `BadCall` now for a fault that it finds."""
    try:
        check(*arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise BadCall(str(error)) from error


# ---- safeloader bench ----


def bench(options: argparse.Namespace) -> int:
    """Measure the target and print the result. Returns 1 if it cannot be sent to workers."""
    from safeloader._bench.results import check_plot_file, require
    from safeloader._device import resolve_device

    plot = options.plot
    _check_ahead(require, "psutil", "rich", *(["matplotlib"] if plot else []))
    _check_ahead(resolve_device, options.device)
    if plot:
        _check_ahead(check_plot_file, plot)
    try:
        with target.output_aside():
            result = _measure(options)
    except PicklabilityError as error:
        print(error, file=sys.stderr)
        return 1
    text = json.dumps(result.to_dict(), indent=2) if options.json else str(result)
    target.print_result(text)
    if plot:
        with target.blaming(f"drawing {plot}"):
            result.plot(plot)
    return 0


def _measure(options: argparse.Namespace) -> BenchmarkResult:
    """Load the target, and call `benchmark` with the options that were given."""
    from safeloader._bench.benchmark import benchmark

    is_script = isinstance(options.target, target.Captured)
    if options.loader and not is_script:
        raise BadCall(
            f"--loader chooses among a script's loaders, and {options.target} names only one. "
            "Fix: leave it out, or give `-- script.py` in place of the TARGET"
        )
    subject, notes = target.load_target(options.target), []
    if is_script:
        number, text = len(options.target.order), options.target.order[-1]
        print(f"safeloader: measuring {text}", file=sys.stderr)
        notes.append(
            f"Measured {text}, number {number} among those that the script iterates. "
            f"For the next one, pass --loader {number + 1}."
        )
    own = ("workers", "seconds", "step_ms", "compare", "profile")
    names = (*own, "device", "batch_size", "fetch_threads")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    with target.blaming("the benchmark"):
        result = benchmark(subject, **given)
    return dataclasses.replace(result, notes=(*result.notes, *notes))
