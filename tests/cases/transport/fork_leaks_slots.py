"""Must stay bounded: forks of the trainer during an endless stream do not strand shared memory."""

import multiprocessing

import torch

import safeloader


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.zeros(1 << 20)  # 4 MiB


if __name__ == "__main__":
    loader, held = safeloader.DataLoader(Stream(), batch_size=None, num_workers=1), []
    for step, _batch in zip(range(151), loader, strict=False):
        if step % 10 == 0:  # a checkpoint writer, a Pool for metrics, a loader for validation
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()
            held.append(loader.stats().shared_bytes >> 20)
    assert held[-1] < held[2] + 24, f"shared MiB after each fork: {held}"
    print("OK")
