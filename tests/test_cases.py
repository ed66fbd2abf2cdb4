"""Every user program under cases/ does what its docstring says."""

import pytest
from programs import CASES, run_case


@pytest.mark.parametrize(
    "program", sorted(CASES.glob("*/*.py")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_case(program, tmp_path):
    run_case(program, tmp_path)
