"""How a child process is started and set up. Each file has the trainer's end and the child's.

    startup.py     starts an interpreter, hides CUDA from it, and ties its life to the trainer's
    signals.py     makes a worker survive exactly the signals that its trainer survives
    status.py      the shared page on which a worker writes what it is doing
    output.py      points a worker's standard output and error at the trainer's
    debugging.py   `breakpoint()` and coverage.py in a worker

A child runs all of this before it imports torch, so no file here may import torch or NumPy.
"""
