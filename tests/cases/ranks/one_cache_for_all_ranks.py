"""Linux: under torchrun, a named SharedCache is one cache for a machine's ranks, so each sample is decoded once. An unnamed cache stays its rank's own."""

import subprocess
import sys
from pathlib import Path

TRAIN = """
import numpy as np, torch, torch.distributed as dist
from safeloader import DataLoader, SharedCache

class Photos:
    def __init__(self, cache):
        self.cache = cache

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if missed := index not in self.cache:
            self.cache[index] = np.full((64, 64), index)
        assert self.cache[index][0, 0] == index
        return missed

def misses(dataset):
    sampler, counts = torch.utils.data.DistributedSampler(dataset), []
    loader = DataLoader(dataset, 4, sampler=sampler, num_workers=1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        count = sum(batch.sum() for batch in loader)
        dist.all_reduce(count)
        counts.append(int(count))
    return counts

if __name__ == "__main__":
    early = Photos(SharedCache(name="train"))  # before there is a process group
    dist.init_process_group("gloo")
    assert misses(early) == [64, 0] and len(early.cache) == 64
    assert misses(Photos(SharedCache(name="validation"))) == [64, 0]
    assert misses(Photos(SharedCache()))[1] > 0
    dist.destroy_process_group()
"""

if __name__ == "__main__":
    Path("train.py").write_text(TRAIN)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    for _ in range(2):  # a second job begins with an empty cache
        done = subprocess.run([*launch, "train.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    print("OK")
