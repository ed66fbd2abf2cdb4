"""A pytest plugin for `.ci/windows`: skips the tests that fail through a fault of Wine's own."""

from fnmatch import fnmatchcase

import pytest

CXX_ERRORS = "Wine crashes or hangs once torch has thrown several C++ exceptions in one process"
INODE_ZERO = "Wine gives inode 0 for a file that is mapped"

# By the part of a test's id that follows the folder. A * matches anything.
FAULTS = {}


def pytest_collection_modifyitems(items):
    for item in items:
        name = f"{item.path.name}::{item.name}"
        for pattern, reason in FAULTS.items():
            if fnmatchcase(name, pattern.replace("[", "[[]")):
                item.add_marker(pytest.mark.skip(reason=reason))
