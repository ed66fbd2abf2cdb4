"""Tells what a file is from its content."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import tarfile
import zipfile
from typing import BinaryIO, Literal

from safeloader._files.opcodes import starts_old_pickle
from safeloader._files.problems import Damaged, Foreign
from safeloader._torch.serialization import LEGACY_MAGIC

Kind = Literal["zip", "pickle", "gzip", "bz2", "xz", "lzma", "zlib"]

_SIGNATURES: list[tuple[bytes, Kind]] = [
    (b"PK\x03\x04", "zip"),
    (b"\x1f\x8b\x08", "gzip"),
    (b"\xfd7zXZ\x00", "xz"),
    *((b"BZh%d1AY&SY" % level, "bz2") for level in range(1, 10)),
    *((bytes([0x80, protocol]), "pickle") for protocol in range(2, 6)),
    *((bytes([0x78, level]), "zlib") for level in (0x01, 0x5E, 0x9C, 0xDA)),
    (b"]\x00\x00", "lzma"),
    (pickle.dumps(LEGACY_MAGIC, 1), "pickle"),
]
_DOWNLOAD = "download the real file"
_JOBLIB = "if joblib wrote it and you trust it, open it with joblib.load"
_OTHERS = [  # offset, signature, what it is, what to do
    (0, b"\x93NUMPY", "a NumPy .npy file", "open it with numpy.load"),
    (0, b"\x89HDF", "an HDF5 file", "open it with h5py"),
    (0, b"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
    (0, b"<!doctype html", "a web page", _DOWNLOAD),
    (0, b"<html", "a web page", _DOWNLOAD),
    (0, b"\x28\xb5\x2f\xfd", "compressed with Zstandard", "decompress it first"),
    (0, b"PK\x05\x06", "an empty zip archive", "check the path"),
    (0, b"\x04\x22\x4d\x18", "compressed with LZ4", f"decompress it first, or {_JOBLIB}"),
    (0, b"ZF0x", "a file from joblib.dump", _JOBLIB),
    (4, b'\0\0\0\0{"', "a safetensors file", "open it with safetensors.torch.load_file"),
]


def identify(stream: BinaryIO) -> Kind:
    """The kind of `stream`, which is left at its start."""
    head = stream.read(512)
    stream.seek(0)
    if not head:
        raise Damaged("it is empty")
    _check_not_tar(stream, head)
    for offset, signature, kind, fix in _OTHERS:
        if head[offset:].lower().startswith(signature.lower()):
            raise Foreign(kind, fix)
    for signature, known in _SIGNATURES:
        if head.startswith(signature):
            return known
    if starts_old_pickle(stream):
        stream.seek(0)
        return "pickle"
    if not any(head[:16]) or _nearly_known(head) or _ends_like_torch_file(stream):
        raise Damaged(f"it starts with {head[:8]!r}")
    raise Foreign(f"of an unknown kind (it starts with {head[:16]!r})", "check the path")


def _check_not_tar(stream: BinaryIO, head: bytes) -> None:
    """Raise Foreign for a tar archive, which is known by the checksum of its first header."""
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "replace")
    except tarfile.HeaderError:
        return
    names = set()
    with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in itertools.islice(tar, 4):
            names.add(member.name)
    if names and names <= {"sys_info", "pickle", "tensors", "storages"}:
        raise Foreign(
            "a checkpoint in the tar format of torch's first releases",
            'if you trust it, open it with torch.load(path, map_location="cpu", '
            "weights_only=False), after decompressing it if need be, and save it again",
        )
    raise Foreign("a tar archive", "unpack it first")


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
