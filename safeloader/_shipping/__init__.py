"""Trainer to worker: one pickle, the memory behind its arrays, and the state that its code reads.

`pickler.pack` makes a `Parcel` and copies no array. `store.Depot` puts a parcel into shared
memory. `arrival.unpack` rebuilds it in a worker.
"""
