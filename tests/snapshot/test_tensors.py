"""Tensors and arrays keep their values, their layout and their ties on the way to a worker."""

import math
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import posix
from sending import Holder, check, in_worker

from safeloader import PicklabilityError
from safeloader._check.startup import Inspector
from safeloader._snapshot.pickling.pickler import pack
from safeloader._snapshot.pickling.store import PayloadCache
from safeloader._snapshot.pickling.unpacking import unpack

VIEWS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[1:, ::2],
    lambda x: x[0],
    lambda x: x[1, 1],
    lambda x: x[:0],
    lambda x: x[0].expand(3, -1),
    lambda x: x.view(torch.uint8),
    lambda x: x.view(torch.bfloat16).view(torch.int16),
    lambda x: torch.nn.Parameter(x, requires_grad=False),
]


def round_trip(value):
    stored = PayloadCache().store(pack(value))
    return unpack(stored.ref)


def layout(tensor):
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


@pytest.mark.slow
@given(st.lists(st.sampled_from(VIEWS), min_size=1, max_size=4), st.sampled_from([4, 400]))
def test_views_of_one_storage_stay_views(views, width):
    base = torch.arange(3 * width, dtype=torch.int32).view(3, width)
    sent = [view(base) for view in views]
    *got, storage = round_trip([*sent, base.untyped_storage()])
    assert [*map(layout, got)] == [*map(layout, sent)]
    assert all(map(torch.equal, got, sent))
    storage.fill_(0)
    assert not any(each.any() for each in got) and base.any()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("size", [4, 4000])
def test_a_tensor_and_its_array_stay_one(order, size):
    own, array = torch.ones(size), np.ones(size)
    pairs = [(own, own.numpy()[1:]), (torch.from_numpy(array), array[::-1])]
    for pair in pairs:
        tensor, array = round_trip(pair[::order])[::order]
        tensor.zero_()
        assert not array.any()


def test_tensors_that_are_more_than_their_memory():
    marked = torch.ones(2)
    marked.unit = "m"
    odd = [torch.tensor([1j]).conj(), torch.eye(2).to_sparse(), torch.empty(0, 3), marked]
    *got, trainable = round_trip([*odd, torch.ones(1, requires_grad=True)])
    assert [each.to_dense().tolist() for each in got] == [each.to_dense().tolist() for each in odd]
    assert got[-1].unit == "m" and trainable.requires_grad


def test_many_small_tensors_are_each_their_own(box):
    rows = [{"ids": torch.arange(n % 50 + 1) + n, "mask": np.full(3, n)} for n in range(3000)]

    def use(rows):
        rows[0]["ids"].resize_(5000).zero_()
        return [(row["ids"].tolist(), row["mask"].tolist()) for row in rows[1:]]

    assert in_worker(box, use, rows) == use(rows)


def test_a_small_shared_tensor_stays_shared(box):
    counts = torch.zeros(3).share_memory_()
    in_worker(box, lambda views: [view.add_(1).tolist() for view in views], [counts[1:], counts])
    assert counts.tolist() == [1, 2, 2]


def test_loaders_over_one_array_share_its_copy():
    array = np.arange(1 << 18)
    first, second = (PayloadCache().store(pack([array, n])) for n in range(2))
    assert first.blocks[1] is second.blocks[1] and first.blocks[0] is not second.blocks[0]
    array[-1] = -1
    third = PayloadCache().store(pack([array, 0]))
    assert [unpack(each.ref)[0][-1] for each in (first, third)] == [len(array) - 1, -1]


def test_nan_keeps_its_identity():
    column = np.array(["a", np.nan], object)
    own, other, fresh, column, table = round_trip(
        [np.nan, math.nan, float("nan"), column, {np.nan: 1}]
    )
    assert own is np.nan and other is math.nan and column[1] is np.nan and table[np.nan] == 1
    assert math.isnan(fresh) and fresh is not np.nan


class Counted:
    times = 0

    def __reduce__(self):
        Counted.times += 1
        return str, ()


def test_a_nan_costs_no_second_attempt():
    Counted.times = 0
    pack([np.nan, Counted()])
    assert Counted.times == 1


def test_building_a_loader_looks_at_the_first_records_only():
    dataset = Holder([[Counted() for _ in range(5000)], lambda: 0])
    Counted.times = 0
    _, (warning,) = check(dataset, copy_devices=False)
    assert "dataset.part[1]: a lambda" in warning and Counted.times < 5000


def test_building_a_loader_finds_a_new_kind_in_the_last_row():
    rows = [{"ids": torch.ones(1)} for _ in range(3000)] + [{"ids": (n for n in ())}]
    with pytest.raises(PicklabilityError, match=r"dataset\[3000\]\['ids'\]: a generator"):
        check(rows, copy_devices=False)


def test_the_first_epoch_looks_at_every_record():
    rows, inspector = [Holder(n) for n in range(3000)] + [Holder(n for n in ())], Inspector()
    assert check(rows, inspector=inspector, copy_devices=False)[1] == []
    for options in ({"inspector": inspector}, {"pickling": "strict", "copy_devices": False}):
        with pytest.raises(PicklabilityError, match=r"dataset\[3000\]\.part: a generator"):
            check(rows, **options)


def test_building_a_loader_counts_every_offender():
    _, (warning,) = check([Holder(lambda: 0) for _ in range(1500)], copy_devices=False)
    assert "dataset[0].part: a lambda" in warning and "And 1,499 more like it" in warning


@posix
@pytest.mark.parametrize("length", [50_000, 60_000])
def test_without_proc_a_memmap_of_a_replaced_file_keeps_its_values(tmp_path, monkeypatch, length):
    monkeypatch.setenv("SAFELOADER_MEMORY", "files")
    np.save(tmp_path / "old.npy", np.arange(50_000))
    np.save(tmp_path / "new.npy", -np.arange(length))
    mapped = np.load(tmp_path / "old.npy", mmap_mode="r")
    assert pack(mapped).arrays.spans == []
    (tmp_path / "new.npy").replace(tmp_path / "old.npy")
    assert np.array_equal(round_trip(mapped), np.arange(50_000))


def test_a_memmap_of_a_temporary_file_arrives():
    with tempfile.NamedTemporaryFile() as file:
        mapped = np.memmap(file, np.int64, "w+", shape=9)
        mapped[:] = range(9)
        assert round_trip(mapped).tolist() == [*range(9)]
