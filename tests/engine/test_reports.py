"""A worker's stack dump is read as faulthandler wrote it."""

import pytest

from safeloader._engine.pool import reports


@pytest.mark.parametrize(
    ("dumped", "path"),
    [
        (r"/home/andr\xe9/\u6570\U0001f600.py", "/home/andr\xe9/\u6570\U0001f600.py"),
        (r"C:\project\x64\U12345678\data.py", r"C:\project\x64\U12345678\data.py"),
    ],
)
def test_escapes_in_a_path(dumped, path):
    assert reports._stack(f'  File "{dumped}", line 3 in read\n') == [f"  {path}:3, in read"]


def test_a_path_that_exists_has_no_escapes(tmp_path):
    path = tmp_path / r"models\xception.py"
    path.parent.mkdir(exist_ok=True)
    path.touch()
    assert reports._stack(f'  File "{path}", line 3 in read\n') == [f"  {path}:3, in read"]
