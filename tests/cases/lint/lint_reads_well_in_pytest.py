"""Under pytest, a failed check shows each finding's line, by a call or by an assert, and none of safeloader's source."""

import subprocess
import sys
from pathlib import Path

TESTS = """
from safeloader import check_picklable

STEPS = [
    lambda value: value + 1,
    lambda value: value + 2,
]

def test_call():
    check_picklable(STEPS)

def test_assert():
    assert check_picklable(STEPS, raise_exception=False)
"""

if __name__ == "__main__":
    Path("test_steps.py").write_text(TESTS)
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "test_steps.py"], capture_output=True, text=True
    ).stdout
    call, _, asserted = output.partition("_ test_assert _")
    faults = []
    if "def check_picklable(" in call:
        faults.append("the call shows the source of check_picklable")
    if "test_steps.py:5" not in asserted or "test_steps.py:6" not in asserted:
        faults.append("the assert does not show the findings' lines")
    assert not faults, faults
    print("OK")
