"""Every user program under cases/ does what its docstring says."""

import pytest
from programs import CASES, run_case

# Those in gpu/ need a real device, and are run from device/.
PROGRAMS = [path for path in sorted(CASES.glob("*/*.py")) if path.parent.name != "gpu"]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_case(program, tmp_path):
    run_case(program, tmp_path)
