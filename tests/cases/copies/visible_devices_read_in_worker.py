"""Must equal fork, or raise: a stream takes its share by the number of GPUs that the job was given. That
workers hide CUDA must not change the share."""

import functools
import os

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        gpus = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        return iter(range(int(os.environ["LOCAL_RANK"]), 8, gpus))


def epoch(loader_class):
    return list(loader_class(Stream(), batch_size=None, num_workers=1))


if __name__ == "__main__":
    os.environ.update(CUDA_VISIBLE_DEVICES="0,1", LOCAL_RANK="0")
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "CUDA_VISIBLE_DEVICES" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
