"""Capturing a CUDA graph in the training loop works while batches are arriving from workers."""

import time

import torch

import safeloader


class Slow:
    def __len__(self):
        return 16

    def __getitem__(self, i):
        time.sleep(0.5)
        return torch.full((20_000 << (i // 2),), float(i))


if __name__ == "__main__":
    x = torch.zeros(1000, device="cuda")
    x * 2 + 1
    loader = safeloader.DataLoader(Slow(), batch_size=None, num_workers=2, device="cuda")
    for n, batch in enumerate(loader):
        assert batch.eq(n).all(), n
        if n % 4 == 0:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = x * 2
                time.sleep(0.7)  # a real model takes this long to capture
                y = y + 1
            graph.replay()
            assert y.eq(1).all()
    print("OK")
