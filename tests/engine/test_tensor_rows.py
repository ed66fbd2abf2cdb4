"""A `TensorDataset`'s batches are made whole, and are still torch's in every respect."""

import functools

import numpy as np
import pytest
import torch
import toys
from torch.utils.data import Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


def numbers(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def table():
    return TensorDataset(numbers(12, 3), torch.arange(12))


def described(loader):
    """All that can be seen of each batch, or the class of its error."""
    return [
        type(batch)
        if isinstance(batch, Exception)
        else [type(batch), *((type(x), x.dtype, x.stride(), x.requires_grad) for x in batch)]
        + [x.tolist() for x in batch]
        for batch in toys.outcomes(loader)
    ]


def assert_as_torch(dataset, workers, **arguments):
    arguments = {"num_workers": workers, **(arguments or {"batch_size": 5})}
    expected = described(toys.torch_loader(dataset, **arguments))
    assert described(toys.loader(dataset, **arguments)) == expected


def stackings(dataset, **arguments):
    """The number of times that an epoch calls `torch.stack`."""
    with torch.autograd.profiler.profile() as profile:
        list(toys.loader(dataset, batch_size=6, num_workers=0, **arguments))
    return sum(x.name == "aten::stack" for x in profile.function_events)


SUBSETS = {
    "list": [7, 3, 3, 0, 11, 2],
    "range": range(10, 0, -1),
    "array": np.array([7, 3, 3, 0, 11, 2]),
    "tensor": torch.tensor([7, 3, 3, 0, 11, 2], dtype=torch.int32),
    "NumPy scalars": [*np.arange(8)],
}
ODD_SUBSETS = {
    "negative": [0, -1, -12, 3],
    "out of range": [0, 1, 2, 3, 4, 12],
    "booleans": [True, False, 1],
    "bytes": torch.tensor([1, 1, 0], dtype=torch.uint8),
    "rows of indices": np.array([[0, 1], [2, 3]]),
    "dict": {0: 5, 1: 4},
}


@pytest.mark.parametrize("indices", [None, *SUBSETS.values()], ids=["whole", *SUBSETS])
def test_no_rows_are_stacked(indices):
    dataset = table() if indices is None else Subset(Subset(table(), indices), [4, 0, 1])
    assert stackings(dataset, shuffle=True) == 0
    assert stackings(dataset, collate_fn=lambda samples: default_collate(samples)) > 0


@pytest.mark.slow
@with_and_without_workers
def test_layouts_and_dtypes(workers):
    images, videos = numbers(12, 4, 5, 3), numbers(12, 2, 4, 5, 3)
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.complex64]
    if toys.HAS_FORK or not workers:  # torch's spawned workers fail to unpickle this one
        dtypes.append(torch.uint16)
    plain = [
        *(numbers(12), numbers(3, 12).T, numbers(24, 6)[::2, 1:4], numbers(1, 3).expand(12, 3)),
        *(images, images.permute(0, 3, 1, 2), videos, numbers(12, 1, 1, 3).permute(0, 3, 1, 2)),
        numbers(12, 3000),  # a batch of these lies in shared memory
    ]
    others = [numbers(12, 2).to(dtype) for dtype in dtypes]
    others += videos.permute(0, 1, 4, 2, 3), numbers(12, 0)
    for tensors in (plain, *([each] for each in others)):
        assert_as_torch(TensorDataset(*tensors), workers)


@with_and_without_workers
def test_subsets_and_samplers(workers):
    for indices in (SUBSETS | ODD_SUBSETS).values():
        assert_as_torch(Subset(table(), indices), workers)
    batches = [[0, 12], [], [-1, 2], [1 << 70], [1.0], (3, 4), torch.tensor([5, 6]), [slice(2)]]
    for dataset in (table(), Subset(table(), np.arange(12))):
        assert_as_torch(dataset, workers, batch_sampler=batches)
    assert_as_torch(table(), workers, batch_size=None)


@with_and_without_workers
def test_an_error_names_its_sample_and_can_be_skipped(workers):
    dataset = Subset(table(), [0, 40, 2])
    with pytest.raises(IndexError, match="index 40 is out of bounds"):
        list(toys.loader(dataset, batch_size=3, num_workers=workers))
    loader = toys.loader(dataset, batch_size=3, num_workers=workers, max_skipped=1)
    with pytest.warns(UserWarning, match="Skipped the sample at index 1"):
        assert [labels.tolist() for _, labels in loader] == [[0, 2]]


@with_and_without_workers
def test_a_batch_is_a_copy_and_is_counted(workers):
    dataset = table()
    loader = toys.loader(dataset, batch_size=12, num_workers=workers)
    for rows, _ in loader:
        rows.zero_()
    assert dataset.tensors[0].equal(numbers(12, 3)) and loader.stats().samples == 12


def test_gradients_reach_the_dataset():
    weights = numbers(12, 3).requires_grad_()
    for (rows,) in toys.loader(TensorDataset(weights), batch_size=5, num_workers=0):
        rows.sum().backward()
    assert weights.grad.equal(torch.ones(12, 3))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * x for x in super().__getitem__(index))


class Image(torch.Tensor):
    pass


@with_and_without_workers
def test_subclasses(workers):
    assert_as_torch(Doubled(numbers(12)), workers)
    assert_as_torch(TensorDataset(numbers(12, 2).as_subclass(Image)), 0)


@with_and_without_workers
@pytest.mark.skipif(not toys.HAS_FORK, reason="spawn's workers lack the patches")
@pytest.mark.parametrize("patch", ["__getitem__", "__getitems__", "tensors", "tuples"])
def test_patches(workers, patch, monkeypatch):
    read = TensorDataset.__getitem__
    if patch == "__getitem__":
        patched = functools.wraps(read)(lambda self, index: read(self, 0))
        monkeypatch.setattr(TensorDataset, patch, patched)
    elif patch == "__getitems__":
        monkeypatch.setattr(TensorDataset, patch, lambda self, _: [read(self, 1)], raising=False)
    else:
        kind = torch.Tensor if patch == "tensors" else tuple
        monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: batch[0])
    assert_as_torch(Subset(table(), range(12)), workers)


def test_changes_in_mid_epoch_count_with_no_workers():
    dataset, seen = TensorDataset(torch.zeros(4)), []
    for (rows,) in toys.loader(dataset, batch_size=2, num_workers=0):
        seen.append(rows.tolist())
        dataset.tensors = (torch.ones(4),)
    assert seen == [[0, 0], [1, 1]]
