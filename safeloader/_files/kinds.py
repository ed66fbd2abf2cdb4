"""Tells what a file is from its content."""

from __future__ import annotations

import os
import zipfile
from typing import BinaryIO, Literal

from safeloader._files.problems import Damaged, Foreign

Kind = Literal["zip", "pickle", "gzip", "bz2", "xz"]

_SIGNATURES: list[tuple[bytes, Kind]] = [
    (b"PK\x03\x04", "zip"),
    (b"\x1f\x8b\x08", "gzip"),
    (b"\xfd7zXZ\x00", "xz"),
    *((b"BZh%d1AY&SY" % level, "bz2") for level in range(1, 10)),
    *((bytes([0x80, protocol]), "pickle") for protocol in range(2, 6)),
]
_DOWNLOAD = "download the real file"
_OTHERS = [  # offset, signature, what it is, what to do
    (0, b"\x93NUMPY", "a NumPy .npy file", "open it with numpy.load"),
    (0, b"\x89HDF", "an HDF5 file", "open it with h5py"),
    (0, b"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
    (0, b"<!doctype html", "a web page", _DOWNLOAD),
    (0, b"<html", "a web page", _DOWNLOAD),
    (0, b"\x28\xb5\x2f\xfd", "compressed with Zstandard", "decompress it first"),
    (0, b"PK\x05\x06", "an empty zip archive", "check the path"),
    (5, b'\x00\x00\x00{"', "a safetensors file", "open it with safetensors.torch.load_file"),
    (257, b"ustar", "a tar archive", "unpack it first"),
]


def identify(stream: BinaryIO) -> Kind:
    """The kind of `stream`, which is left at its start."""
    head = stream.read(512)
    stream.seek(0)
    if not head:
        raise Damaged("it is empty")
    for offset, signature, kind, fix in _OTHERS:
        if head[offset:].lower().startswith(signature.lower()):
            raise Foreign(kind, fix)
    for signature, known in _SIGNATURES:
        if head.startswith(signature):
            return known
    if not any(head[:16]) or _nearly_known(head) or _ends_like_torch_file(stream):
        raise Damaged(f"it starts with {head[:8]!r}")
    raise Foreign(
        f"of an unknown kind (it starts with {head[:16]!r})",
        "check the path. If it is a pickle of protocol 0 or 1 that you trust, use pickle.load",
    )


def size_of(stream: BinaryIO) -> int:
    position = stream.tell()
    size = stream.seek(0, os.SEEK_END)
    stream.seek(position)
    return size


def _nearly_known(head: bytes) -> bool:
    """Whether it stops inside a signature, or has one wrong byte in a long one."""
    return any(
        signature.startswith(head)
        or 2 <= len(signature) - 1 == sum(a == b for a, b in zip(signature, head, strict=False))
        for signature, _ in _SIGNATURES
    )


def _ends_like_torch_file(stream: BinaryIO) -> bool:
    try:
        with zipfile.ZipFile(stream) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False
