"""The table of the arguments that safeloader adds to torch's loader.

The loader, `install` and the flags of `safeloader run` all read it. To add an argument, give
`Arguments` a field, and add it to the constructor's signature in `_loader/dataloader.py`.

The command line imports this file, so it must not import torch.
"""

from __future__ import annotations

import dataclasses
import numbers
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import torch


class Accepts(NamedTuple):
    """Says which values an argument takes. If it sets no limit, the argument is a device."""

    help: str  # for `safeloader run --help`
    choices: tuple[str, ...] = ()
    switch: tuple[bool | None, ...] = ()  # True and False, and perhaps None
    least: int | None = None  # of a count

    def check(self, name: str, value: Any) -> None:
        """Raise TypeError or ValueError unless the argument of this name may have this value."""
        if self.choices:
            if value not in self.choices:
                raise ValueError(f"{name}={value!r} is unknown. Fix: pass one of {self.choices}.")
        elif self.switch:
            if value not in self.switch:
                raise TypeError(f"{name}={value!r}. Fix: pass one of {self.switch}.")
        elif self.least is not None:
            is_whole = isinstance(value, numbers.Integral) and value is not True
            if not is_whole or value < self.least:
                raise (ValueError if is_whole else TypeError)(
                    f"{name}={value!r} is not a count. Fix: pass an integer, {self.least} or more."
                )
        elif value != "auto":  # choosing the device would start the CUDA driver
            from safeloader._device import resolve_device

            resolve_device(value)


def _argument(default: Any, help: str, **limit: Any) -> Any:
    return dataclasses.field(default=default, metadata={"accepts": Accepts(help, **limit)})


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A value for each argument, checked as this object is made. `DataLoader` explains them."""

    device: torch.device | str | int | None = _argument(  # noqa: RUF009
        None, "deliver batches to this device, such as cuda or auto"
    )
    pickling: Literal["warn", "strict", "quiet"] = _argument(
        "warn", "what to do about lambdas", choices=("warn", "strict", "quiet")
    )
    reuse_workers: bool = _argument(
        True, "keep workers warm between epochs (the default)", switch=(True, False)
    )
    import_script: bool | None = _argument(
        None,
        "have workers import the script (default: decide by its source)",
        switch=(True, False, None),
    )
    max_restarts: int = _argument(0, "dead workers to replace in an epoch", least=0)
    max_skipped: int = _argument(0, "failing samples to drop in an epoch", least=0)
    seeding: Literal["worker", "batch"] = _argument(
        "worker", "what a batch's random draws depend on", choices=("worker", "batch")
    )
    fetch_threads: int = _argument(1, "threads that fetch a batch's samples", least=1)
    verify: int = _argument(0, "compare a worker's first N samples with a fork's", least=0)
    share_imports: bool = _argument(
        False,
        "fork workers from one process that has imported the libraries (Linux)",
        switch=(True, False),
    )
    resume: Literal["exact", "trust"] = _argument(
        "exact", "whether resuming is checked, or believes any state", choices=("exact", "trust")
    )

    def __post_init__(self) -> None:
        for name, accepts in ARGUMENTS.items():
            accepts.check(name, getattr(self, name))


ARGUMENTS: dict[str, Accepts] = {
    field.name: field.metadata["accepts"] for field in dataclasses.fields(Arguments)
}
