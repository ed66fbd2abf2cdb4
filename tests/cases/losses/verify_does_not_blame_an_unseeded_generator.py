"""A rare augmentation from an unseeded generator is not repeatable under fork either. verify= must
never raise for it."""

import warnings

import numpy as np

import safeloader


class Flipped:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return bool(np.random.default_rng().random() < 0.3)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for _ in range(40):
        list(safeloader.DataLoader(Flipped(), num_workers=1, verify=2, share_imports=True))
    print("OK")
