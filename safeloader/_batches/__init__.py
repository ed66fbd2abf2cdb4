"""What both the trainer and its workers run. With `num_workers=0`, batches come from the same code.

    batches.py         `BatchMaker` fetches samples and collates them. Start here.
    fetch_threads.py   fetches one batch's samples on several threads
    tensor_rows.py     reads a `TensorDataset`'s whole batch at once
    seeding.py         seeds random generators, and saves and restores their states
    timing.py          how much of a batch's time needs a CPU, and how often to take a snapshot
    replay.py          brings a dataset back to an earlier place, for resuming or after a death
    dataset_state.py   reads and restores a dataset's own state
    checksums.py       tells whether a stream that is read again gives the same batches
    messages.py        what the trainer and a worker say to each other
    failures.py        carries an error to the `next()` call that raises it
    relay.py           passes a worker's log records and warnings to the trainer

Where a worker reports something to the trainer, one file holds both ends.
"""
