"""The place in an epoch: drawing indices, saving the state and resuming from it."""
