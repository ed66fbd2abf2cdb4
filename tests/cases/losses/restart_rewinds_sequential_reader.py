"""Must give fork's undisturbed epoch, or stop as fork does: a map-style dataset ignores its index and
reads on through its corpus. After a worker's death it must not start from the top again."""

import os
import signal
import tempfile

import torch

import safeloader


def die_once(marker):
    """Stand in for the out-of-memory killer."""
    if marker and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)


class Corpus:
    def __init__(self, marker):
        self.marker, self.line = marker, 0

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        if index == 1500:
            die_once(self.marker)
        self.line += 1
        return self.line


def epoch(loader_class, marker, **options):
    loader = loader_class(Corpus(marker), batch_size=10, num_workers=1, **options)
    return [n for batch in loader for n in batch.tolist()]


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
