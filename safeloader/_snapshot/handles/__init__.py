"""Open files, databases, locks and queues, which a worker opens again or shares."""
