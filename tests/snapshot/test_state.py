"""Workers see the trainer's state. The programs compare each epoch with torch's forked worker."""

import functools
import shutil
import sys
from pathlib import Path

import pytest
from programs import python
from scenarios import PROGRAMS, scenario_test, without_guard
from sending import Holder, check


def as_module(path):
    shutil.move(path, path.parent / "app" / "train.py")
    return ["-m", "app.train"]


def as_command(path):
    return ["-c", path.read_text(encoding="utf-8")]


def as_test(path):
    shutil.move(path, path.with_name("test_it.py"))
    return ["-m", "pytest", "test_it.py"]


def slow(*arguments, **options):
    return pytest.mark.slow(scenario_test(*arguments, **options))


test_script_run_by_path = scenario_test(PROGRAMS / "state.py")
test_module_of_a_package = slow(PROGRAMS / "state.py", as_module)
test_command = slow(PROGRAMS / "state.py", as_command)
test_under_pytest = slow(PROGRAMS / "state.py", as_test, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
test_definitions_that_workers_import = scenario_test(PROGRAMS / "definitions.py")
test_definitions_sent_by_value = slow(PROGRAMS / "definitions.py", without_guard)
test_arrays = scenario_test(PROGRAMS / "arrays.py", env={"SAFELOADER_MEMORY": "default"})
test_arrays_in_files = slow(PROGRAMS / "arrays.py", env={"SAFELOADER_MEMORY": "files"})
test_top_level_objects = slow(PROGRAMS / "top_level.py")
test_library_setup = slow(PROGRAMS / "setup_calls.py")
test_library_setup_with_no_guard = slow(PROGRAMS / "setup_calls.py", without_guard)
test_copies = scenario_test(PROGRAMS / "copies.py")
test_odd_places = slow(PROGRAMS / "observed.py")
test_odd_places_with_no_guard = slow(PROGRAMS / "observed.py", without_guard)


class Link:
    def __init__(self, rest, label):
        self.rest, self.label = rest, [label]


CHAIN = None


def test_the_state_of_a_long_chain_grows_with_its_length_and_no_faster(monkeypatch):
    sizes = []
    for length in 1000, 2000, 3000:
        monkeypatch.setitem(globals(), "CHAIN", functools.reduce(Link, range(length), None))
        payload, _ = check(Holder(lambda: (CHAIN.rest, CHAIN.label)), pickling="quiet")
        sizes.append(len(payload.state))
    assert 0 < sizes[2] - sizes[1] < 1.2 * (sizes[1] - sizes[0])


@pytest.mark.skipif(sys.platform != "linux", reason="compares with forked workers")
@pytest.mark.slow
def test_generated_programs_give_the_batches_of_fork(tmp_path):
    done = python(Path(__file__).with_name("fidelity.py"), 0, 40, cwd=tmp_path)
    assert done.returncode == 0 and "all (40): 40 same" in done.stdout, done.stdout + done.stderr
