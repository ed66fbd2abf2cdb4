"""Every user program under cases/ does what its docstring says."""

import pytest
from case_list import cases
from programs import run_case

# These show the best-known errors of torch's loader, and are the only ones in `make test`.
BEST_KNOWN = {
    "cuda/gpu_files_open_on_a_laptop",
    "cuda/gpu_pickle_read_in_worker",
    "cuda/move_in_transform_is_deferred",
    "cuda/tensor_over_2_gib_round_trip",
    "loading/notebook_cell_redefined",
}


def in_its_lane(case):
    marks = case.marks if case.id in BEST_KNOWN else [*case.marks, pytest.mark.slow]
    return pytest.param(*case.values, marks=marks, id=case.id)


@pytest.mark.parametrize("program", [*map(in_its_lane, cases(with_libraries=False))])
def test_case(program, tmp_path):
    run_case(program, tmp_path)
