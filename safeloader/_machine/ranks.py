"""Says which rank of a distributed job this process belongs to, and how many share its machine."""

from __future__ import annotations

import os
import re

import torch

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SLURM_RANKS = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")


def current_rank() -> int | None:
    """This process's rank, or None if it has joined no process group.

    In a forked worker, and in safeloader's workers, the result is the trainer's rank.
    """
    group = torch.distributed
    return group.get_rank() if group.is_available() and group.is_initialized() else None


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the number of ranks. A process with no group is rank 0 of 1."""
    rank = current_rank()
    return (0, 1) if rank is None else (rank, torch.distributed.get_world_size())


def local_ranks() -> int:
    """How many ranks of this job run on this machine, as far as its launcher has said."""
    for name in (*_LOCAL_RANKS, *_SLURM_RANKS):
        if count := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(count[0])
    # Lightning and torch.multiprocessing.spawn give only the total, which may span machines.
    # A machine seldom has more than eight GPUs, so at most eight ranks are taken to be here.
    world = os.environ.get("WORLD_SIZE", "")
    return min(8, max(1, int(world) if world.isdigit() else rank_and_world_size()[1]))
