"""Lists the user programs under `cases/`, and skips those that cannot run on this machine.

What a program needs is read from its folder and its text, so a new program needs no entry here.
"""

import importlib.util
import re
import sys

import pytest
import torch
from programs import CASES

# The programs in gpu/ need a real device, and the others a simulated one. tests/device runs them.
NEED_CUDA = {"gpu", "streams", "devices"}
# A program that imports one of these runs in `make test-libraries`. They are not in `test`.
LIBRARIES = (
    *("IPython", "SimpleITK", "accelerate", "beartype", "boto3", "datasets", "jaxtyping", "jieba"),
    *("jinja2", "lightning", "monai", "nltk", "pandas", "pyarrow", "rasterio", "requests", "spacy"),
    *("sqlalchemy", "timm", "transformers", "typeguard", "wandb", "xarray"),
)
IMPORT = re.compile(rf"\b(?:import|from) ({'|'.join(LIBRARIES)})\b")
# A program that matches `POSIX` cannot run on Windows, unless it looks at the system first.
POSIX = re.compile(
    r"""["']fork["']|\bos\.(fork|pread|chown|killpg|umask)\b|\bSIG(ALRM|VTALRM|KILL|USR\d)\b"""
)
ADAPTS = re.compile(r"""win32|get_all_start_methods|hasattr\((os|signal)\b|sys\.platform""")
# These need fork without naming it.
NEED_FORK = {"default_context_value_is_shared", "default_context_queue"}


def cases(with_libraries):
    """Return pytest's parameters for the programs that import one of `LIBRARIES`, or the rest."""
    found = []
    for program in sorted(CASES.glob("*/*.py")):
        text = program.read_text(encoding="utf-8")
        if program.parent.name not in NEED_CUDA and bool(IMPORT.search(text)) == with_libraries:
            reason = obstacle(program, text)
            skip = pytest.mark.skipif(bool(reason), reason=reason)
            found.append(
                pytest.param(program, marks=skip, id=f"{program.parent.name}/{program.stem}")
            )
    return found


def obstacle(program, text):
    """Say why the program cannot run here, or return an empty string."""
    if missing := [name for name in IMPORT.findall(text) if not importlib.util.find_spec(name)]:
        return f"{missing[0]} is not installed"
    if program.parent.name == "python313" and sys.version_info < (3, 13):
        return "it needs Python 3.13"
    if "itertools.cycle" in text and sys.version_info >= (3, 14):
        return "Python 3.14 cannot pickle itertools' objects, so the loader refuses them"
    if program.parent.name == "mac" and not torch.backends.mps.is_available():
        return "it needs a Mac with MPS"
    if text.startswith('"""Linux:'):
        return "" if sys.platform == "linux" else "it needs Linux"
    needs_posix = program.stem in NEED_FORK or (POSIX.search(text) and not ADAPTS.search(text))
    if needs_posix and sys.platform == "win32":
        return "it needs fork or other POSIX calls"
    if program.stem.startswith("scripted") and not hasattr(torch.jit, "script"):
        return "this torch has no TorchScript"
    return ""
