"""Both sides of `share_imports`: the process that forks workers, and its keeper."""
