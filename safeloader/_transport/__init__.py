"""Carries batches and messages between the trainer and its workers.

torch's loader makes new shared memory for every tensor, and passes a descriptor for it. Here, both
processes map a few large *segments* once, and reuse the *slots* that are cut from them. A batch's
arrays lie in slots, and only a small message that says where they are crosses the socket.

    worker                                                 trainer

    1. `Collator` stacks the samples
       straight into slots
    2. `Encoder` describes the batch
    3. `Channel` sends that --------- a small message ---> 4. `decode` makes arrays in the
                                                              same slots, without a copy
    6. `Arena` reuses the slots <--- with a later task --- 5. once the user has dropped the
                                                              batch, `Inbox` returns them

The files are these, and each imports only those below it:

    collate.py    makes `default_collate` stack into slots
    encoding.py   turns a batch into a message, and the message back into a batch
    slots.py      the slots: `Arena` owns them in a worker, and `Inbox` borrows them in the trainer
    tokens.py     lets a class or function keep its identity between processes
    channel.py    the socket: making it, sending without blocking, and waiting
    log.py        a file to which a worker writes, and which can be read after it has crashed
    memory.py     shared memory: making, sending and mapping it, and what to say when it runs out
    posix.py      the system calls behind shared memory on Linux and macOS
    windows.py    the same on Windows
    backends.py   which mechanisms each system uses, and the C library
    forks.py      the one place that reacts to a fork of this process

Three rules hold throughout. The file that keeps each rule explains it.

- A slot is reused only when nothing can read it any more. Otherwise a batch that the user has kept
  would silently change (`slots.py`).
- Sending never blocks. Otherwise two busy processes would wait for each other (`channel.py`).
- Pages are claimed before they are written. Otherwise running out of memory would kill a process
  without a word (`memory.py`).

Two more rules are for whoever changes this package:

- A worker sets its environment before it imports torch, and needs shared memory before then. So
  this file imports nothing, and only the first three files above may import torch or NumPy.
- The six steps run for every batch, and with small batches their own cost sets the loader's speed.
  That is why they use plain tuples and few calls. Measure before you add to them.
"""
