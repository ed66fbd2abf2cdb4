# expect-error: Scale | let workers run this line
"""With no `__main__` guard, workers make the script's classes. One that fails is already at the top level."""

import sys
from pathlib import Path

from safeloader import DataLoader

Path("site-packages").mkdir()
Path("site-packages/plugins.py").write_text(
    "class Plugin:\n    def __init_subclass__(cls, *, name): pass\n"
)
sys.path.insert(0, "site-packages")
Plugin = __import__("plugins").Plugin


class Scale(Plugin, name="scale"):  # culprit
    factor = 2


def collate(rows):
    return rows[0] * Scale.factor


print(list(DataLoader([1], num_workers=1, collate_fn=collate)))
