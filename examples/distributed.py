"""Data-parallel training, with a checkpoint from which a run resumes in the middle of an epoch.

    torchrun --nproc-per-node 2 examples/distributed.py --checkpoint run.pt

It uses a GPU for each rank if there are any, else the CPU. Stop it, and run it again to resume.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.utils.data import DistributedSampler, TensorDataset

import safeloader


def make_dataset(size):
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True), torch.arange(size))


def train(dataset, device, epochs, checkpoint):
    """Yields (epoch, sample numbers, loss) after each step."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    sampler = DistributedSampler(dataset)
    loader = safeloader.DataLoader(
        dataset, batch_size=8, sampler=sampler, num_workers=1, device=device, max_restarts=3
    )

    steps = 0
    if checkpoint and os.path.exists(checkpoint):
        saved = safeloader.load(checkpoint)  # rank 0 wrote it, and every rank reads it
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        steps = saved["steps"]

    for epoch in range(steps // len(loader), epochs):
        sampler.set_epoch(epoch)
        for inputs, targets, numbers in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
            if checkpoint and distributed.get_rank() == 0:  # a real run would save less often
                state = {"steps": steps, "model": model.state_dict(), "loader": loader.state_dict()}
                safeloader.save(state, checkpoint)
            yield epoch, numbers.tolist(), loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for epoch, numbers, loss in train(make_dataset(64), device, options.epochs, options.checkpoint):
        line = f"rank {distributed.get_rank()} epoch {epoch} loss {loss:.4f} samples {numbers}\n"
        print(line, end="", flush=True)  # in one write, so that ranks do not mix their lines
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
