"""Everyday objects reach a worker as they do under fork, or are refused by name."""

import subprocess
import sys
from pathlib import Path

import pytest

RUNNER = Path(__file__).parent / "zoo" / "run.py"


@pytest.mark.skipif(sys.platform != "linux", reason="torch's fork loader is the reference")
@pytest.mark.timeout(3600)  # the runner itself ends any one program that hangs
def test_no_specimen_has_a_fault_in_any_place():
    done = subprocess.run([sys.executable, RUNNER], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ModuleNotFoundError" not in done.stdout, "a specimen's library is not installed"
