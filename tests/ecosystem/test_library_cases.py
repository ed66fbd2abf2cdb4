"""The user programs under cases/ that need a library from outside the `test` dependency group."""

import pytest
from case_list import cases
from programs import run_case


@pytest.mark.parametrize("program", cases(with_libraries=True))
def test_case(program, tmp_path):
    run_case(program, tmp_path)
