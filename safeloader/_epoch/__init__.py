"""One pass over a dataset, in the trainer.

`order` draws indices, `schedule` gives them to workers and puts the results in line, and `crew`
talks to those workers and replaces dead ones. `local` and `parallel` are the two iterators.
`progress` remembers what was handed out, and `resume` starts from such a record.
"""
