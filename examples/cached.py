"""Decode each JPEG once, for all the workers and ranks of a machine.

    python examples/cached.py
    torchrun --nproc-per-node 2 examples/cached.py

It prints how many images each rank had to decode in each epoch. After the first, that is none. With
`--unnamed`, each rank has a cache of its own, and goes on decoding the images that are new to it.
"""

import argparse
import io
import os

import numpy as np
import torch
from PIL import Image
from torch import distributed
from torch.utils.data import DistributedSampler

import safeloader


def make_jpeg(number):
    file = io.BytesIO()
    Image.new("RGB", (640, 480), (number, 0, 255 - number)).save(file, "JPEG")
    return file.getvalue()


class Photos:
    def __init__(self, cache):
        self.files = [make_jpeg(number) for number in range(64)]
        self.cache = cache

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        if index not in self.cache:
            image = Image.open(io.BytesIO(self.files[index]))
            self.cache[index] = np.array(image.resize((256, 256)))
        top, left = torch.randint(32, (2,)).tolist()  # random steps come after the cache
        return self.cache[index][top : top + 224, left : left + 224]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--unnamed", action="store_true")
    name = None if parser.parse_args().unnamed else "train"
    dataset = Photos(safeloader.SharedCache(name=name))

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        distributed.init_process_group("gloo")
    sampler = DistributedSampler(dataset, ranks, rank)
    loader = safeloader.DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for _images in loader:
            if ranks > 1:
                distributed.barrier()  # in place of a training step, which keeps ranks together
        line = f"rank {rank} epoch {epoch} decoded {loader.stats().cache_misses}\n"
        print(line, end="", flush=True)  # in one write, so that ranks do not mix their lines
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
