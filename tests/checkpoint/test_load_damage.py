"""A damaged file never gives wrong values where its format has a checksum."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import zlib

import numpy as np
import pytest
import torch
from tensor_samples import WRITERS, torch_bytes

from safeloader import CorruptFileError, load

SAVED = {"w": torch.arange(40.0), "b": torch.arange(6), "a": np.arange(5), "step": 12345}
CHECKSUMMED = {
    "zip": torch_bytes(SAVED),
    "gzip": gzip.compress(pickle.dumps(SAVED), mtime=0),
    "bz2": bz2.compress(WRITERS["legacy"](SAVED)),
    "zlib": zlib.compress(pickle.dumps(SAVED)),
    "xz": lzma.compress(torch_bytes(SAVED)),
}
EVERY_FILE = {**{name: write(SAVED) for name, write in WRITERS.items()}, **CHECKSUMMED}


def is_refused(data, trusted=False):
    """Otherwise the values must be right: a changed time stamp harms nothing."""
    try:
        loaded = load(io.BytesIO(data), trusted=trusted)
    except CorruptFileError:
        return True
    assert repr(loaded) == repr(SAVED)
    return False


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_a_change_to_any_byte(name):
    rng, data = random.Random(0), CHECKSUMMED[name]
    refused = sum(
        is_refused(data[:i] + bytes([data[i] ^ rng.randrange(1, 256)]) + data[i + 1 :])
        for i in range(2 if name == "zlib" else 0, len(data))  # its signature is too short to guess
    )
    assert refused > len(data) / 3


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_stretches_zeroed_lost_or_repeated(name):
    rng, data = random.Random(1), CHECKSUMMED[name]
    refused = 0
    for _ in range(100):
        start = rng.randrange(10, len(data))
        end = min(len(data), start + rng.randrange(1, 300))
        for middle in (bytes(end - start), b"", data[start:end] * 2):
            refused += is_refused(data[:start] + middle + data[end:], trusted=True)
    assert refused > 250


@pytest.mark.parametrize("name", EVERY_FILE)
@pytest.mark.parametrize("trusted", [False, True])
def test_truncation_is_caught_in_every_format(name, trusted):
    data = EVERY_FILE[name]
    first = 6 if name in ("pickle0", "pickle1") else 0  # these have no signature
    lengths = {*range(first, 30), *range(30, len(data), 11), *range(len(data) - 30, len(data))}
    assert [n for n in sorted(lengths) if not is_refused(data[:n], trusted)] == []


@pytest.mark.parametrize("name", EVERY_FILE)
def test_trailing_data(name):
    assert is_refused(EVERY_FILE[name] + b"and then some text")


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_a_file_object_that_decompresses_a_truncated_file(codec):
    data = io.BytesIO(codec.compress(torch_bytes(SAVED))[:-20])
    with codec.open(data) as file, pytest.raises(CorruptFileError):
        load(file)


def test_a_pickle_of_protocol_0_with_windows_line_ends():
    data = pickle.dumps({"label": "cat"}, 0).replace(b"\n", b"\r\n")
    with pytest.raises(CorruptFileError, match="line ends"):
        load(io.BytesIO(data))


def test_a_buffer_that_was_not_rewound():
    torch.save(SAVED, file := io.BytesIO())
    with pytest.raises(CorruptFileError, match=r"seek\(0\)"):
        load(file)


@pytest.mark.parametrize("content", [b"", bytes(4096), bytes(64) + CHECKSUMMED["zip"][64:]])
def test_the_error_names_the_file_and_the_line(content, tmp_path):
    path = tmp_path / "epoch3.pt"
    path.write_bytes(content)
    with pytest.raises(CorruptFileError, match=r"test_load_damage.py:\d+: .*epoch3.pt is damaged"):
        load(path)
    with open(path, "rb") as file, pytest.raises(CorruptFileError, match=r"epoch3\.pt"):
        load(file)


@pytest.mark.parametrize("position", [1000, 5 << 20, (9 << 20) - 1000])
def test_one_bit_of_a_large_tensor(position):
    saved = torch.arange(9 << 17)
    data = bytearray(torch_bytes(saved))
    assert load(io.BytesIO(data)).equal(saved)
    data[position] ^= 1
    with pytest.raises(CorruptFileError, match="CRC"):
        load(io.BytesIO(data))


def test_a_tensor_that_reaches_past_its_data():
    data = WRITERS["pickle3"](torch.ones(77))
    assert data.count(b"KM\x85") == 1
    with pytest.raises(CorruptFileError, match="past the end"):
        load(io.BytesIO(data.replace(b"KM\x85", b"K\xff\x85")))


def test_a_sparse_index_out_of_range():
    bad = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    with pytest.raises(CorruptFileError, match="sparse"):
        load(io.BytesIO(torch_bytes(bad)))
