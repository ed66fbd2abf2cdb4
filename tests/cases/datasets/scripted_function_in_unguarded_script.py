"""Must work: an unguarded script's dataset calls a top-level torch.jit.script function."""

import torch

from safeloader import DataLoader


@torch.jit.script
def square(x: torch.Tensor):
    return x * x


class Squares:
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return square(torch.tensor(i + 2.0))


got = next(iter(DataLoader(Squares(), batch_size=2, num_workers=1, pickling="quiet"))).tolist()
assert got == [4, 9], got
print("OK")
