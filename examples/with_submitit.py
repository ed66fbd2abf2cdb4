"""Submit a job of two ranks with submitit. The job switches torch's loaders to safeloader.

    python examples/with_submitit.py --cluster slurm

With `--cluster local`, the ranks run on this machine. Logs go to the folder `logs`.
"""

import argparse
import os

import submitit
import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

import safeloader


class Squares:
    def __init__(self):
        self.cache = safeloader.SharedCache(name="squares")

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = torch.tensor(index**2)
        return self.cache[index]


def train():
    """Runs in each rank. Returns the sum of all samples and this rank's misses, for each epoch."""
    installation = safeloader.install()  # here, since the job does not run this file's top level
    submitit.helpers.TorchDistributedEnvironment().export()
    if submitit.JobEnvironment().num_nodes == 1:
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    distributed.init_process_group("gloo")
    dataset, results = Squares(), []
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        total = sum(batch.sum() for batch in loader)
        distributed.all_reduce(total)
        results.append((int(total), installation.stats(loader).cache_misses))
    distributed.destroy_process_group()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cluster", choices=["slurm", "local"], required=True)
    executor = submitit.AutoExecutor("logs", cluster=parser.parse_args().cluster)
    executor.update_parameters(tasks_per_node=2, cpus_per_task=2, timeout_min=10)
    print(executor.submit(train).results())


if __name__ == "__main__":
    main()
