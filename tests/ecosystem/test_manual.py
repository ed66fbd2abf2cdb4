"""Each example in docs/frameworks.md is part of a tested file, or runs by itself."""

import re

from launching import EXAMPLES, launch


def test_the_examples_of_the_frameworks_page(tmp_path):
    page = (EXAMPLES.parent / "docs" / "frameworks.md").read_text(encoding="utf-8")
    tested = "".join(path.read_text(encoding="utf-8") for path in EXAMPLES.glob("*.py"))
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    (whole,) = [block for block in blocks if block not in tested]
    assert "a lambda" in launch(tmp_path, whole + 'print("OK")\n').stderr
