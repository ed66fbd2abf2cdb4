"""Gives a worker the values that the user's modules have in the trainer at `iter()`.

**What a worker gets.** It imports the user's modules once. For each epoch it keeps the modules,
classes, functions and enum members that its import made, and puts *copies* of the trainer's values
into their names. Afterwards it puts the names back. With this script:

    SIZE, TABLE, CLIENT, POOL, LOG = 224, load_gigabytes(), connect(), None, None

    def pool():  # called by `__getitem__`
        global POOL
        POOL = POOL or ThreadPoolExecutor()
        return POOL

    def main():
        global SIZE, LOG
        SIZE, LOG, CLIENT.timeout = 64, connect(), 5
        pool()

a worker has:

    SIZE     can be pickled                   a copy of the trainer's value: 64
    TABLE    is large                         a copy, if worker code names it. Otherwise its own
                                              import's table, if that proves equal on first use
    CLIENT   cannot be pickled                its own import's client, with `timeout` set to 5
    POOL     ... and is made on first use     None, as before that use, so it makes its own
    LOG      ... and is assigned by `main`    an error on first use, which names `LOG` and the line

Wherever its own object will not do, it gets that error too. It also keeps its own object if that
equals the trainer's and has a library's `__reduce__` or `__getstate__`, which may leave parts out.

*Worker code* is the dataset's methods, `collate_fn`, `worker_init_fn`, and the user's functions
that they name. A value is *large* if its pickle is over 1 MiB, or it is a model, an optimizer or
a GPU tensor. Libraries are not sent whole: a worker gets the variables that the user's code names
or sets through a call, and the functions that it has patched.

**How.** The trainer writes one table of nodes (`table.py`), and a worker lays it over its modules:

    trainer                                              worker
    1. `capture` lists the modules, classes and
       functions, and `records` pickles each
       other value. One that is too large or
       cannot be pickled leaves a *gap*.
    2. `choosing` sends the large values that
       worker code reads.
    3. `watching` adds the variables of libraries
       that the user's code may have changed.
    4. `holes` decides what stands in each gap that
       is left. That decision is a *hole*.         --> 5. `overlay` sets the names.
                                                       6. `merging` updates in place the objects
                                                          that must stay the worker's own.
                                                       7. `finishing` sets libraries' variables,
                                                          and repeats set-up calls.
                                                       8. The epoch runs, and all is undone.

`describing` takes the trainer's steps in turn, and is the place to start reading. `kinds` serves
`capture`, `places` and `patches` serve `watching`, and `sections` serves `overlay`.

Nothing predicts what has changed: every small value is sent. Reading the user's code decides about
large values, where a wrong guess ends in an error that names the value. It also decides about holes
and libraries' variables, where it can miss a change: docs/differences.md lists those limits.

**Why a later epoch starts quickly.** The table has *sections* for each module. Both sides keep a
section from epoch to epoch, for as long as its `Ledger` (`_inspection/changes.py`) shows that
nothing in it has changed.
"""
