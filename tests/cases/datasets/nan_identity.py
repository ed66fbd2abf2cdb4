"""Must equal fork: `x is np.nan`, pandas' missing value in object columns, keeps its meaning."""

import numpy as np
import torch

import safeloader


class Captions(torch.utils.data.Dataset):
    def __init__(self):
        self.text = ["cat", np.nan, "dog", np.nan]  # df.caption.tolist()

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return "" if self.text[i] is np.nan else str(self.text[i])


if __name__ == "__main__":
    got = list(safeloader.DataLoader(Captions(), None, num_workers=1))
    assert got == ["cat", "", "dog", ""], got
    print("OK")
