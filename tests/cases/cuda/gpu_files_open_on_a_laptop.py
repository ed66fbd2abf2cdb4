"""Must work: GPU tensors written by pickle or by torch.save open where there is no GPU."""

import pickle
import tempfile
from pathlib import Path

import torch

import safeloader


def as_if_on_gpu(dump, *args):
    """Writes what `dump` writes for CUDA tensors: the bytes differ only in the device tag."""
    registry = torch.serialization._package_registry
    registry.insert(0, (0, lambda storage: "cuda:0", lambda storage, tag: None))
    try:
        return dump(*args)
    finally:
        del registry[0]


output = {
    "hidden": torch.arange(24.0).view(2, 3, 4),
    "layers": [torch.ones(2, dtype=torch.bfloat16)],
}
with tempfile.TemporaryDirectory() as folder:
    pickled, saved = Path(folder, "output.pkl"), Path(folder, "output.pt")
    pickled.write_bytes(as_if_on_gpu(pickle.dumps, output))
    as_if_on_gpu(torch.save, output, saved)
    for path in (pickled, saved):
        torch.testing.assert_close(safeloader.load(path), output, rtol=0, atol=0)
print("OK")
