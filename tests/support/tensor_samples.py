"""Tensors of every kind, and the ways of writing them to a file."""

import contextlib
import io
import pickle
import warnings

import torch


def tensors():
    """By name. No two hold the same values."""
    grid = torch.arange(48.0).view(6, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls some of these prototypes
        return {
            "dense": grid + 1,
            "scalar": torch.tensor(7),
            "empty": torch.empty(0, 3),
            "bool": grid > 20,
            "bfloat16": grid.bfloat16(),
            "uint16": grid.to(torch.uint16),
            "float8": grid.to(torch.float8_e4m3fn),
            "transposed": (grid + 2).t(),
            "channels_last": (grid + 3).view(1, 2, 4, 6).to(memory_format=torch.channels_last),
            "gaps": (grid + 4)[1::2, 2:5],
            "expanded": (grid + 5)[2].expand(3, 8),
            "conjugate": torch.complex(grid, grid + 6).conj(),
            "negative": torch.complex(grid, grid + 7).conj().imag,
            "coo": (grid + 8).to_sparse(),
            "csr": (grid + 9).to_sparse_csr(),
            "csc": (grid + 10).to_sparse_csc(),
            "nested": torch.nested.nested_tensor([grid[0] + 11, grid[1, :3]]),
            "quantized": torch.quantize_per_tensor(grid, 0.5, 3, torch.quint8)[2:4],
        }


def describe(tensor):
    """Equal for two tensors exactly when they are the same in all but their device and strides."""
    kind = type(tensor), tensor.dtype, tensor.layout
    tensor = tensor.detach().cpu()
    if tensor.is_nested:
        return kind, [row.tolist() for row in tensor.unbind()]
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return kind, tensor.shape, dense.resolve_conj().resolve_neg().tolist()


def torch_bytes(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


WRITERS = {
    "zip": torch_bytes,
    "zip-protocol5": lambda value: torch_bytes(value, pickle_protocol=5),
    "legacy": lambda value: torch_bytes(value, _use_new_zipfile_serialization=False),
    "legacy-protocol1": lambda value: torch_bytes(
        value, _use_new_zipfile_serialization=False, pickle_protocol=1
    ),
    **{f"pickle{n}": lambda value, n=n: pickle.dumps(value, n) for n in range(6)},
}


@contextlib.contextmanager
def as_if_on(location):
    """Tensors written in the block carry the tag of that device, which is all that differs."""
    registry = torch.serialization._package_registry
    registry.insert(0, (0, lambda storage: location, lambda storage, tag: None))
    try:
        yield
    finally:
        del registry[0]
