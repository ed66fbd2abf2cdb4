"""An epoch, as the trainer runs it. Nothing in this package runs in a worker.

`engine` is the way in. It makes an iterator for each epoch of a loader, and keeps what lasts from
epoch to epoch in that loader's `LoaderState`. With workers, the parts of an epoch fit together so:

    cursor ---indices---> worker_iterator ---tasks---> scheduler, with one of the policies
                             |      ^                     | commands    ^ events
                   batches   v      +------results--------v-------------+
                          iterator                      group ---borrows---> pool
                             |                            |
                             v                            v
                       training loop              a process for each worker

The `scheduler` decides and does no I/O, and the `group` does the I/O and decides nothing. So every
order of arrivals, deaths and timeouts can be tested without a process.

Without workers, `local_iterator` makes each batch itself.

`saved_state` records what has been handed out, for `state_dict`, and `stats` counts it. `tuner`
chooses the number of workers for `num_workers="auto"`, within the machine's `limits`. `arguments`
lists the loader's own arguments, and `options` gathers their values. `delivery` makes the message
that brings the dataset to workers, and `samplers` finds the state and the generators of samplers.

`verification` compares the first batches with those of the forks in `reference`, and `repeats`
notices a stream that is not sharded. `trial_loader` serves the probe of `check_picklable`.

For `share_imports`, `shared_imports` keeps the importer running, `import_list` chooses its
libraries, and `start_costs` notices when a run would gain from the option.
"""
