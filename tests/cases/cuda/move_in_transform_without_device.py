# expect-error: WorkerCudaError | device=
"""Must explain: a transform moves samples to CUDA, and the loader was given no device."""

import numpy as np
import torch

from safeloader import DataLoader


class ToGpu:
    def __call__(self, row):
        return torch.from_numpy(row).to("cuda")  # culprit


class Rows:
    def __init__(self, transform):
        self.rows, self.transform = np.arange(16.0).reshape(8, 2), transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.transform(self.rows[i])


if __name__ == "__main__":
    list(DataLoader(Rows(ToGpu()), batch_size=2, num_workers=2))
