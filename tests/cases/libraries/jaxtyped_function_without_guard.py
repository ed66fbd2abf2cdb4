"""Must work: a script without a main guard checks its transform's shapes with jaxtyping and beartype."""

import torch
from beartype import beartype
from jaxtyping import Float, jaxtyped

from safeloader import DataLoader


@jaxtyped(typechecker=beartype)
def pool(x: Float[torch.Tensor, "... time"]) -> Float[torch.Tensor, "..."]:
    return x.mean(-1)


class Clips:
    def __init__(self, dtype):
        self.dtype = dtype

    def __len__(self):
        return 2

    def __getitem__(self, i):
        try:
            return pool(torch.full((2, 3), i, dtype=self.dtype)).sum().item()
        except TypeError:
            return -1.0


got = next(iter(DataLoader(Clips(torch.float32), batch_size=2, num_workers=1))).tolist()
assert got == [0, 2], got
got = next(iter(DataLoader(Clips(torch.int64), batch_size=2, num_workers=1))).tolist()
assert got == [-1, -1], f"the check does not run in workers: {got}"
print("OK")
