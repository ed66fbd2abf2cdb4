"""With share_imports=True, batches are torch's, workers inherit nothing from the trainer, and each costs little."""

import os
import subprocess
import sys
import time
import warnings

import psutil
import torch

from safeloader import DataLoader


def real_variable(name):
    """A variable as compiled code reads it, and not as `os.environ` shows it."""
    return subprocess.getoutput(f"echo ${name}")


class Rows:
    def __len__(self):
        return 24

    def __getitem__(self, i):
        return (
            i + torch.rand(()),
            os.getpid(),
            os.getppid(),
            real_variable("CUDA_VISIBLE_DEVICES"),
        )


def epoch(cls, workers, **options):
    torch.manual_seed(0)
    return list(cls(Rows(), 2, shuffle=True, num_workers=workers, **options))


def private_mib(pid):
    return psutil.Process(pid).memory_full_info().uss / 2**20


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    began = time.perf_counter()
    epoch(DataLoader, 1, share_imports=True)
    first, began = time.perf_counter() - began, time.perf_counter()
    got = epoch(DataLoader, 6, share_imports=True)
    more = time.perf_counter() - began
    if sys.platform == "linux":
        expected = epoch(torch.utils.data.DataLoader, 6, multiprocessing_context="fork")
        assert [batch[0].tolist() for batch in got] == [batch[0].tolist() for batch in expected]
        workers, parents = ({int(batch[n][0]) for batch in got} for n in (1, 2))
        assert len(workers) == 6 and len(parents) == 1 and os.getpid() not in parents, (
            workers,
            parents,
        )
        assert all(batch[3][0] == "-1" for batch in got), "CUDA is not hidden"
        assert max(map(private_mib, workers)) < 40, [round(private_mib(pid)) for pid in workers]
        assert more < first / 2, f"five more workers took {more:.1f} s, and the first {first:.1f} s"
    print("OK")
