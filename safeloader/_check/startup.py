"""The loader's own check, made when it is built and each time it sends the dataset."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from safeloader._check import verdicts
from safeloader._check.report import Report
from safeloader._check.subject import present, sampler_parts
from safeloader._errors import PicklabilityError, warn
from safeloader._payload.pickler import Payload, pack

if TYPE_CHECKING:
    from safeloader._check.causes import Cause

__all__ = ["Inspector", "sampler_parts"]

_CARRIED = (
    "torch's spawn loader could not pickle the following. safeloader runs with it all the same; "
    'pickling="quiet" hides this warning.'
)


class Inspector:
    """One loader's memory of what has been checked, so that later epochs only pay for `pack`."""

    def __init__(self) -> None:
        self._forget(None)

    def __reduce__(self) -> tuple[object, ...]:
        return Inspector, ()  # a copy of a loader checks for itself

    def pack(
        self,
        sent: dict[str, object],
        kept: dict[str, object],
        *,
        pickling: str,
        import_script: bool | None,
        copy_devices: bool = True,
    ) -> Payload:
        """Pack `sent`, and raise or warn as `pickling` asks. `kept` stays in the trainer."""
        if pickling != self._pickling:
            self._forget(pickling)
        roots = {**present(sent), **kept}
        try:
            payload = pack(sent, import_script=import_script, copy_devices=copy_devices)
        except Exception as error:
            fatal = verdicts.explain_pack(present(sent), import_script, error)
        else:
            if pickling != "quiet":
                self._review(payload, present(sent), kept, import_script)
            return payload
        if pickling == "strict":
            raise _error(verdicts.merged(fatal, verdicts.plain_causes(roots)), roots)
        raise _error(fatal, present(sent))

    def _forget(self, pickling: str | None) -> None:
        self._pickling = pickling
        self._carried: set[Hashable] = set()
        self._kept: set[int] = set()
        self._warned: set[Hashable] = set()

    def _review(
        self,
        payload: Payload,
        sent: dict[str, object],
        kept: dict[str, object],
        import_script: bool | None,
    ) -> None:
        """Report what only safeloader can carry, unless nothing is new since the last time."""
        new = {name: part for name, part in kept.items() if id(part) not in self._kept}
        if payload.carried <= self._carried:
            causes = verdicts.plain_causes(new, skipped=sent.values()) if new else []
        else:
            causes = verdicts.plain_causes({**sent, **new})
            if payload.arrays.met_device:
                causes = verdicts.merged(causes, _device_causes(sent, import_script))
        if causes and self._pickling == "strict":
            raise _error(causes, {**sent, **kept})
        if unheard := [cause for cause in causes if cause.key not in self._warned]:
            faulty = {cause.root for cause in causes}
            checked = [name for name in (*sent, *new) if name not in faulty]
            warn(str(_report(unheard, checked, _CARRIED)))
        self._warned.update(cause.key for cause in causes)
        self._carried |= payload.carried
        self._kept.update(map(id, new.values()))


def _device_causes(sent: dict[str, object], import_script: bool | None) -> list[Cause]:
    """Tensors on a device, also where plain pickle does not look: in closures and globals."""
    from safeloader._check.causes import find_causes
    from safeloader._check.shipping import ShippingRules

    return find_causes(sent, ShippingRules(import_script, refuse_devices=True))


def _report(causes: list[Cause], checked: list[str], title: str | None = None) -> Report:
    from safeloader._check.describe import report_of

    return report_of(causes, checked, title)


def _error(causes: list[Cause], roots: dict[str, object]) -> PicklabilityError:
    report = _report(causes, [*roots])
    return PicklabilityError(str(report), report)
