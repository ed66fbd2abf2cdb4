"""Worker to trainer: shared memory, the slots in it, and how a batch is encoded."""
