"""Finds what cannot be sent between processes, and says where it comes from and how to fix it.

pickle stops at its first error, and tells neither where the object is nor which line made it. This
package turns such an error into a `Report` that names every offender. It is entered in three ways:

- `startup` checks a dataset when a loader is built, and whenever it is sent to workers.
- `batches` explains, in a worker, why a batch cannot travel back.
- `check_picklable`, in `_lint`, puts the same steps together on request.

Beside those, `sizes` names the largest things that a loader sends, and `comparing` finds the field
in which two samples differ.

A check has up to four steps:

1. `picklers` dumps the object as torch's spawn loader would, and goes on past each failure.
   `packing` does so for safeloader's own pickler. If nothing is refused, the check is over.
2. `causes` finds the path to each refused object, and groups them by the edit that would fix them.
3. `findings` words each cause, with the texts in `kinds`, and `places` looks for its line.
4. `report` holds the findings and prints them.

A check must leave no trace. It copies no array, advances no sampler and draws no random number. It
keeps no exception either, since the frames of a traceback would keep the dataset alive.
"""

from safeloader._check.report import Finding, Report

__all__ = ["Finding", "Report"]
