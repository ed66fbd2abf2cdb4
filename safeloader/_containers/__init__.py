"""`SharedCache` and `SharedList`, which keep their contents in shared memory."""
