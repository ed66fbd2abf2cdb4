"""Worker processes: how they start, what they run, and how the trainer keeps them warm."""
