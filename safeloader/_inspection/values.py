"""Recognises the kinds of value that several packages treat specially."""

import random

import numpy as np
import torch

RANDOM_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether this tensor is a strided view of host memory, and nothing more."""
    if not tensor.is_cpu or tensor.requires_grad or tensor.layout is not torch.strided:
        return False
    lazy = tensor.is_conj() or tensor.is_neg()
    return not (lazy or tensor.is_nested or tensor.is_quantized or tensor.__dict__)
