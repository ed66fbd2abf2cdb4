"""The programs under cases/gpu, which need kernels, graphs or NCCL, and so a real GPU."""

import pytest
import torch
from cudasim import SIMULATED
from programs import CASES, run_case

NEEDS = {"lightning_on_gpu": "lightning", "compile_reduce_overhead": "triton"}


@pytest.mark.skipif(SIMULATED or not torch.cuda.device_count(), reason="needs a real GPU")
@pytest.mark.parametrize("program", sorted(CASES.glob("gpu/*.py")), ids=lambda path: path.stem)
def test_on_a_real_gpu(program, tmp_path):
    if program.stem in NEEDS:
        pytest.importorskip(NEEDS[program.stem])
    run_case(program, tmp_path)
