"""Makes each `@scenario` of a program a test of its own, with one process for those selected.

The programs are in cases/snapshot/programs, and `app/forked.py` there says what a scenario is.
"""

import ast
import json
import shutil
import sys

import pytest
from programs import CASES, python

PROGRAMS = CASES / "snapshot" / "programs"


def scenario_test(program, start=lambda path: [path.name], env=None):
    """A test for each scenario. `start(path)` may move a copy, and returns Python's arguments."""
    names = [
        node.name
        for node in ast.parse(program.read_text(encoding="utf-8")).body
        if [ast.unparse(each) for each in getattr(node, "decorator_list", ())] == ["scenario"]
    ]
    results = {}

    def run(selected, folder):
        project = shutil.copytree(PROGRAMS, folder / "project")
        arguments = start(shutil.copy(program, project / program.name))
        record = folder / "results.json"
        options = {"SCENARIOS": " ".join(selected), "SCENARIO_RESULTS": str(record), **(env or {})}
        done = python(*arguments, cwd=project, env=options)
        results.update(dict.fromkeys(selected, ("failed", done.stdout + done.stderr)))
        if done.returncode == 0:
            results.update(json.loads(record.read_text(encoding="utf-8")))

    @pytest.mark.skipif(sys.platform != "linux", reason="compares with forked workers")
    @pytest.mark.parametrize("name", names)
    def test(name, request, tmp_path):
        if name not in results:
            own = [item for item in request.session.items if getattr(item, "obj", None) is test]
            run([item.callspec.params["name"] for item in own], tmp_path)
        outcome, text = results[name]
        if outcome == "skipped":
            pytest.skip(text)
        assert outcome == "passed", text

    return test


def without_guard(path):
    """Start the program with no `__main__` guard, so that its definitions go by value."""
    source = path.read_text(encoding="utf-8")
    unguarded = source.replace('if __name__ == "__main__":\n    ', "")
    assert unguarded != source
    path.write_text(unguarded, encoding="utf-8")
    return [path.name]
