"""Pickles the dataset in the trainer, and unpickles it in a worker.

In the trainer, `pickler.pack` makes a `Payload`, and `store` puts that into shared memory. In a
worker, `unpacking` loads it, and clears it away when the epoch ends.

    payload        the `Payload`: all that workers get for an epoch
    packer         chooses how each class's instances are reduced, with the help of:
      definitions    classes, functions and modules
      instances      objects that plain pickle would get wrong
      hooks          the attributes that a `__getstate__` or `__reduce__` drops
      identities     constants that code tests with `is`, and the order of sets
      training       the attributes that stay in the trainer, such as an optimizer
    stand_ins      what a worker has in the place of a value that it was not given
    fingerprints   lets a worker compare its own object with the trainer's
    making         makes blank modules and classes in a worker, and lists what to undo
    load_errors    names the attribute that has failed to unpickle
"""
