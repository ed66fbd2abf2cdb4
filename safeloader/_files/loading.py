"""`safeloader.load`."""

from __future__ import annotations

import contextlib
import os
from typing import IO, Any

import torch

from safeloader._device.choice import resolve_device
from safeloader._files import streams
from safeloader._files.formats import Reader
from safeloader._files.kinds import identify
from safeloader._files.problems import Foreign, Problem
from safeloader._inspect.places import user_frame

_MAX_LAYERS = 4  # an archive can be made to unpack to itself


def load(
    file: str | os.PathLike[str] | IO[bytes],
    *,
    device: str | int | torch.device = "cpu",
    trusted: bool = False,
) -> Any:
    """Load what `pickle.dump` or `torch.save` wrote, verifying the checksums that it has.

    Args:
        file: A path, or a binary file object, which is read from its position to its end.
            It may be compressed with gzip, bz2, xz, lzma or zlib.
        device: Where the tensors go, whichever device they were saved from. "auto" is the
            current accelerator, else the CPU.
        trusted: Build any object, which lets the file run code. Otherwise only tensors, NumPy
            arrays, plain containers, paths, dates, `argparse.Namespace` and what is registered
            with `torch.serialization.safe_globals` are built, nested at most 2,000 deep.

    Raises:
        CorruptFileError: The file is damaged, truncated or empty.
        pickle.UnpicklingError: It holds an object that needs `trusted=True`.
        ValueError: It is another kind of file, or holds several pickles.

    Example:
        >>> state = safeloader.load("run.pt")
        >>> model.load_state_dict(state["model"])
    """
    target = resolve_device(device) or torch.device("cpu")
    try:
        return _load(file, target, trusted)
    except Problem as problem:
        frame = user_frame()
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}: " if frame else ""
        raise problem.public(f"{place}{_name(file)} {problem}") from problem.__cause__


def _load(file: object, device: torch.device, trusted: bool) -> Any:
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(streams.opened(file))
        checksummed = False
        for _ in range(_MAX_LAYERS):
            kind = identify(stream)
            if kind in ("zip", "pickle"):
                return Reader(device, trusted, checksummed).read(stream, kind == "zip")
            stream = stack.enter_context(streams.decompressed(stream, kind))
            checksummed = checksummed or kind != "lzma"
    raise Foreign("compressed many times over", "decompress it first")


def _name(file: object) -> str:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    if isinstance(name, str | bytes | os.PathLike) and name:
        return os.fsdecode(name)
    return f"the {type(file).__name__} object"
