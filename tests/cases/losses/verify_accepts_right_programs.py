"""Linux: verify= says Verified for a dataset that uses its worker's seed under a sampler that uses
`random`, and leaves the sampler, the generators and the file's position as they would be without
it."""

import random

import torch

import safeloader


class Noisy:
    def __init__(self):
        self.file = open(__file__, "rb", buffering=0)

    def __getitem__(self, index):
        return (
            index,
            torch.utils.data.get_worker_info().seed % 1000,
            random.random(),
            self.file.read(1),
        )


class Shuffled:
    starts = 0

    def __iter__(self):
        self.starts += 1
        return iter(random.sample(range(8), 8))


def run(verify):
    random.seed(0), torch.manual_seed(0)
    dataset, sampler = Noisy(), Shuffled()
    loader = safeloader.DataLoader(dataset, None, sampler=sampler, num_workers=1, verify=verify)
    batches = list(loader)
    assert ("Verified" in str(loader.stats())) == bool(verify), loader.stats()
    return batches, sampler.starts, dataset.file.tell(), random.random(), torch.rand(()).item()


if __name__ == "__main__":
    assert run(4) == run(0)
    print("OK")
