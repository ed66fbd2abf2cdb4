"""`check_picklable`, which checks any object on request and can try it in a real worker.

    picklable.py   the function itself, with its notes on what is merely unwise
    probe.py       `probe=`: compares a worker's samples with those of this process
    undo.py        puts back what reading samples in this process has changed

The findings and their wording come from `_check`.
"""

from safeloader._lint.picklable import check_picklable
from safeloader._lint.undo import unchanged

__all__ = ["check_picklable", "unchanged"]
