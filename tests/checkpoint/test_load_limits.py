"""An untrusted file gives a value or a clear error, and real files are far from the limits."""

import io
import os
import pickle
from pathlib import Path

import pytest
from programs import assert_ok, python

from safeloader import load

HERE = Path(__file__).parent


@pytest.mark.slow
def test_hostile_and_mutated_files(tmp_path):
    search_path = os.pathsep.join(
        filter(None, [str(HERE.parent / "support"), os.environ.get("PYTHONPATH")])
    )
    assert_ok(python(HERE / "hostile.py", cwd=tmp_path, env={"PYTHONPATH": search_path}))


@pytest.mark.parametrize(
    "nested",
    [lambda n: b"]" * n + b"a" * (n - 1), lambda n: b")" + b"\x85" * (n - 1)],
    ids=["lists", "tuples"],
)
def test_the_limit_of_nesting(nested):
    def depth(levels, **options):
        value, count = load(io.BytesIO(b"\x80\x02" + nested(levels) + b"."), **options), 1
        while value:
            value, count = value[0], count + 1
        return count

    assert depth(2000) == 2000 and depth(2001, trusted=True) == 2001
    with pytest.raises(pickle.UnpicklingError, match=r"(?s)more than 2,000 deep.*trusted=True"):
        depth(2001)


@pytest.mark.parametrize("protocol", [0, 4])
def test_cycles_and_shared_parts_are_not_depth(protocol):
    root, shared = [], (1, (2, 3))
    root += [{"parent": root, "shape": (shared, shared)} for _ in range(3000)]
    loaded = load(io.BytesIO(pickle.dumps(root, protocol)))
    assert len(loaded) == 3000 and loaded[-1]["parent"] is loaded
