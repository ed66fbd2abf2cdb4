# The lint imports your code, so it runs in your project's own environment, which must be active
# and must have safeloader. An environment of pre-commit's would lack your libraries, and would
# need a second copy of torch. Name what to check in `args`, as in args: [data.py:train_set].
- id: safeloader-check
  name: safeloader check
  description: Find what cannot be sent to a spawned DataLoader worker.
  entry: safeloader check --format concise
  language: system
  types: [python]
  pass_filenames: false
