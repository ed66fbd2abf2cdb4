"""The user programs under cases/ that need a library from outside the `test` dependency group."""

import importlib.util

import pytest
from case_list import cases
from programs import run_case
from scenarios import PROGRAMS, scenario_test


@pytest.mark.parametrize("program", cases(with_libraries=True))
def test_case(program, tmp_path):
    run_case(program, tmp_path)


test_setup = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("gin", "hydra", "loguru"))),
    reason="needs gin, hydra and loguru",
)(scenario_test(PROGRAMS / "library_setup.py"))
