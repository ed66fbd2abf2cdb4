"""`check_picklable`, and its probe: a real worker whose samples are compared with the trainer's."""

from safeloader._probe.api import check_picklable

__all__ = ["check_picklable"]
