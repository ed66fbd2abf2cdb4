"""Pickles the dataset in the trainer, and unpickles it in a worker."""
