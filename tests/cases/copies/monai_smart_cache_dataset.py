"""MONAI's SmartCacheDataset gives fork's batches. Its refill thread belongs to the library, and no sample reads it."""

import sys

import torch
from monai.data import SmartCacheDataset

import safeloader


def epochs(loader_class):
    dataset = SmartCacheDataset(
        list(range(8)),
        cache_num=4,
        replace_rate=0.5,
        shuffle=False,
        progress=False,
        transform=torch.tensor,
        num_init_workers=1,
        num_replace_workers=1,
    )
    dataset.start()
    loader = loader_class(dataset, batch_size=2, num_workers=1)
    seen = []
    for _ in range(2):
        seen.append([batch.tolist() for batch in loader])
        dataset.update_cache()
    dataset.shutdown()
    return seen


if __name__ == "__main__":
    seen = epochs(torch.utils.data.DataLoader if "torch" in sys.argv else safeloader.DataLoader)
    assert seen == [[[0, 1], [2, 3]], [[2, 3], [4, 5]]], seen
    print("OK")
