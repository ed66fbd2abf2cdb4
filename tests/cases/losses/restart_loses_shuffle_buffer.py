"""Must give fork's undisturbed epoch, or stop as fork does: a worker dies while it reads a shuffled
Hugging Face stream. No sample may be lost."""

import os
import signal
import tempfile

import datasets
import torch

import safeloader


def die_once(marker):
    """Stand in for the out-of-memory killer."""
    if marker and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)


def rows():
    for n in range(3000):
        yield {"n": n}


class Collate:
    def __init__(self, marker):
        self.marker, self.batches = marker, 0

    def __call__(self, batch):
        self.batches += 1
        if self.batches == 20:
            die_once(self.marker)
        return [row["n"] for row in batch]


def epoch(loader_class, marker, **options):
    stream = datasets.IterableDataset.from_generator(rows).shuffle(seed=0)
    loader = loader_class(
        stream, batch_size=10, num_workers=1, collate_fn=Collate(marker), **options
    )
    return [n for batch in loader for n in batch]


if __name__ == "__main__":
    expected = epoch(torch.utils.data.DataLoader, None, multiprocessing_context="fork")
    with tempfile.TemporaryDirectory() as folder:
        try:
            got = epoch(safeloader.DataLoader, os.path.join(folder, "died"))
        except RuntimeError as error:  # torch's loader also stops at a death
            assert "exited unexpectedly" in str(error), error
        else:
            lost, twice = len(set(expected) - set(got)), len(got) - len(set(got))
            assert got == expected, (
                f"of {len(expected)} samples, {lost} are lost and {twice} repeated"
            )
    print("OK")
