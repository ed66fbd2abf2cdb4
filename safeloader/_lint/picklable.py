"""`check_picklable`: a check of any object on request, with notes on what is merely unwise."""

from __future__ import annotations

import types
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, cast

from torch.utils import data

from safeloader._check import findings, kinds, packing, sizes, startup
from safeloader._check.causes import Cause, find_causes, merged
from safeloader._check.picklers import PlainRun, QuickRun
from safeloader._check.places import is_ignored
from safeloader._check.report import PICKLERS, Report
from safeloader._compat import loading
from safeloader._errors import PicklabilityError
from safeloader._inspection.graph import ATOMS, CONTAINERS, class_attribute
from safeloader._transport.memory import format_bytes
from safeloader._user_code import namespace_of

_BYTES_WORTH_A_NOTE = 100_000
_USES = ("__getitem__", "__iter__", "__call__")  # how a loader uses a dataset, sampler or transform


def check_picklable(
    obj: object,
    *,
    pickler: Literal["pickle", "safeloader"] = "pickle",
    probe: int = 0,
    raise_exception: bool = True,
) -> Report:
    """Find everything in `obj` that cannot be sent to a spawned worker.

    The comment `# safeloader: ignore` on a finding's line silences it, if safeloader's own loader
    can carry the object.

    Args:
        obj: A dataset, sampler, transform or any other object, or a whole DataLoader.
        pickler: "pickle" for what torch's spawn loader can send, "safeloader" for what ours can.
        probe: Also load the dataset in a real worker, and compare this many samples.
        raise_exception: Whether findings raise PicklabilityError, or are only returned.

    Returns:
        A `Report`, which is true if nothing was found.

    Raises:
        PicklabilityError: There are findings, and `raise_exception` is true.
        TypeError: `obj` is the class of a dataset, sampler or transform, and not an instance. Or
            `probe` was given for something that is neither a dataset nor a loader.
        ValueError: `pickler` or `probe` has no such value.

    Example:
        report = safeloader.check_picklable(dataset, raise_exception=False)
        for finding in report.findings:
            print(finding.path, finding.fix)
    """
    __tracebackhide__ = True  # so that pytest shows the caller's line, and not this function
    given: Any = cast(Any, obj).dataset if issubclass(type(obj), data.DataLoader) else obj
    if issubclass(type(given), type) and any(class_attribute(given, use) for use in _USES):
        raise TypeError(
            f"{kinds.definition_name(given)} is a class, and what workers get is an instance. Fix: "
            "check an instance. To check the class itself, pass it in a list."
        )
    if pickler not in PICKLERS:
        raise ValueError(f'pickler must be "pickle" or "safeloader", not {pickler!r}')
    if not isinstance(probe, int) or probe < 0:
        raise ValueError(f"probe must be a number of samples, 0 or more, not {probe!r}")
    report = _check(obj, pickler, probe)
    if raise_exception and not report:
        raise PicklabilityError(str(report), report)
    return report


def _check(obj: Any, pickler: str, probe: int) -> Report:
    """Make the report for `check_picklable`, whose arguments have been validated."""
    # `sent` is what would go to workers, and `kept` is what would stay in the trainer.
    if issubclass(type(obj), data.DataLoader):
        sent = packing.present(loading.roots(obj.dataset, obj.collate_fn, obj.worker_init_fn))
        kept, options = startup.sampler_parts(obj), namespace_of(obj)
    else:
        sent, kept, options = {_root_name(type(obj)): obj}, {}, {}
    roots = {**sent, **kept}
    import_script = options.get("import_script")  # only safeloader's loaders have this

    for run in QuickRun(), PlainRun():  # the second is needed only to explain a refusal
        # The notes are made before the sampler is added, since they are about what workers get.
        parts = [*sizes.measure(run, sent)]
        notes = [*_size_note(run, parts, pickler), *_generator_notes(parts), *_script_note(run)]
        run.try_out(*kept.values())
        if not run.refusals:
            break
    if issubclass(type(obj), type):
        notes.append(f"{obj.__name__} is a class, so nothing that an instance holds was checked.")
    elif type(obj) is types.FunctionType and not obj.__code__.co_argcount:
        notes.append(f"{obj.__name__} is a function, so nothing that it returns was checked.")

    def causes_for(pickler: str) -> list[Cause]:
        if pickler == "pickle":
            return _without_ignored(find_causes(run, roots), sent, import_script)
        return _without_ignored(packing.packing_causes(roots, import_script), sent, import_script)

    found = causes_for(pickler)
    notes += [
        f"`# safeloader: ignore` does not silence {cause.named.path()}: no worker can be given it."
        for cause in filter(is_ignored, found)
    ]
    is_carried = pickler == "pickle" and bool(found) and not causes_for("safeloader")
    report = findings.report_of(found, roots)
    report = replace(report, notes=tuple(notes), _is_carried=is_carried)
    if not probe:
        return report

    from safeloader._lint.probe import Probe  # a check without a probe needs no engine

    cls = type(next(iter(sent.values())))
    if not _is_dataset(cls):
        raise TypeError(
            f"probe= needs a dataset or a DataLoader, not a {cls.__name__}. "
            "Fix: leave it out, or check the dataset that uses this object."
        )
    has_device = "import_script" in options and options.get("device") is not None
    return Probe(sent, kept, probe, import_script, has_device).add_to(report, pickler)


