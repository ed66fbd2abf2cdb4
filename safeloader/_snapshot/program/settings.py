"""The settings of the trainer's process that a forked worker would have inherited."""

from __future__ import annotations

import contextlib
import functools
import importlib
import linecache
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from safeloader._compat.loading import print_options, set_deterministic
from safeloader._compat.processes import set_environment, warning_filters
from safeloader._snapshot.program.lines import cells
from safeloader._snapshot.program.modules import find
from safeloader._user_code import (
    namespace_of,
    project_record,
    set_project_record,
    user_module_names,
)

_GROUP_QUESTIONS = "is_initialized", "get_rank", "get_world_size", "get_backend"


class _Knob(NamedTuple):
    """How to read and write one setting of a module. Both functions are given the module.

    The setting is sent to workers only if the trainer has imported that module.
    """

    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _attribute(module: str, path: str) -> _Knob:
    """A knob for a module's variable, such as `MAX_IMAGE_PIXELS` or `backends.mkldnn.enabled`."""
    owner, _, name = path.rpartition(".")
    return _Knob(
        module,
        lambda m: getattr(find(m, owner), name, None),
        lambda m, value: setattr(find(m, owner), name, value),
    )


def _pair(module: str, getter: str, setter: str, *first: object) -> _Knob:
    """A knob for a setting that two functions read and write. Both take the arguments `first`."""
    return _Knob(
        module,
        lambda m: getattr(m, getter)(*first),
        lambda m, value: getattr(m, setter)(*first, value),
    )


def _decimal_context(decimal: Any) -> tuple[Any, ...]:
    """The arguments of a `Context` like the current one. Its flags are left out."""
    now = decimal.getcontext()
    traps = [signal for signal, is_set in now.traps.items() if is_set]
    return now.prec, now.rounding, now.Emin, now.Emax, now.capitals, now.clamp, [], traps


def _umask(_: object) -> int:
    """Read the umask, where possible without changing it under the feet of another thread."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return int(status.read(512).split(b"Umask:")[1].split()[0], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def _limits(resource: Any) -> dict[int, tuple[int, int]]:
    kinds = [kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_")]
    return {kind: resource.getrlimit(kind) for kind in kinds}


def _set_limits(resource: Any, limits: dict[int, tuple[int, int]]) -> None:
    for kind, limit in limits.items() - _limits(resource).items():
        with contextlib.suppress(OSError, ValueError):  # a hard limit cannot be raised again
            resource.setrlimit(kind, limit)


def _matmul_precision(torch: Any) -> str | None:
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:  # the newer settings, one for each back end, disagree
        return None


def _csv_dialects(csv: Any) -> dict[str, dict[str, object]]:
    return {name: _public_attributes(csv.get_dialect(name)) for name in csv.list_dialects()}


def _public_attributes(obj: object) -> dict[str, object]:
    return {name: getattr(obj, name) for name in dir(obj) if not name.startswith("_")}


def _set_csv_dialects(csv: Any, dialects: dict[str, dict[str, object]]) -> None:
    for name in csv.list_dialects():
        csv.unregister_dialect(name)
    for name, options in dialects.items():
        csv.register_dialect(name, **options)


def _absl_values(flags: Any) -> dict[str, object]:
    """The values of absl's flags, if they are plain. The flags themselves cannot be pickled."""
    values = flags.FLAGS.flag_values_dict() if flags.FLAGS.is_parsed() else {}
    simple = (str, int, float, bool, type(None))
    return {
        name: value
        for name, value in values.items()
        if all(type(part) in simple for part in (value if type(value) is list else [value]))
    }


def _set_absl_values(flags: Any, values: dict[str, object]) -> None:
    """Give absl's flags the trainer's values. If any value is missing, mark them as unparsed."""
    if not values.keys() >= set(flags.FLAGS):
        flags.FLAGS.unparse_flags()  # so reading a flag raises, and does not give its default
        return
    for name in flags.FLAGS:
        if flags.FLAGS[name].value != values[name]:
            flags.FLAGS[name].value = values[name]
    flags.FLAGS.mark_as_parsed()


def _set_locale(locale: Any, name: str) -> None:
    try:
        locale.setlocale(locale.LC_ALL, name)
    except locale.Error:  # Windows refuses its own name for the user's locale, if that is not ASCII
        if locale.setlocale(locale.LC_ALL, "") != name:
            raise


