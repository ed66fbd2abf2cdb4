"""`safeloader.DataLoader`: torch's loader with more arguments, whose epochs run on our engine.

Frameworks such as Lightning and accelerate rebuild a loader from its attributes, and libraries mix
its class with their own. The properties here keep the options through that, with the help of
`frameworks.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils import data

from safeloader._engine import options
from safeloader._engine.arguments import ARGUMENTS
from safeloader._engine.iterator import EpochIterator
from safeloader._engine.loader_state import ATTRIBUTE, state_of
from safeloader._engine.start import prepare
from safeloader._engine.stats import Stats
from safeloader._loader import frameworks, interception
from safeloader._loader.adoption import OwnLoader, adoption, warn_unless_spawn

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from typing_extensions import Self

    from safeloader._compat.loading import BaseIterator

T = TypeVar("T", covariant=True)

_torchs_context: Any = data.DataLoader.multiprocessing_context


class DataLoader(data.DataLoader[T], OwnLoader):
    """`torch.utils.data.DataLoader`, with spawned workers that stay warm and never touch CUDA.

    It takes torch's arguments, and gives the same batches under the same seed. It adds these:

    Args:
        num_workers: Also "auto", which tunes the count during the run and implies
            `seeding="batch"`. For an iterable dataset it is this rank's share of the CPUs.
        device: Where batches are delivered. None leaves them on the host; "auto" is the current
            accelerator, else the CPU.
        pickling: What to do about objects that torch's spawn loader could not pickle, such as
            lambdas: "warn" once and carry them, "strict" to raise, or "quiet".
        reuse_workers: False starts new processes for each epoch, as torch does.
        import_script: Whether workers import the main script. None decides by its source.
        max_restarts: How many dead workers are replaced in an epoch. With 0, a death is an error.
        max_skipped: How many failing samples are dropped in an epoch.
        seeding: "worker" for torch's random draws. With "batch" they depend on the batch alone,
            and so are the same for any number of workers. That needs a map-style dataset.
        fetch_threads: Threads in each worker that fetch one batch's samples, for slow storage.
        verify: Compare this many of the first samples with those that a fork of this process
            makes, on Linux. A difference is a `PicklabilityError` that names the batch and field.
        share_imports: True forks workers from one spawned process that has imported the libraries,
            so that each starts at once and takes little memory. It has no effect off Linux.
        resume: With "exact", resuming checks the order of the samples, and reads a stream
            again if its state is not enough. "trust" believes any saved state, and checks nothing.

    Raises:
        PicklabilityError: The dataset, `collate_fn` or `worker_init_fn` cannot be sent to workers.
        ValueError, TypeError: An argument is wrong.

    Example:
        >>> with DataLoader(range(4), batch_size=2, num_workers=2) as loader:
        ...     [batch.tolist() for batch in loader]
        [[0, 1], [2, 3]]
    """

    __module__ = "safeloader"

    _started: BaseIterator | None = None  # what `state_dict` has started, for `iter()` to return
    device: torch.device | str | int | None
    pickling: Literal["warn", "strict", "quiet"]
    reuse_workers: bool
    import_script: bool | None
    max_restarts: int
    max_skipped: int
    seeding: Literal["worker", "batch"]
    fetch_threads: int
    verify: int
    share_imports: bool
    resume: Literal["exact", "trust"]

    def __init__(
        self,
        dataset: data.Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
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
        max_restarts: int = 0,
        max_skipped: int = 0,
        seeding: Literal["worker", "batch"] = "worker",
        fetch_threads: int = 1,
        verify: int = 0,
        share_imports: bool = False,
        resume: Literal["exact", "trust"] = "exact",
    ) -> None:
        # Frameworks rebuild a loader from its public attributes, so each must be an argument.
        given = {**locals(), "num_workers": options.as_count(num_workers)}
        options.store_arguments(self, {name: given[name] for name in ARGUMENTS})
        options.Options(**options.own_options(self))  # which checks them
        keep_own_arguments = frameworks.keeper_for_lightning(self)
        others = {*ARGUMENTS, "self", "__class__", "dataset"}
        super().__init__(dataset, **{name: x for name, x in given.items() if name not in others})
        keep_own_arguments()
        if not interception.makes_own_iterator(type(self)):
            self._update_options()
            prepare(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ARGUMENTS:
            options.note_assignment(self, name, value)
        super().__setattr__(name, options.as_count(value) if name == "num_workers" else value)

    @property
    def multiprocessing_context(self) -> BaseContext | None:
        """safeloader's context. A loader that a framework builds from this one gets it too."""
        return adoption.context_of(self) if self.num_workers else None

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: BaseContext | str | None) -> None:
        """Store the context, and warn unless it is spawn."""
        adoption.follow_own()  # here, since a mixed class may never call our constructor
        _torchs_context.fset(self, context)
        warn_unless_spawn(self)

    @property
    def pin_memory_device(self) -> str:
        """torch's argument. It also carries the options to a loader that is built from this one."""
        text = vars(self).get("pin_memory_device", "")
        return (
            frameworks.carrying(text, options.own_options(self)) if isinstance(text, str) else text
        )

    @pin_memory_device.setter
    def pin_memory_device(self, text: str) -> None:
        """Store the plain string, without any options that it carries."""
        vars(self)["pin_memory_device"] = str(text) if isinstance(text, str) else text

    def __iter__(self) -> BaseIterator:
        if interception.makes_own_iterator(type(self)):
            return super().__iter__()
        started, self._started = self._started, None
        if self._iterator is not None:  # persistent workers are about to be rewound
            self._update_options()
        iterator = super().__iter__() if started is None else started
        if (progress := state_of(self).progress) and frameworks.is_read_ahead_by_lightning():
            progress.is_read_ahead = True
        return iterator

    def _get_iterator(self) -> Any:
        if interception.makes_own_iterator(type(self)):
            return super()._get_iterator()
        self._update_options()
        self.check_worker_number_rationality()
        iterator = EpochIterator(self)
        self._started = None  # a signal handler may have called `state_dict` in the meantime
        return iterator

    def _update_options(self) -> None:
        """Give the engine this loader's options.

        An attribute that is not at its default overrides an installed option.
        """
        state_of(self).options = adoption.options_of(self, options.own_options(self))

    def stats(self) -> Stats:
        """The figures of the current or last epoch. Print them to see what the bottleneck is."""
        return state_of(self).stats()

    def state_dict(self) -> dict[str, Any]:
        """Where the epoch stands, counting the batches that were handed out.

        Called before iterating, it starts the iterator that the next `iter()` returns. Its key
        "finished" is true after the epoch's last batch: loading that state begins a new epoch.
        """
        if other := _of_other_engine(self, "state_dict"):
            return dict(other())
        if (state := state_of(self).save(self)) is None:
            self._started = data.DataLoader.__iter__(self)  # not a subclass's, which wraps it
            state = state_of(self).save(self)
        assert state is not None
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` carry on from `state`. An empty dict means to start over."""
        if other := _of_other_engine(self, "load_state_dict"):
            other(state)
            return
        streaming = isinstance(self.dataset, data.IterableDataset)
        if (
            streaming
            and isinstance(self.num_workers, options.AutoWorkers)
            and isinstance(state, Mapping)
        ):
            self.num_workers = options.AutoWorkers(state.get("num_workers", self.num_workers))
        self._update_options()
        state_of(self).load(self, state)
        self._iterator = self._started = None

    def close(self) -> None:
        """End the workers that this loader last used, and free its memory.

        `iter()` starts again.
        """
        self._iterator = self._started = None
        state_of(self).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_started": None, ATTRIBUTE: state_of(self).place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("_engine", None)  # which the pickles of earlier releases have
        options.complete_arguments(self)
        adoption.follow_own()


def _of_other_engine(loader: DataLoader[Any], method: str) -> Any:
    """Return this method of a base class that has its own engine, such as torchdata's loader.

    Returns None if the loader runs on our engine. Raises TypeError if the other engine lacks the
    method.
    """
    if not interception.makes_own_iterator(type(loader)):
        return None
    if not hasattr(super(DataLoader, loader), method):
        raise TypeError(
            f"{type(loader).__name__} has an engine of its own, which has no {method}(). "
            "Fix: use safeloader.DataLoader without that base class."
        )
    return getattr(super(DataLoader, loader), method)
