"""`python -m safeloader`."""

import sys

from safeloader._cli import main

if __name__ == "__main__":
    sys.exit(main())
