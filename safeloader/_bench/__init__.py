"""Measures a dataset at several worker counts. rich, psutil and matplotlib are imported on use."""

from safeloader._bench.result import BenchmarkResult
from safeloader._bench.sweep import benchmark

__all__ = ["BenchmarkResult", "benchmark"]
