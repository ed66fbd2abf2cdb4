"""Turns a cause into a `Finding`: it words the cause, and has `places` choose the line to show."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterable, Sequence
from typing import Any

from safeloader._check import kinds
from safeloader._check.causes import Cause
from safeloader._check.kinds import Kind
from safeloader._check.places import Place, locate
from safeloader._check.report import MOST_SHOWN, Finding, Report, place_text, repeats_text
from safeloader._inspection.graph import Node, Step
from safeloader._inspection.ownership import (
    user_methods,
)
from safeloader._snapshot.program.first_use import UNSET, FirstUse

WHEN_SAMPLERS_MATTER = (
    "No loader sends its sampler to workers, so this matters only if the loader itself is pickled, "
    "as when it is an argument of torch.multiprocessing.spawn."
)

_LONGEST_LINE = 200
# The usual fixes are written for a dataset's attributes. Only the fixes of these kinds also suit
# an object in a sample.
_FIX_SUITS_SAMPLES = (kinds.MATCH, kinds.DICT_VIEW, kinds.TOO_DEEP, *kinds.DEFINITIONS)
_SAMPLE_FIX = "return plain data, such as a tensor, an array, a string or a list, in its place."


def report_of(causes: Sequence[Cause], checked: Iterable[str], title: str | None = None) -> Report:
    """Make a report. `checked` names the roots, and any without a cause is listed as fine."""
    faulty = {root for cause in causes for root in cause.roots}
    fine = tuple(name for name in checked if name not in faulty)
    return Report(tuple(_describe(cause, _fix(cause)) for cause in causes), (), fine, title)


def brief_text(causes: Sequence[Cause], title: str) -> str:
    """Write a warning that needs no action. Under its title, each cause gets a single line."""
    lines = [title]
    for cause, finding in zip(causes, report_of(causes[:MOST_SHOWN], ()).findings, strict=False):
        place = f" ({place_text(finding)})" if finding.filename else ""
        how = ", as a copy on the host" if cause.kind is kinds.CUDA_TENSOR else ""
        what = f"{finding.path}: {finding._headline}{place}{how}{repeats_text(finding)}"
        lines.append(f"{what}: {finding.source}" if finding.source else what)
    if len(causes) > MOST_SHOWN:
        lines.append(f"And {len(causes) - MOST_SHOWN:,} more.")
    return "\n  ".join(lines)


def describe_in_sample(cause: Cause, producer: object) -> Finding:
    """Make the finding for a cause in what `producer`, a dataset or a `collate_fn`, returned."""
    suits = cause.kind in _FIX_SUITS_SAMPLES and not cause.is_in_library
    fix = cause.kind.fix if suits else _SAMPLE_FIX
    return _describe(cause, fix, producer)


def new_finding(
    path: str, kind: Kind, place: Place | None, count: int = 1, others: tuple[str, ...] = ()
) -> Finding:
    """Make a finding from a kind whose texts have been filled in."""
    filename, lineno, text, scope, columns = _shortened(place) if place else (None,) * 5
    public = path, kind.name, count, filename, lineno, text, kind.reason, kind.fix
    return Finding(*public, kind.headline, scope, columns, others)


def _shortened(place: Place) -> Place:
    """Cut a very long line, so that it starts at what is underlined."""
    if len(place.text) <= _LONGEST_LINE:
        return place
    start, end = place.columns or (0, 0)
    columns = (0, min(end - start, _LONGEST_LINE)) if place.columns else None
    return place._replace(text=place.text[start : start + _LONGEST_LINE], columns=columns)


def _describe(cause: Cause, fix: str, producer: object = None) -> Finding:
    """Make the finding for a cause: fill in the texts of its kind, and find the line to show."""
    on_sampler = f"\n{WHEN_SAMPLERS_MATTER}" if cause.is_in_sampler else ""
    kind = cause.kind._replace(
        headline=_headline(cause) + _in_which_variable(cause.named),
        reason=_reason(cause) + _bound_method_remark(cause.named) + on_sampler,
        fix=fix,
    )
    others = tuple(node.path() for node in cause.others)
    return new_finding(cause.named.path(), kind, locate(cause, producer), cause.count, others)


def _fix(cause: Cause) -> str:
    """Choose the advice for a cause.

    The usual advice, to make the object on first use, is no help if its class does so already: the
    trainer has used the attribute, so the object exists. It must be dropped in `__getstate__`.
    """
    kind = kinds.OTHER if cause.is_in_library else cause.kind
    for node in cause.named.upwards() if kind in kinds.MADE_ON_FIRST_USE else ():
        if node.step is not Step.ATTRIBUTE or node.parent is None:
            continue
        cls, name = type(node.parent.obj), node.key
        if reset := FirstUse(user_methods(cls)).before_first_use(name, {}, cls):
            without = f"{{k: v for k, v in vars(self).items() if k != {name!r}}}"
            state = without if reset[name] is UNSET else f"{{**vars(self), {name!r}: None}}"
            return (
                f"{cls.__name__} makes `{name}` when it is first used, and this process has used "
                f"it. Give the class a __getstate__ that drops it, as in `return {state}`."
                + (" safeloader's loader handles that by itself." if cause.is_plain else "")
            )
    return kind.fix


def _headline(cause: Cause) -> str:
    """Say what the object is, as in "a lambda" or "a sched.scheduler, which holds a lock"."""
    kind, named = cause.kind, cause.named.obj
    if cause.is_in_library:
        functions = "lambdas" if kind is kinds.LAMBDA else "local functions"
        return f"{_phrase(kinds.OTHER, named)}, which holds {functions} of its own library"
    if kind in kinds.DEFINITIONS:
        name = kinds.definition_name(cause.offender.obj).rpartition("<locals>.")[2]
        instance = "an instance of " if cause.offender.step is Step.CLASS else ""
        return instance + kind.headline.format(name)
    if cause.named is cause.offender or kinds.of_type(type(named)) is kind:
        return _phrase(kind, named)
    of_that_kind = (x for x in cause.offender.chain() if kinds.of_type(type(x.obj)) is kind)
    inner = next(of_that_kind, cause.offender)
    return f"{_phrase(kinds.OTHER, named)}, which holds {_phrase(kind, inner.obj)}"


def _phrase(kind: Kind, obj: Any) -> str:
    """Fill in a kind's headline for this object, as in "a tensor on cuda:0" or "the module os"."""
    if kind is kinds.CUDA_TENSOR:
        name = str(obj.device)
    elif kind is kinds.MODULE:
        name = str(vars(obj).get("__name__"))
    else:
        name = kinds.type_name(type(obj))
    return re.sub(r"^a (?=[aeioAEIO])", "an ", kind.headline.format(name))


