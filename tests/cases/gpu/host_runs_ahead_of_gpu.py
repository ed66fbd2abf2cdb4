"""With a slow GPU step and no synchronising, every batch is right and memory stays bounded."""

import torch

from safeloader import DataLoader


class Rows:
    def __len__(self):
        return 600

    def __getitem__(self, i):
        return torch.full((4 << 20,), i, dtype=torch.int32)  # 16 MiB


if __name__ == "__main__":
    sums = torch.zeros(600, dtype=torch.int64, device="cuda")
    for n, batch in enumerate(DataLoader(Rows(), batch_size=None, num_workers=4, device="cuda")):
        torch.cuda._sleep(40_000_000)  # about 20 ms
        sums[n] = batch.sum()
    assert sums.tolist() == [i * (4 << 20) for i in range(600)]
    held = torch.cuda.max_memory_reserved() / (16 << 20)
    print(f"device memory reserved: {held:.0f} batches")
    assert held <= 12, f"{held:.0f} batches' worth of device memory was reserved"
    print("OK")
