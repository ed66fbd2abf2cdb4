"""One pass over a dataset, in the trainer.

`engine` makes the iterators: `local` with no workers, `parallel` with them. `cursor` draws indices,
`supervisor` decides what the workers do, and `group` has them do it. `progress` records what was
handed out, and `resume` starts from such a record.
"""
