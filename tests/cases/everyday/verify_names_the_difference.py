"""Linux: verify=N leaves a right loader's batches as they are, and names the field in which a worker's sample differs."""

from pathlib import Path

import torch

from safeloader import DataLoader, PicklabilityError

ORIGIN = Path("/proc/self/cmdline")  # a fork has the command line of its parent


class Rows:
    def __init__(self, differs):
        self.differs = differs

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return {"noise": torch.rand(()), "origin": ORIGIN.read_text() if self.differs else ""}


def epoch(differs, **options):
    torch.manual_seed(0)
    return [
        batch["noise"].tolist()
        for batch in DataLoader(Rows(differs), 2, shuffle=True, num_workers=1, **options)
    ]


if __name__ == "__main__":
    assert epoch(False, verify=4) == epoch(False)
    try:
        epoch(True, verify=4)
    except PicklabilityError as error:
        assert "origin" in str(error), error
        print("OK")
