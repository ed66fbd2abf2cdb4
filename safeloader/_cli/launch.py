"""Starts a user's program so that safeloader reaches it, and every Python process below it.

The program runs in an ordinary interpreter. Its environment has `boot/` on PYTHONPATH, and what is
to be done in SAFELOADER_RUN.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safeloader._cli.target import BadCall

SETTINGS = "SAFELOADER_RUN"
_PACKAGE = Path(__file__).parent.parent


def command_for(words: Sequence[str]) -> list[str]:
    """The command line for `script.py ARGUMENTS`, `-m module ARGUMENTS` or `torchrun ARGUMENTS`."""
    if not words or [*words] == ["-m"]:
        raise BadCall("name a script, or -m and a module")
    if words[0].startswith("-m") or os.path.exists(words[0]):
        return [sys.executable, *_interpreter_flags(), *words]
    beside_python = os.path.dirname(sys.executable)
    if program := shutil.which(words[0]) or shutil.which(words[0], path=beside_python):
        return [program, *words[1:]]
    raise BadCall(f"there is no file {words[0]}")


def _interpreter_flags() -> list[str]:
    """Those that came before `-m safeloader`, such as -u, unless they would hide `boot/`."""
    is_ours = getattr(sys.modules["__main__"], "__package__", None) == "safeloader"
    if not is_ours or sys.flags.ignore_environment or sys.flags.no_site:
        return []
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m"):  # -m, or as in -um
        last = flags.pop()[:-1]
        flags += [last] if last != "-" else []
    return flags


def environment_for(settings: dict[str, Any]) -> dict[str, str]:
    """The environment in which each process gives these to `inside.start`."""
    path = [str(_PACKAGE / "_cli" / "boot"), os.environ.get("PYTHONPATH", "")]
    if _PACKAGE.parent not in map(Path, sys.path[1:]):  # found only by the working directory
        path.append(str(_PACKAGE.parent))
    search_path = os.pathsep.join(filter(None, path))
    return {**os.environ, "PYTHONPATH": search_path, SETTINGS: json.dumps(settings)}
