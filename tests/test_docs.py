"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from programs import python, run_script

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its examples need the frameworks, and are run in ecosystem/.
RUN_ELSEWHERE = {"frameworks.md"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(source, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, source in enumerate(examples(page), 1)
        if page.name not in RUN_ELSEWHERE
    ],
)
def test_example(source, tmp_path):
    run_script(tmp_path, source + 'print("OK")\n')


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, (file, anchor)


def test_the_demo_learns(tmp_path):
    pytest.importorskip("sklearn")
    done = python(ROOT / "examples" / "train.py", cwd=tmp_path)
    assert done.returncode == 0 and "a lambda" in done.stderr, done.stderr
    assert float(re.search(r"Held-out accuracy: (.*)%", done.stdout)[1]) > 90
