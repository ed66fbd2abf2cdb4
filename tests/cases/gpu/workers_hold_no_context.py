"""The three ways in which forum users put CUDA in a worker run, and no worker opens the GPU."""

import os
import pickle

import psutil
import torch

from safeloader import DataLoader


class Everything:
    def __init__(self):
        self.table = torch.arange(16).view(8, 2).cuda()
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def __len__(self):
        return 8

    def __getitem__(self, i):
        with open("features.pkl", "rb") as file:
            stored = pickle.load(file)
        return self.table[i], stored[i], torch.tensor(i).to(self.device)


if __name__ == "__main__":
    with open("features.pkl", "wb") as file:
        pickle.dump(torch.arange(8.0, device="cuda", requires_grad=True) * 1, file)
    loader = DataLoader(Everything(), batch_size=4, num_workers=2, device="cuda")
    batches = list(loader)
    assert all(part.is_cuda for batch in batches for part in batch)
    assert [part.flatten().tolist() for part in batches[1]] == [
        list(range(8, 16)),
        [4, 5, 6, 7],
        [4, 5, 6, 7],
    ]
    children = psutil.Process().children(recursive=True)
    assert len(children) >= 2
    for child in children:
        opened = [
            os.readlink(f"/proc/{child.pid}/fd/{n}") for n in os.listdir(f"/proc/{child.pid}/fd")
        ]
        assert not [path for path in opened if "nvidia" in path], opened
    print("OK")
