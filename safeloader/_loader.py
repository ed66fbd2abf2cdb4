"""The DataLoader."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils import data

from safeloader._context import get_context
from safeloader._context.terms import pass_on
from safeloader._device import resolve_device
from safeloader._epoch.engine import Engine
from safeloader._epoch.stats import Stats
from safeloader._errors import warn
from safeloader._lightning import own_arguments_keeper

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from typing_extensions import Self

T = TypeVar("T", covariant=True)

_PICKLING = ("warn", "strict", "quiet")
_torchs_context: Any = data.DataLoader.multiprocessing_context


class DataLoader(data.DataLoader[T]):
    """`torch.utils.data.DataLoader`, with spawned workers that stay warm and never touch CUDA.

    It takes torch's arguments, and gives the same batches under the same seed. It adds these:

    Args:
        device: where batches are delivered. None leaves them on the host; "auto" is the current
            accelerator, else the CPU.
        pickling: what to do about objects that torch's spawn loader could not pickle, such as
            lambdas: "warn" once and carry them, "strict" to raise, or "quiet".
        reuse_workers: False starts new processes for each epoch, as torch does.
        import_script: whether workers import the main script. None decides by its source.
        max_restarts: how many dead workers are replaced in an epoch.
        max_skipped: how many failing samples are dropped in an epoch.
    """

    def __init__(
        self,
        dataset: data.Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        pickling: Literal["warn", "strict", "quiet"] = "warn",
        reuse_workers: bool = True,
        import_script: bool | None = None,
        max_restarts: int = 3,
        max_skipped: int = 0,
    ) -> None:
        # Frameworks rebuild a loader from its public attributes, so each must be an argument.
        if device is not None or "device" not in vars(self):  # a subclass may have set its own
            self.device = device
        self.pickling = pickling
        self.reuse_workers = reuse_workers
        self.import_script = import_script
        self.max_restarts = max_restarts
        self.max_skipped = max_skipped
        self._engine = Engine()
        self._check_arguments()
        keep_own_arguments = own_arguments_keeper(self)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        keep_own_arguments()
        if self.num_workers or pickling == "strict":
            self._engine.pack(self, sending=False)
        if self.num_workers:
            self._engine.claim(self)

    def _check_arguments(self) -> None:
        resolve_device(self.device)
        if self.pickling not in _PICKLING:
            raise ValueError(
                f"pickling={self.pickling!r} is unknown. Fix: pass one of {_PICKLING}."
            )
        if self.reuse_workers not in (True, False):
            raise TypeError(f"reuse_workers={self.reuse_workers!r}. Fix: pass True or False.")
        if self.import_script not in (True, False, None):
            raise TypeError(f"import_script={self.import_script!r}. Fix: pass True, False or None.")
        for name in ("max_restarts", "max_skipped"):
            count = getattr(self, name)
            whole = isinstance(count, numbers.Integral)
            if not whole or count < 0:
                kind = ValueError if whole else TypeError
                raise kind(f"{name}={count!r} is not a count. Fix: pass an integer, 0 or more.")

    @property
    def multiprocessing_context(self) -> BaseContext | None:
        """safeloader's own, so that a loader which a framework builds from this one gets it."""
        if not self.num_workers:
            return None
        pass_on(self.dataset, self.pickling, self.import_script)
        return get_context()

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: BaseContext | str | None) -> None:
        _torchs_context.fset(self, context)
        asked = _torchs_context.fget(self)
        if asked is not None and (method := asked.get_start_method()) != "spawn":
            warn(
                f"multiprocessing_context asks for {method}, but safeloader always spawns. "
                "Fix: leave the argument out."
            )

    def __iter__(self) -> Any:
        started, self._engine.started = self._engine.started, None
        return super().__iter__() if started is None else started

    def _get_iterator(self) -> Any:
        self._check_arguments()
        self.check_worker_number_rationality()
        return self._engine.new_iterator(self)

    def stats(self) -> Stats:
        """The figures of the current or last epoch. Print them to see what the bottleneck is."""
        return self._engine.stats()

    def state_dict(self) -> dict[str, Any]:
        """Where the epoch stands, counting the batches that were handed out.

        Called before iterating, it starts the iterator that the next `iter()` returns.
        """
        return self._engine.state(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` carry on from `state`. An empty dict means to start over."""
        self._engine.load_state(self, state)
        self._iterator = None

    def close(self) -> None:
        """End the workers and free the shared memory. The next `iter()` starts again."""
        self._iterator = None
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_engine": Engine()}
