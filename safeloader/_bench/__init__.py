"""`safeloader.benchmark`, which times a loader for several worker counts."""