def _in_which_variable(named: Node) -> str:
    """Return words such as ", in the global `CACHE`" if a variable holds the object, or else "".

    The variable may hold the object directly or in a container, but not through an attribute.
    """
    for node in named.upwards():
        if node.step is Step.BINDING and node.key.role == "default":
            return ", in a default argument"
        if node.step is Step.BINDING and node.key.role:
            return f", in the {node.key.role} `{node.key.name}`"
        if node.step is Step.ATTRIBUTE:
            break
    return ""


def _reason(cause: Cause) -> str:
    """Return the reason of the cause's kind, with the pickler's error where that tells more."""
    error = cause.error
    if cause.kind in kinds.HANDLES and error.cls is pickle.PicklingError:
        # safeloader carries most handles, and its error says what is wrong with this one.
        return f"{cause.kind.reason} Here, {error.message.rstrip('.')}."
    return cause.kind.reason.format(f"{error.cls.__name__}: {error.message}".removesuffix(": "))


def _bound_method_remark(named: Node) -> str:
    """Return a remark if the path leads through a bound method's `__self__`, or else "".

    Few users expect that pickling `model.predict` pickles the whole of `model`.
    """
    for node in named.chain()[:-1]:
        if node.step is Step.ATTRIBUTE and node.key == "__self__" and node.parent is not None:
            owner = type(node.obj).__name__
            return f"\n{node.parent.path()} is a bound method, so its whole {owner} goes with it."
    return ""
