"""The loader's own check, made when the loader is built and each time it sends the dataset.

The loader has to pack its dataset anyway, so the check starts from that. There are four outcomes:

- Packing fails. That is an error, whatever the `pickling` argument says.
- Workers would differ from forked ones, as they lack some set-up. That is an error unless "quiet".
- Packing carried something that torch's spawn loader could not, such as a lambda, or it left an
  attribute behind. That is a warning under "warn", an error under "strict", and nothing under
  "quiet". The same goes for a sampler that cannot be pickled, although samplers are never sent.
  A line with `# safeloader: ignore` is passed over, unless its object was left behind.
- Packing met nothing unusual. Then the dataset is not pickled a second time.

An `Inspector` remembers what it has checked. A later epoch therefore pays only for packing, unless
something new has turned up. Each warning is given once in a process, however many loaders earn it.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch.utils import data

from safeloader._check.causes import Cause, find_causes, merged
from safeloader._check.findings import WHEN_SAMPLERS_MATTER, brief_text, report_of
from safeloader._check.packing import device_causes, present, try_packing
from safeloader._check.picklers import PlainRun
from safeloader._check.places import is_ignored
from safeloader._check.report import command_is_checking
from safeloader._errors import PicklabilityError, warn
from safeloader._interrupts import without_collector
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.pickling.pickler import Hints
from safeloader._snapshot.pickling.training import MADE_AGAIN

_CARRIED = (
    "torch's spawn loader could not pickle the following, but safeloader has carried it. "
    "To hide this, put `# safeloader: ignore` on its line."
)
_LEFT_BEHIND = (
    "No code that workers run reads the following, so it stays in the main process, and using it "
    'in a worker is an error. pickling="quiet" hides this warning.'
)
_MOST_INSTANCES = 1000

# The hash of each `Cause.key` that has been warned of, and of each class and name of an attribute
# that stays behind. The keys themselves would keep classes alive. All loaders share this, because a
# framework may build a new loader for each epoch.
_warned_causes: set[int] = set()


def sampler_parts(loader: data.DataLoader[Any]) -> dict[str, object]:
    """Return the loader's sampler as `{"sampler": ...}` or `{"batch_sampler": ...}`.

    The key is the argument by which the user gave it. For an iterable dataset the dict is empty.
    """
    if issubclass(type(loader.dataset), data.IterableDataset):
        return {}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {"batch_sampler": loader.batch_sampler}
    return {"sampler": loader.sampler}


class Inspector:
    """Packs and checks one loader's objects, and remembers what it has already checked."""

    def __init__(self) -> None:
        self._reset(None)

    def __reduce__(self) -> tuple[object, ...]:
        return Inspector, ()  # a copy of a loader checks for itself

    def _reset(self, pickling: str | None) -> None:
        self._pickling = pickling
        self._hints = Hints()
        self._checked_marks: set[Hashable] = set()  # from `Payload.carried`
        self._checked_kept: set[int] = set()  # the ids of samplers

    def pack(
        self,
        sent: dict[str, object],
        kept: dict[str, object],
        *,
        pickling: str,
        import_script: bool | None,
        copy_devices: bool = True,
    ) -> Payload:
        """Pack what workers need, and raise or warn as `pickling` asks.

        Args:
            sent: What goes to workers, by the names that reports use, such as "dataset".
            kept: What stays in the trainer, but is checked too: see `sampler_parts`.
            pickling: "warn", "strict" or "quiet".
            import_script: The loader's argument of that name.
            copy_devices: False for the constructor's check, whose payload cannot be loaded. Unless
                `pickling` is strict, that check looks only at the first instances of each class,
                and leaves the rest to the first epoch.
        """
        if pickling != self._pickling:
            self._reset(pickling)
        result = try_packing(
            sent,
            import_script,
            copy_devices=copy_devices,
            most_instances=None if copy_devices or pickling == "strict" else _MOST_INSTANCES,
            # A process that is not a loader's worker may be given more code later.
            leave_attributes="dataset" in sent,
            with_state=copy_devices or pickling == "strict",
            goes_on=pickling == "quiet",
            hints=self._hints,
        )
        sent = present(sent)
        if not isinstance(result, Payload):
            if pickling != "strict":
                raise _error(result, sent)
            roots = {**sent, **kept}
            raise _error(merged(result, _unignored(find_causes(PlainRun(), roots))), roots)
        if pickling != "quiet":
            if differences := result.differences:
                raise PicklabilityError("\n".join(dict.fromkeys(differences)))
            self._report_carried(result, sent, kept, import_script)
            _warn_of_left_behind(result)
        return result

    def _report_carried(
        self,
        payload: Payload,
        sent: dict[str, object],
        kept: dict[str, object],
        import_script: bool | None,
    ) -> None:
        """Warn of what safeloader can send and plain pickle cannot, or under "strict" raise.

        The check is skipped if packing met no new sort of object and there is no new sampler.
        """
        strict = self._pickling == "strict"
        new = {name: part for name, part in kept.items() if id(part) not in self._checked_kept}
        marks = payload.carried
        if strict:
            marks = marks | {(id(type(each.owner)), each.name) for each in payload.left_behind}
        if marks <= self._checked_marks:
            # Only a new sampler needs a look. It may hold the dataset, which is skipped.
            causes = find_causes(PlainRun(sent.values()), new) if new else []
        else:
            causes = _carried_causes(payload, {**sent, **new}, strict)
            if payload.arrays.met_device:
                causes = merged(causes, device_causes(sent, import_script))
        if strict:
            left = {id(each.value) for each in payload.left_behind}
            unsent = [x for x in causes if any(id(node.obj) in left for node in x.named.upwards())]
            if refused := merged(_unignored(causes), unsent):
                raise _error(refused, {**sent, **kept})
        elif not command_is_checking.is_set():
            _warn_of(_unignored([x for x in causes if hash(x.key) not in _warned_causes]))
        # This comes last, so that whatever raised above, even a warning, raises again next time.
        _warned_causes.update(hash(cause.key) for cause in causes)
        self._checked_marks |= marks
        self._checked_kept.update(map(id, new.values()))


