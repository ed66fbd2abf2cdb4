"""The `safeloader` command, and the benchmark. Both are built on the loader, which needs neither.

The command is `safeloader run`, `safeloader check` or `safeloader bench`:

    cli.py                  parses the command line, and holds every option
    subcommands.py          what each of the three commands does
    target.py               loads the dataset or loader that `check` or `bench` is pointed at
    launcher.py             starts the user's script, for `run`, `check --` and `bench --`
    boot/sitecustomize.py   in the script's processes: waits for torch's first loader
    in_script.py            in the script's processes: installs safeloader, or runs the command

The benchmark is `safeloader.benchmark`, which `safeloader bench` calls:

    benchmark.py            checks the arguments, and measures one worker count after another
    measuring.py            times one loader, with its CPU time and memory
    profiling.py            finds which lines and transforms a sample's time goes to
    results.py              the rows, the advice drawn from them, the table and the plot

`lint.py` holds `safeloader.check_picklable`, which `safeloader check` calls.

Two rules on imports hold here. The first five files above must not import torch as they are
imported, and so this file imports nothing. Otherwise `safeloader run` would spend seconds on an
import that it throws away, and a script could no longer set variables such as OMP_NUM_THREADS
before torch reads them. And psutil, rich and matplotlib are optional, so they are imported only
inside the functions that use them.
"""
