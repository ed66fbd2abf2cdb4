"""Finds what cannot be pickled, and says where it comes from and how to fix it.

A clean object costs one dump into a sink (`picklers`). Only when that fails does `walk` follow the
same reductions in Python, `causes` fold what it met, and `origins` look for the source lines.
"""

from safeloader._check.report import Finding, Report

__all__ = ["Finding", "Report"]
