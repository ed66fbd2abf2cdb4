"""What runs in a worker process, and the messages that it exchanges with the trainer.

A worker lives through many epochs and many datasets:

1. `entry` calls `startup` first, which hides CUDA, limits thread pools and ties the worker's life
   to the trainer's. All of that must happen before torch is imported.
2. `loop` then answers the trainer's `messages` until the socket closes.
3. For each epoch, `loading` rebuilds the trainer's dataset here. Afterwards it clears the dataset
   away, and checks that the worker is clean enough to serve another.
4. For each batch, `batches` fetches the samples and collates them. The transport puts the result
   into shared memory.

`replay` brings a dataset back to an earlier place, for resuming or after a death. It rests on
`dataset_state` and `checksums`.

`seeding` seeds the random generators, `cuda_guard` explains attempts to use CUDA, `signals` makes a
worker survive what its trainer survives, `timing` measures batches, and `debugging` sees to
`breakpoint()` and coverage.py. `importer` is the process from which workers are forked with
`share_imports`.

The trainer uses a few of these files too. With `num_workers=0` it makes batches with the same code.
And where a worker reports something to the trainer, one file holds both ends: `failures` for
errors, `relay` for logs and warnings, `replay` for catching up, `status` for what it is doing.
`output` likewise has both ends of pointing a worker's standard output at the trainer's.
"""
