"""Facts about the machine: its ranks, and the limits of its control groups."""
