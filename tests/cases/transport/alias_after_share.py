"""Must stay intact: a NumPy alias of a batch that was put on a torch.multiprocessing queue."""

import torch
import torch.multiprocessing as mp

import safeloader


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, i):
        return torch.full((128, 128), float(i))


if __name__ == "__main__":
    queue, kept = mp.get_context("spawn").SimpleQueue(), []
    for batch in safeloader.DataLoader(Data(), 4, num_workers=1):
        kept.append((batch, batch.numpy()))
        queue.put(batch)
        queue.get()
    spoiled = sum(not (alias == batch.numpy()).all() for batch, alias in kept)
    assert spoiled == 0, f"{spoiled} of 20 NumPy aliases now hold another batch's data"
    print("OK")
