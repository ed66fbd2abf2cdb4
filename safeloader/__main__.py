"""The entry point of `python -m safeloader`, and of the `safeloader` console script."""

import sys

from safeloader._cli.cli import main

if __name__ == "__main__":
    sys.exit(main())
