"""The settings of the trainer's process that a forked worker would have inherited."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safeloader._places import namespace_of
from safeloader._torch.loading import set_deterministic

_PILLOW_FLAGS = {
    "PIL.Image": ("MAX_IMAGE_PIXELS", "WARN_POSSIBLE_FORMATS"),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES", "MAXBLOCK"),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
}

# In a worker: the trainer's answers to the questions about its process group.
_group: dict[str, object] = {}


@dataclass(frozen=True)
class Settings:
    """It names no class of the user's, so a worker can read it before it can import them."""

    directory: str
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    recursion_limit: int
    default_dtype: torch.dtype
    grad_enabled: bool
    deterministic: tuple[bool, bool]
    numpy_errors: dict[str, Any]
    pillow: dict[tuple[str, str], object]
    log_levels: dict[str, int]
    log_disabled: int
    filters: list[tuple[Any, ...]]
    group: dict[str, object]

    @classmethod
    def capture(cls) -> Settings:
        loggers = {"root": logging.root, **logging.root.manager.loggerDict}
        return cls(
            directory=os.getcwd(),
            path=[os.fspath(entry) for entry in sys.path],
            argv=list(sys.argv),
            environment=dict(os.environ),
            recursion_limit=sys.getrecursionlimit(),
            default_dtype=torch.get_default_dtype(),
            grad_enabled=torch.is_grad_enabled(),
            deterministic=_deterministic(),
            numpy_errors=dict(np.geterr()),
            pillow={
                (module, name): value
                for module, names in _PILLOW_FLAGS.items()
                for name, value in namespace_of(sys.modules.get(module)).items()
                if name in names
            },
            log_levels={
                n: x.level for n, x in loggers.items() if getattr(x, "level", 0) or n == "root"
            },  # type: ignore[union-attr]
            log_disabled=logging.root.manager.disable,
            filters=[
                (a, m, (c.__module__, c.__name__), *rest) for a, m, c, *rest in warnings.filters
            ],
            group=_group_answers(),
        )

    def apply(self, environment: dict[str, str]) -> None:
        """What importing and unpickling may depend on."""
        os.chdir(self.directory)
        sys.path[:], sys.argv[:] = self.path, self.argv
        importlib.invalidate_caches()
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        sys.setrecursionlimit(self.recursion_limit)
        torch.set_default_dtype(self.default_dtype)
        torch.set_grad_enabled(self.grad_enabled)
        if _deterministic() != self.deterministic:
            set_deterministic(*self.deterministic)
        np.seterr(**self.numpy_errors)
        for (module, name), value in self.pillow.items():
            setattr(importlib.import_module(module), name, value)
        _group.clear()
        _group.update(self.group)

    def apply_filters(self) -> None:
        """What applies to loggers and warning classes that the dataset's imports have made."""
        for name, logger in logging.root.manager.loggerDict.items():
            if isinstance(logger, logging.Logger) and name not in self.log_levels:
                logger.level = logging.NOTSET
        for name, level in self.log_levels.items():
            logging.getLogger(name).level = level
        logging.disable(self.log_disabled)  # this also clears the loggers' caches
        warnings.resetwarnings()
        for action, message, (home, name), *rest in self.filters:
            if category := namespace_of(sys.modules.get(home)).get(name):
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]


def _deterministic() -> tuple[bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def _group_answers() -> dict[str, object]:
    group = torch.distributed
    if not (group.is_available() and group.is_initialized()):
        return {}
    return {
        "is_initialized": True,
        "get_rank": group.get_rank(),
        "get_world_size": group.get_world_size(),
        "get_backend": str(group.get_backend()),
    }


def rank_and_world_size() -> tuple[Any, Any]:
    answers = _group_answers()
    return answers.get("get_rank", 0), answers.get("get_world_size", 1)


def answer_for_process_group() -> None:
    """Make `torch.distributed` answer in this worker as in the trainer, with no group to join."""

    def answering(name: str, own: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(own)
        def answer(*args: object, **kwargs: object) -> object:
            default_group = all(value is None for value in (*args, *kwargs.values()))
            return _group[name] if _group and default_group else own(*args, **kwargs)

        return answer

    if torch.distributed.is_available():
        for name in ("is_initialized", "get_rank", "get_world_size", "get_backend"):
            answer = answering(name, getattr(torch.distributed, name))
            setattr(torch.distributed, name, answer)
            setattr(torch.distributed.distributed_c10d, name, answer)
