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

from safeloader._cli import launcher, target
from safeloader._cli.target import BadCall
from safeloader._engine.arguments import ARGUMENTS
from safeloader._errors import PicklabilityError

# ---- safeloader run ----


_NOT_OPTIONS = {"command", "run", "quiet", "words"}  # parsed, but not arguments of `install`


def run(options: argparse.Namespace) -> int:
    """Replace this process with the user's program, which then gets signals and exits as usual."""
    given = {name: value for name, value in vars(options).items() if name not in _NOT_OPTIONS}
    with target.blaming("an option"):
        for name in given.keys() & ARGUMENTS:
            ARGUMENTS[name].check(name, given[name])
    command = launcher.command_for(options.words)
    environment = launcher.environment_to_run(given, options.quiet)
    try:
        if sys.platform == "win32":  # there, exec starts another process and does not wait for it
            for number in (signal.SIGINT, signal.SIGBREAK):
                signal.signal(number, lambda *_: None)  # the console sends them to the program too
            # Windows gives an unsigned status, such as 0xC0000005. `sys.exit` needs a signed one.
            return ctypes.c_int32(subprocess.call(command, env=environment)).value
        else:
            os.execve(command[0], command, environment)
    except OSError as error:
        raise launcher.not_a_program(command[0]) from error


# ---- safeloader bench ----


_NOT_ARGUMENTS = {"command", "run", "target", "loader", "json", "plot"}  # of `benchmark`


def bench(options: argparse.Namespace) -> int:
    """Time the user's dataset or loader and print the result. Return 1 if it cannot be pickled."""
    from safeloader._bench.benchmark import benchmark
    from safeloader._bench.results import check_plot_file

    if options.plot:
        with target.blaming("--plot"):
            check_plot_file(options.plot)
    given = {k: v for k, v in vars(options).items() if k not in _NOT_ARGUMENTS and v is not None}
    try:
        with target.output_aside(), target.blaming("the benchmark"):
            subject, notes = _subject(options.target, options.loader)
            result = benchmark(subject, **given)
    except PicklabilityError as error:
        print(error, file=sys.stderr)
        return 1
    result = dataclasses.replace(result, notes=(*result.notes, *notes))
    target.print_result(json.dumps(result.to_dict(), indent=2) if options.json else str(result))
    if options.plot:
        with target.blaming("--plot"):
            result.plot(options.plot)
    return 0


def _subject(source: str | target.Captured, number: int | None) -> tuple[object, list[str]]:
    """Return the dataset or loader to measure, and notes on it. `number` is that of --loader."""
    if isinstance(source, str):
        if number:
            raise BadCall(
                f"--loader chooses among a script's loaders, and {source} names only one. "
                "Fix: leave it out, or give `-- script.py` in place of the TARGET"
            )
        return target.load_target(source), []
    if source.refusal:
        raise source.refusal
    number = number or 1
    if source.iterated is None:
        listed = "; ".join(f"{at} is {text}" for at, text in enumerate(source.order, 1)) or "none"
        raise BadCall(f"the script never iterated loader number {number}. It iterated: {listed}")
    print(f"safeloader: measuring {source.order[-1]}", file=sys.stderr)
    return source.iterated, [
        f"Measured {source.order[-1]}, number {number} among those that the script iterates. "
        f"For the next one, pass --loader {number + 1}."
    ]
