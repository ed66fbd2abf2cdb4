"""`get_context`, for a loader that keeps an engine of its own.

Such a loader starts its workers itself, and they are still spawned and prepared as ours are.
`process` has the context and its process, `jobs` brings a process its work, and `queues` carries
the data. A child imports this package before torch, so only `process` is imported here.
"""

from safeloader._loader.context.process import Context, context_for, get_context

__all__ = ["Context", "context_for", "get_context"]