def _set_level_names(logging: Any, names: dict[int, str]) -> None:
    for level, name in names.items():
        logging.addLevelName(level, name)


_KNOBS = [
    _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    _Knob("os", _umask, lambda m, mask: m.umask(mask)),
    _Knob("logging", lambda m: dict(m._levelToName), _set_level_names),
    _pair("calendar", "firstweekday", "setfirstweekday"),
    _pair("csv", "field_size_limit", "field_size_limit"),
    _Knob("csv", _csv_dialects, _set_csv_dialects),
    _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    _Knob("locale", lambda m: m.setlocale(m.LC_ALL), _set_locale),
    _Knob("decimal", _decimal_context, lambda m, parts: m.setcontext(m.Context(*parts))),
    _pair("torch", "get_default_dtype", "set_default_dtype"),
    _pair("torch", "is_grad_enabled", "set_grad_enabled"),
    _Knob("torch", lambda _: _deterministic(), lambda _, flags: set_deterministic(*flags)),
    _Knob("torch", lambda _: print_options(), lambda m, options: m.set_printoptions(**options)),
    # Nothing reports whether denormals are flushed, but arithmetic shows it.
    _Knob("torch", lambda _: sys.float_info.min / 2 == 0, lambda m, on: m.set_flush_denormal(on)),
    _attribute("torch", "backends.mkldnn.enabled"),
    _Knob(
        "torch", _matmul_precision, lambda m, to: m.set_float32_matmul_precision(to or "highest")
    ),
    _pair("torch", "is_autocast_enabled", "set_autocast_enabled", "cpu"),
    _pair("torch", "get_autocast_dtype", "set_autocast_dtype", "cpu"),
    _Knob("numpy", lambda m: m.geterr(), lambda m, errors: m.seterr(**errors)),
    _Knob(
        "numpy",
        lambda m: {k: v for k, v in m.get_printoptions().items() if isinstance(v, (int, str))},
        lambda m, options: m.set_printoptions(**options),
    ),
    _Knob("absl.flags", _absl_values, _set_absl_values),
    _attribute("PIL.Image", "MAX_IMAGE_PIXELS"),
    _attribute("PIL.Image", "WARN_POSSIBLE_FORMATS"),
    _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    _attribute("PIL.ImageFile", "MAXBLOCK"),
    _attribute("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    _attribute("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"),
]
if hasattr(sys, "get_int_max_str_digits"):
    _KNOBS.append(_pair("sys", "get_int_max_str_digits", "set_int_max_str_digits"))
if hasattr(torch.backends.mkldnn, "matmul"):
    for kind in ("matmul", "conv", "rnn"):
        _KNOBS.append(_attribute("torch", f"backends.mkldnn.{kind}.fp32_precision"))
if sys.platform != "win32":
    import resource  # a knob is read only once its module is imported

    _KNOBS.append(_Knob(resource.__name__, _limits, _set_limits))
    _KNOBS.append(_pair("os", "getpriority", "setpriority", os.PRIO_PROCESS, 0))
if sys.platform == "linux":
    _KNOBS.append(_pair("os", "sched_getaffinity", "sched_setaffinity", 0))

MODULES = frozenset(knob.module for knob in _KNOBS)
# In a worker: each knob's value when its module had just been imported, by its position.
_defaults: dict[int, Any] = {}
# The working directory in which the script started, as nearly as can be told. Workers import the
# script there, since its top level may use relative paths.
_FIRST_DIRECTORY = getattr(multiprocessing.process, "ORIGINAL_DIR", None)

# In a worker: what `torch.distributed.get_rank` and the like return in the trainer, by their names.
_group: dict[str, object] = {}


@dataclass(frozen=True)
class Settings:
    """The trainer's settings as plain values, which a worker reads before it imports anything."""

    directory: str | None  # None if it was deleted
    first_directory: str | None
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    knobs: dict[int, Any]  # by position in `_KNOBS`
    loggers: dict[str, tuple[int, bool]]  # each level and `disabled`, where either is set
    log_disabled: int
    filters: list[tuple[Any, ...]]
    group: dict[str, object]
    project: str | None  # see `_user_code.project_record`
    user_modules: list[str]  # those whose top levels the trainer has run
    cells: dict[str, Any]  # the text of a notebook's cells, for tracebacks

    @classmethod
    def capture(cls) -> Settings:
        """Read this process's current settings."""
        loggers = {name: (x.level, x.disabled) for name, x in _loggers().items()}
        return cls(
            directory=_working_directory(),
            first_directory=_FIRST_DIRECTORY,
            path=[os.fspath(entry) for entry in sys.path],
            argv=list(sys.argv),
            environment=dict(os.environ),
            knobs={
                at: value
                for at, knob in enumerate(_KNOBS)
                if (module := sys.modules.get(knob.module)) and (value := knob.get(module)) != {}
            },
            loggers={name: state for name, state in loggers.items() if any(state)},
            log_disabled=logging.root.manager.disable,
            filters=[
                (action, message, (category.__module__, category.__name__), *rest)
                for action, message, kinds, *rest in warning_filters()
                for category in (kinds if isinstance(kinds, tuple) else [kinds])
            ],
            group=_group_answers(),
            project=project_record(),
            user_modules=user_module_names(),
            cells=cells(),
        )

    def apply(self, environment: dict[str, str]) -> None:
        """Apply the settings that imports and unpickling may depend on, with this environment.

        Logging levels and warning filters are left to `apply_filters`.
        """
        _enter(self.directory)
        set_project_record(self.project)
        sys.path[:], sys.argv[:] = self.path, self.argv
        linecache.cache.update(self.cells)
        importlib.invalidate_caches()
        set_environment(environment)
        if hasattr(time, "tzset"):  # not on Windows, nor in some cross-compiled Pythons
            time.tzset()
        note_defaults()
        for at, value in (_defaults | self.knobs).items():
            module = importlib.import_module(_KNOBS[at].module)
            _defaults.setdefault(at, now := _KNOBS[at].get(module))
            if now != value:
                with contextlib.suppress(OSError):  # the system refuses to raise a priority again
                    _KNOBS[at].set(module, value)
        _group.clear()
        _group.update(self.group)

    def apply_filters(self) -> None:
        """Apply the trainer's logging levels and warning filters.

        Call this after the imports, since a filter is dropped if its category is not yet imported.
        """
        for name in self.loggers:
            logging.getLogger(name)
        for name, logger in _loggers().items():
            logger.level, logger.disabled = self.loggers.get(name, (logging.NOTSET, False))
        logging.disable(self.log_disabled)  # this also clears the loggers' caches
        warnings.resetwarnings()
        for action, message, (module, name), *rest in self.filters:
            if category := namespace_of(sys.modules.get(module)).get(name):
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]


