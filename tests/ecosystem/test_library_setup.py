"""Set-up in real libraries reaches workers, and ordinary scripts get no warning about it."""

import importlib.util
import re
from pathlib import Path

import pytest
from programs import assert_ok, python, run_case
from scenarios import scenario_test

PROGRAMS = Path(__file__).parent / "programs"


def needs(*names):
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


test_setup = needs("gin", "hydra", "loguru")(scenario_test(PROGRAMS / "library_setup.py"))


@needs("lightning", "timm", "transformers")
def test_an_ordinary_script_gets_no_warning(tmp_path):
    assert_ok(python(PROGRAMS / "ordinary_script.py", cwd=tmp_path))


@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("fidelity/*.py")), ids=lambda x: x.stem)
def test_a_librarys_state_is_sent_or_refused(program, tmp_path):
    for name in re.findall(r"^(?:import|from) (\w+)", program.read_text("utf-8"), re.MULTILINE):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    run_case(program, tmp_path)
