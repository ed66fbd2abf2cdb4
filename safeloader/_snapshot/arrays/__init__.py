"""Keeps the bytes of arrays and tensors out of the pickle, and puts them in shared memory."""
