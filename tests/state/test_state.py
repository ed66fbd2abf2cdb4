"""Workers see the trainer's state. The programs compare each epoch with torch's forked worker."""

import shutil
import sys

import pytest
from programs import CASES, assert_ok, python

PROGRAMS = CASES / "state" / "programs"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compares with forked workers")


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(PROGRAMS, tmp_path / "project")


def test_script_run_by_path(project):
    assert_ok(python("state.py", cwd=project))


def test_module_of_a_package(project):
    shutil.move(project / "state.py", project / "app" / "train.py")
    assert_ok(python("-m", "app.train", cwd=project))


def test_command(project):
    assert_ok(python("-c", (project / "state.py").read_text(encoding="utf-8"), cwd=project))


def test_under_pytest(project):
    shutil.move(project / "state.py", project / "test_it.py")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", "pytest", "test_it.py", cwd=project, env=env)
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_definitions_that_workers_import(project):
    assert_ok(python("definitions.py", cwd=project))


def test_definitions_sent_by_value(project):
    source = (project / "definitions.py").read_text(encoding="utf-8")
    unguarded = source.replace('if __name__ == "__main__":\n    ', "")
    assert unguarded != source
    (project / "unguarded.py").write_text(unguarded, encoding="utf-8")
    assert_ok(python("unguarded.py", cwd=project))


@pytest.mark.parametrize("memory", ["default", "files"])
def test_arrays(project, memory):
    assert_ok(python("arrays.py", cwd=project, env={"SAFELOADER_MEMORY": memory}))
