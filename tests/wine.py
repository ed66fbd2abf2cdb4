"""A pytest plugin for `.ci/windows`: skips the tests that fail through a fault of Wine's own."""

from fnmatch import fnmatchcase

import pytest

# The reason for each test, by the part of its id that follows the folder. A * matches anything.
FAULTS = {
    "test_cases.py::test_case[loading/memmap_slice_stays_mapped]": (
        "Wine gives inode 0 for a file that is mapped"
    ),
}


def pytest_collection_modifyitems(items):
    for item in items:
        name = f"{item.path.name}::{item.name}"
        for pattern, reason in FAULTS.items():
            if fnmatchcase(name, pattern.replace("[", "[[]")):
                item.add_marker(pytest.mark.skip(reason=reason))
