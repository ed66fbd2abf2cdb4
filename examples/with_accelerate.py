"""accelerate, with one line that puts every loader on safeloader's engine.

    accelerate launch examples/with_accelerate.py

Without that line, `safeloader run accelerate launch ...` does the same.
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import safeloader


def main():
    installation = safeloader.install()

    accelerator = Accelerator()
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=1)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(3):
        for inputs, targets in loader:
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        accelerator.print(f"epoch {epoch} loss {loss.item():.4f}")
    accelerator.print(installation.stats(loader))


if __name__ == "__main__":
    main()
