"""Every user program under cases/ does what its docstring says."""

import pytest
from case_list import cases
from programs import run_case


@pytest.mark.parametrize("program", cases(with_libraries=False))
def test_case(program, tmp_path):
    run_case(program, tmp_path)
