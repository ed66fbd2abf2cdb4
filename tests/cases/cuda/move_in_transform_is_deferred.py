"""Must work: with `device=` given, a transform's move to CUDA is left to the main process and named
once.
"""

import warnings

import numpy as np
import torch

from safeloader import DataLoader


class ToGpu:
    def __call__(self, row):
        return torch.from_numpy(row).to("cuda")


class Rows:
    def __init__(self, transform):
        self.rows, self.transform = np.arange(16, dtype="f4").reshape(8, 2), transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.transform(self.rows[i])


if __name__ == "__main__":
    place = f"move_in_transform_is_deferred.py:{ToGpu.__call__.__code__.co_firstlineno + 1}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = list(DataLoader(Rows(ToGpu()), batch_size=2, num_workers=2, device="auto"))
    best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    assert {batch.device.type for batch in batches} == {torch.device(best).type}
    assert [value for batch in batches for row in batch.cpu().tolist() for value in row] == list(
        range(16)
    )
    assert sum(place in str(warning.message) for warning in caught) == 1, caught
    print("OK")
