"""`install`, which makes the loaders of a whole program use safeloader's engine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from safeloader._compat import processes
from safeloader._engine.loader_state import existing_state, state_of
from safeloader._engine.options import DEFAULTS, Options
from safeloader._engine.stats import Stats
from safeloader._importer import import_list
from safeloader._loader.adoption import OwnLoader, adoption, describe
from safeloader._process.startup import is_worker
from safeloader._user_code import namespace_of

if TYPE_CHECKING:
    from typing_extensions import Self

_MOST_WRAPPERS = 4

_active: list[Installation] = []
_of_command: list[dict[str, Any]] = []  # the options of `safeloader run`, if that started us


class Installation:
    """One call of `install`. As a context manager, it uninstalls at the end of the block.

    It has no attributes, only the methods `stats(loader)` and `uninstall()`.

    Example:
        >>> with safeloader.install() as installation:
        ...     loader = torch.utils.data.DataLoader(range(4), num_workers=1)
        ...     batches = list(loader)
        >>> installation.stats(loader).batches
        4
    """

    __module__ = "safeloader"

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def stats(self, loader: object) -> Stats:
        """The figures of a loader's current or last epoch on safeloader's engine.

        Args:
            loader: A torch loader, or a library's wrapper around one, such as accelerate's.

        Raises:
            TypeError: It is not a loader, and holds none.
            ValueError: It has an engine of its own, or has no workers and was left to torch.
        """
        inner = _unwrap(loader)
        state = state_of(inner)
        if state in adoption.foreign:
            raise ValueError(
                f"{describe(inner)} has an engine of its own, which safeloader does not measure. "
                "Fix: use torch's or safeloader's DataLoader."
            )
        if not (inner.num_workers or isinstance(inner, OwnLoader) or state in adoption.adopted):
            raise ValueError(
                "This loader has no workers, so it was left to torch and not measured. "
                "Fix: set num_workers, or use safeloader.DataLoader."
            )
        return state.stats()

    def uninstall(self) -> None:
        """Undo this call of `install`. Epochs that have begun, and persistent workers, go on."""
        if self in _active:
            _active.remove(self)
            _apply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


def install(**options: Any) -> Installation:
    """Run every `torch.utils.data.DataLoader` with workers on safeloader's engine, from now on.

    That includes subclasses, loaders that exist already, and those that a framework builds. No
    class is replaced. A loader with an engine of its own gets `get_context()` and a warning. After
    a second call, its options hold until it is undone.

    Args:
        **options: The arguments that `safeloader.DataLoader` adds to torch's, such as `device` and
            `max_skipped`. They also hold for loaders without workers. `num_workers`, a count or
            "auto", replaces the count of each loader of a map-style dataset.

    Returns:
        An `Installation`, which gives each loader's figures and can be undone.

    Raises:
        TypeError, ValueError: An option is unknown or wrong. Nothing has been changed then.

    Example:
        safeloader.install(max_skipped=10)
        transformers.Trainer(model, args, train_dataset=dataset).train()
    """
    installation = Installation(_checked(options))
    _active.append(installation)
    _apply()
    return installation


def install_for_command(options: dict[str, Any]) -> None:
    """Install for `safeloader run`, whose options win over those of the script's own calls."""
    _of_command.append(_checked(options))
    _apply()


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Validate options, and return them in their stored form."""
    if unknown := [name for name in options if name not in DEFAULTS]:
        raise TypeError(
            f"install() has no option {unknown[0]!r}. Fix: choose from {', '.join(DEFAULTS)}."
        )
    if is_worker() and not processes.is_importing_main():
        # A worker is running the script's call of `install`. It sees no GPU, so checking `device`
        # could fail.
        return {}
    checked = Options(**options)
    return {name: getattr(checked, name) for name in options}


def _apply() -> None:
    """Give `adoption` the latest `install` call's options. Those of `safeloader run` win."""
    layers = [*(each._options for each in _active[-1:]), *_of_command]
    options = {name: value for layer in layers for name, value in layer.items()}
    adoption.install(options if layers else None, measures_all=bool(_of_command))
    if options.get("share_imports") and not is_worker():
        import_list.follow()
    else:
        import_list.stop_following()


def _unwrap(loader: object) -> Any:
    """Find the loader inside a library's wrapper, by searching its attributes and its lists."""
    level = [loader]
    for _ in range(_MOST_WRAPPERS):
        for obj in level:
            if issubclass(type(obj), DataLoader) or existing_state(obj):
                return obj
        level = [
            part
            for obj in level
            for part in (obj[:16] if isinstance(obj, list) else namespace_of(obj).values())
        ]
    raise TypeError(
        f"A {type(loader).__name__} is not a DataLoader, and holds none. Fix: pass the loader."
    )