def _warn_of_left_behind(payload: Payload) -> None:
    """Warn of the attributes that stay in the trainer, once for each attribute of a class."""
    lines: dict[int, str] = {}
    for each in payload.left_behind:
        key = hash((type(each.owner), each.name))
        if key not in _warned_causes and each.reason != MADE_AGAIN:
            lines.setdefault(key, f"  {each.path}: {each.reason}")
    _warned_causes.update(lines)
    if lines:
        warn("\n".join([_LEFT_BEHIND, *lines.values()]))


@without_collector
def _carried_causes(payload: Payload, roots: dict[str, object], strict: bool) -> list[Cause]:
    """Find the objects in a payload that plain pickle would refuse.

    It skips what packing has shown to be fine, such as plain arrays. It also skips the instances
    that packing did not look at, unless they are needed to count the repeats of a cause.
    """
    settled = [*payload.arrays.plain]
    if not strict:  # these get a warning of their own
        settled += [each.value for each in payload.left_behind]
    causes = find_causes(PlainRun([*settled, *payload.skipped]), roots)
    if payload.skipped and any(cause.count > 1 for cause in causes):
        # The skipped instances probably repeat the cause too, and the count must be true.
        causes = find_causes(PlainRun(settled), roots)
    return causes


def _unignored(causes: list[Cause]) -> list[Cause]:
    """Drop the causes whose line has `# safeloader: ignore`."""
    return [cause for cause in causes if not is_ignored(cause)]


def _warn_of(causes: list[Cause]) -> None:
    """Give one warning for the objects that were carried, and another for those in the sampler."""
    if carried := [cause for cause in causes if not cause.is_in_sampler]:
        warn(brief_text(carried, _CARRIED))
    if kept := [cause for cause in causes if cause.is_in_sampler]:
        warn(brief_text(kept, f"The sampler cannot be pickled. {WHEN_SAMPLERS_MATTER}"))


def _error(causes: list[Cause], roots: dict[str, object]) -> PicklabilityError:
    report = report_of(causes, [*roots])
    return PicklabilityError(str(report), report)