def note_defaults() -> None:
    """In a worker: note the settings of newly imported modules, before a dataset changes them."""
    for at, knob in enumerate(_KNOBS):
        if at not in _defaults and knob.module in sys.modules:
            _defaults[at] = knob.get(sys.modules[knob.module])


def _loggers() -> dict[str, logging.Logger]:
    listed = {**logging.root.manager.loggerDict, "root": logging.root}
    return {name: x for name, x in listed.items() if isinstance(x, logging.Logger)}


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _enter(directory: str | None) -> None:
    """Change to this directory. If it is gone, change to a new, empty directory and delete that.

    Relative paths then fail, as they do in a trainer whose directory was deleted.
    """
    try:
        os.chdir(directory or "")
    except FileNotFoundError:
        os.chdir(empty := tempfile.mkdtemp())
        with contextlib.suppress(OSError):  # Windows keeps a directory that is in use
            os.rmdir(empty)


def _deterministic() -> tuple[bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def _group_answers() -> dict[str, object]:
    """What `torch.distributed` says of the default group, by function name. Empty with no group."""
    group = torch.distributed
    if not (group.is_available() and group.is_initialized()):
        return {}
    return {name: getattr(group, name)() for name in _GROUP_QUESTIONS}


def answer_for_process_group() -> None:
    """Patch `torch.distributed` in a worker, so that `get_rank()` gives the trainer's rank.

    `is_initialized`, `get_world_size` and `get_backend` are patched in the same way. The worker
    joins no group, and a call that names a group goes to torch's own function.
    """

    def answering(name: str, own: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(own)
        def answer(*args: object, **kwargs: object) -> object:
            default_group = all(value is None for value in (*args, *kwargs.values()))
            return _group[name] if _group and default_group else own(*args, **kwargs)

        return answer

    if torch.distributed.is_available():
        for name in _GROUP_QUESTIONS:
            answer = answering(name, getattr(torch.distributed, name))
            setattr(torch.distributed, name, answer)
            setattr(torch.distributed.distributed_c10d, name, answer)
