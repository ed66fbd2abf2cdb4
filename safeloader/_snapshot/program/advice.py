"""Recognises calls that set a library up, and errors that may mean a worker lacks such set-up."""

from __future__ import annotations

import functools
import re
import sys

from safeloader._user_code import frames, is_user_frame, is_user_module

# What the trainer sets up in these is sent with the settings of its process.
CORE_PACKAGES = frozenset({*sys.stdlib_module_names, "cloudpickle", "numpy", "safeloader", "torch"})


def setup_advice(error: BaseException) -> str:
    """Return advice to append to a worker's error, if it came from inside a third-party library.

    The advice says that set-up which the trainer did in that library may be missing in the worker.
    For any other error, the result is an empty string.
    """
    modules = []
    for frame, _ in frames(error):
        if is_user_frame(frame):
            break
        modules.append(str(frame.f_globals.get("__name__")))
    for module in (*reversed(modules), type(error).__module__):
        package = module.partition(".")[0]
        known = package in sys.modules and package not in CORE_PACKAGES
        if known and not is_user_module(sys.modules[package]):
            return (
                f"\nThis error comes from inside {package}. A worker is a new process, so set-up "
                f"that the main process did in {package} may be missing there. To tell, run with "
                "num_workers=0: if the error goes away, that is the cause.\n"
                "Fix: in that case, repeat the set-up calls in worker_init_fn."
            )
    return ""


_SETUP_NAME = re.compile(
    r"(?i:(un|de)?(register|install|activate)|(en|dis)able|configure|initiali[sz]e|setup|override)"
    r"|(?i:set|use|init|config|add|patch|select|bind|update|reset)([_A-Z]|$)|.*_(config|options?)$"
)


@functools.lru_cache(maxsize=1 << 14)
def sounds_like_setup(name: str) -> bool:
    """Whether a function's name suggests that it changes a setting or a registry.

    `set_backend` and `register_codec` do. `load_config` and `set_seed` do not.
    """
    is_other = name.startswith(("load_", "save_", "from_")) or "seed" in name.lower()
    return bool(_SETUP_NAME.match(name)) and not is_other
