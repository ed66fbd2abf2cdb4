"""The `safeloader` command: `safeloader run`, `safeloader check` and `safeloader bench`.

    cli.py                  parses the command line, and holds every option. Start here.
    subcommands.py          what `run` and `bench` do
    checking.py             what `check` does, and its formats
    target.py               loads the dataset or loader that `check` or `bench` is pointed at
    launcher.py             starts the user's script, for `run`, `check --` and `bench --`
    boot/sitecustomize.py   in the script's processes: waits for torch's first loader
    in_script.py            in the script's processes: installs safeloader, or runs the command
    summary.py              in the script's processes: the summary that `run` prints at exit
    reports.py              in the script's processes: speaks for those that print no summary

Only `in_script.py` and `summary.py` may import torch as they are imported. Otherwise
`safeloader run` would spend seconds on an import that it throws away, and a script could no longer
set variables such as OMP_NUM_THREADS before torch reads them.
"""