def _without_ignored(
    found: list[Cause], sent: dict[str, object], import_script: bool | None
) -> list[Cause]:
    """Drop the causes whose line has `# safeloader: ignore`, but keep what no worker can be given.

    An ignored object may hold another that plain pickle never came to, as when a lambda has
    captured a socket. So all that safeloader's own pickler refuses is added.
    """
    ignored = {cause.key for cause in found if is_ignored(cause)}
    if not ignored:
        return found
    unsendable = packing.packing_causes(sent, import_script)
    ignored -= {cause.key for cause in unsendable}
    return merged([cause for cause in found if cause.key not in ignored], unsendable)


def _is_dataset(cls: type) -> bool:
    """Whether a DataLoader could read samples from an instance of this class."""
    is_indexed = cls not in ATOMS and class_attribute(cls, "__getitem__") is not None
    return is_indexed or issubclass(cls, data.Dataset)


def _root_name(cls: type) -> str:
    """The word that paths start with, for an object that is checked without a loader."""
    if issubclass(cls, data.Sampler):
        return "sampler"
    return "dataset" if _is_dataset(cls) and cls not in CONTAINERS else "obj"


def _size_note(run: PlainRun, parts: list[sizes.Measured], pickler: str) -> Iterator[str]:
    """Yield a note on how many bytes each worker copies and how many the workers share.

    There is no note if the total is small.
    """
    if (total := run.total_bytes) < _BYTES_WORTH_A_NOTE:
        return
    shared = run.tensor_bytes + (run.array_bytes if pickler == "safeloader" else 0)
    largest = sizes.largest((part.node.path(), part.total_bytes) for part in parts)
    named = [f"{path} ({format_bytes(size)})" for path, size in largest]
    yield (
        f"Each worker gets its own copy of {format_bytes(total - shared)}"
        + (f", and all share {format_bytes(shared)}." if shared else ".")
        + (f" The largest parts: {', '.join(named)}." if named else "")
    )


def _generator_notes(parts: list[sizes.Measured]) -> Iterator[str]:
    """Point out the first few random generators, which would give each worker the same numbers."""
    for generator, part in [(x, each.node) for each in parts for x in each.generators][:3]:
        yield (
            f"{part.path()} {'is' if part.obj is generator else 'holds'} a random generator "
            f"({kinds.type_name(type(generator))}). Every worker gets a copy and draws the same "
            "numbers, in every epoch. Seed it in worker_init_fn from get_worker_info().seed, or "
            "use the global generators, which are seeded for each worker."
        )


def _script_note(run: PlainRun) -> Iterator[str]:
    """List the main script's functions and classes that torch's spawned workers would not find."""
    if not run.definitions:
        return
    defines = packing.script_defines()
    names = dict.fromkeys(each.__qualname__ for each in run.definitions)
    named = [name for name in names if "<" not in name]  # lambdas and locals are findings already
    if lost := [name for name in named if not (defines and defines(name.partition(".")[0]))]:
        where = "a notebook, or a script with no `__main__` guard"
        yield (
            f"{', '.join(lost[:5])}{', ...' if len(lost) > 5 else ''}: defined in "
            f"{'a way that importing the script does not repeat' if defines else where}. "
            "safeloader's DataLoader carries such definitions; torch's spawn loader cannot. "
            "To use that, move them to a module."
        )
