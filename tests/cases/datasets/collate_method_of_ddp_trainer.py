"""Must work: collate_fn is a method that reads only self.pad. The DDP model beside it stays in
the trainer, and a method that does read it gets the model inside."""

import torch
import torch.distributed as dist

from safeloader import DataLoader


class Trainer:
    def __init__(self):
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 2000))
        self.pad = 7

    def collate(self, rows):
        return [*rows, self.pad]

    def label(self, rows):
        return self.model(torch.ones(2000)).detach()


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
    trainer, rows = Trainer(), [1, 2]
    loader = DataLoader(rows, batch_size=2, num_workers=1, collate_fn=trainer.collate)
    assert list(loader) == [[1, 2, 7]]
    assert loader.stats().shared_bytes < 1 << 20, "the model was sent"
    (labels,) = DataLoader(rows, batch_size=2, num_workers=1, collate_fn=trainer.label)
    assert torch.allclose(labels, trainer.model.module(torch.ones(2000)), atol=1e-4)
    print("OK")
