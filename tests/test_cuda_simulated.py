"""Runs the tests marked `cuda` on the simulator, so that no GPU is needed to check them."""

import re
from pathlib import Path

import cudasim
import pytest
from programs import python

TESTS = Path(__file__).parent
MARKED = re.compile(rb"mark\.cuda\b")


@pytest.mark.skipif(cudasim.SIMULATED, reason="already on the simulator")
@pytest.mark.skipif(bool(cudasim.obstacle()), reason=str(cudasim.obstacle()))
@pytest.mark.parametrize(
    "path",
    [path for path in sorted(TESTS.rglob("test_*.py")) if MARKED.search(path.read_bytes())],
    ids=lambda path: path.stem,
)
def test_on_the_simulator(path):
    arguments = "-m", "pytest", "-m", "cuda", "-q", "-rs", "-p", "no:cacheprovider", path
    env = {"CUDA_VISIBLE_DEVICES": "0,1"}
    done = python(*arguments, cwd=TESTS.parent, env=env, prefix=[cudasim.RUN])
    assert done.returncode == 0 and "SKIPPED" not in done.stdout, done.stdout + done.stderr
