"""Must work: __getitem__ unpickles encoder outputs that were saved on a GPU and never detached."""

import pickle
import tempfile
from pathlib import Path

import torch

from safeloader import DataLoader


def as_if_on_gpu(dump, *args):
    """Writes what `dump` writes for CUDA tensors: the bytes differ only in the device tag."""
    registry = torch.serialization._package_registry
    registry.insert(0, (0, lambda storage: "cuda:0", lambda storage, tag: None))
    try:
        return dump(*args)
    finally:
        del registry[0]


class Embeddings:
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        with open(self.files[i], "rb") as file:
            return pickle.load(file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{i}.pkl") for i in range(4)]
        for i, file in enumerate(files):
            file.write_bytes(as_if_on_gpu(pickle.dumps, torch.ones(3, requires_grad=True) * i))
        got = torch.cat(list(DataLoader(Embeddings(files), batch_size=2, num_workers=2)))
    assert got.device.type == "cpu" and got.tolist() == [[i] * 3 for i in range(4)], got
    print("OK")
