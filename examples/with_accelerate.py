"""accelerate with safeloader's own engine: shard the loader yourself, and do not prepare it.

accelerate launch examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DistributedSampler, TensorDataset

import safeloader


def sharded_loader(accelerator, dataset, **options):
    sampler = DistributedSampler(dataset, accelerator.num_processes, accelerator.process_index)
    loader = safeloader.DataLoader(dataset, sampler=sampler, device=accelerator.device, **options)
    accelerator.register_for_checkpointing(loader)
    return loader


def main():
    accelerator = Accelerator()
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = sharded_loader(accelerator, dataset, batch_size=8, num_workers=1)
    model = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for inputs, targets in loader:
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        accelerator.print(f"epoch {epoch} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
