"""In IPython, a module that autoreload has reloaded draws no warning, and a worker's traceback shows a cell's lines."""

import sys
import time
import warnings
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

SETUP = """
%load_ext autoreload
%autoreload 2
import steps
from {module} import DataLoader

class Rows:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return steps.bump(index) // self.divisor
rows = Rows()
rows.divisor = 1
loader = DataLoader(rows, batch_size=None, num_workers=1)
"""

sys.path.insert(0, "")
module = "torch.utils.data" if "torch" in sys.argv else "safeloader"
Path("steps.py").write_text("def bump(x):\n    return x + 1\n")
shell = InteractiveShell.instance()
shell.run_cell(SETUP.format(module=module), store_history=True).raise_error()
assert shell.run_cell("list(loader)").result == [1, 2]
time.sleep(1.1)
Path("steps.py").write_text("def bump(x):\n    return x + 100\n")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert shell.run_cell("list(loader)").result == [100, 101]
faults = [str(each.message) for each in caught if "changed on disk" in str(each.message)]
error = shell.run_cell("rows.divisor = 0; list(loader)").error_in_exec
if "return steps.bump(index)" not in str(error):
    faults.append("the worker's traceback lacks the cell's line")
assert not faults, faults

shell.run_cell("%autoreload 0")
Path("steps.py").write_text("def bump(x):\n    return x + 1000\n")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert shell.run_cell("rows.divisor = 1; list(loader)").result == [100, 101]
assert any("changed on disk" in str(each.message) for each in caught), "it was not reloaded"
print("OK")
