"""Gives a worker the values that the user's modules have in the trainer at `iter()`.

**What a worker gets.** It imports the user's modules once. For each epoch it keeps the modules,
classes, functions and enum members that its import made, and puts *copies* of the trainer's values
into their names. Afterwards it puts the names back. With this script:

    SIZE, VOCABULARY, CLIENT = 224, {}, connect()

    def main():
        global SIZE
        SIZE = 64
        VOCABULARY["cat"] = 0

a worker's `SIZE` is set to 64, and its `VOCABULARY` to an unpickled copy of the trainer's. `CLIENT`
cannot be pickled, so the worker goes on with the client that its own import made, and gives it each
part that can be pickled. If it had none, or if `main` had assigned another, using `CLIENT` would
raise an error that names it. A worker also keeps its own object in one other case: if a library
decides how that is pickled, and it equals the trainer's.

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
    4. `holes` makes a *hole* of each gap, which
       says what takes the value's place.          --> 5. `overlay` sets the names.
                                                       6. `merging` updates in place the objects
                                                          that must stay the worker's own.
                                                       7. `finishing` sets libraries' variables,
                                                          and repeats set-up calls.
                                                       8. The epoch runs, and all is undone.

`describing` takes the trainer's steps in turn, and is the place to start reading.

Nothing predicts what has changed: every small value is sent. Reading the user's code decides about
large values, where a wrong guess ends in an error that names the value. It also decides about holes
and libraries' variables, where it can miss a change: docs/differences.md lists those limits.

**Why a later epoch starts quickly.** The table has *sections* for each module. Both sides keep a
section from epoch to epoch, for as long as a `Ledger` shows that nothing in it has changed.
"""
