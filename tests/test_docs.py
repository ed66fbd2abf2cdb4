"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from programs import python, run_script

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.stem)
def test_examples(page, tmp_path):
    """A page's examples are one script: a later one may use what an earlier one defined."""
    run_script(tmp_path, "\n".join([*examples(page), 'print("OK")\n']))


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\((.*)\)", PAGES[0].read_text("utf-8"), re.M)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, (file, anchor)


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    pytest.importorskip("sklearn")
    done = python(ROOT / "examples" / "train.py", cwd=tmp_path)
    assert done.returncode == 0 and "a lambda" in done.stderr, done.stderr
    assert float(re.search(r"Held-out accuracy: (.*)%", done.stdout)[1]) > 90
