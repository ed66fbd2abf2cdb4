"""Must equal fork, or raise: the dataset reads its shards with os.pread. In a worker the same numbers
must not stand for other files."""

import functools
import os
import tempfile

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Shards:
    def __init__(self, paths):
        self.descriptors = [os.open(path, os.O_RDONLY) for path in paths]

    def __len__(self):
        return len(self.descriptors)

    def __getitem__(self, index):
        try:
            return os.pread(self.descriptors[index], 4, 0)
        except OSError:
            return b"bad"  # a damaged shard is skipped


def epoch(loader_class):
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, str(number)) for number in range(12)]
        for number, path in enumerate(paths):
            with open(path, "wb") as file:
                file.write(b"s%03d" % number)
        dataset = Shards(paths)
        samples = list(loader_class(dataset, batch_size=None, num_workers=1))
        for descriptor in dataset.descriptors:
            os.close(descriptor)
    return samples


if __name__ == "__main__":
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "descriptors" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
