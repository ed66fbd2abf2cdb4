"""Batches arrive as they were made, and stay so for as long as the caller holds them."""

import collections
import copyreg
import dataclasses
import enum
import gc

import numpy as np
import pytest
import torch
import toys
from loopback import Loopback
from torch.utils.data import default_collate

pytestmark = pytest.mark.usefixtures("memory")
BIG = 40_000  # elements that do not fit in a message

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    name: str


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def through(memory):
    """Sends a batch through the transport. A worker adds nothing to that."""
    link = Loopback()
    yield link.send
    link.inbox.abandon()


def ramp(count, dtype=torch.float32):
    return (torch.arange(count) % 7).to(dtype)


TENSORS = {
    "dense": lambda n: ramp(n).view(4, -1),
    "scalar": lambda n: torch.tensor(2.5),
    "empty": lambda n: torch.empty(0, n),
    "bool": lambda n: ramp(n, torch.bool),
    "uint16": lambda n: ramp(n, torch.uint16),
    "bfloat16": lambda n: ramp(n, torch.bfloat16),
    "float8": lambda n: ramp(n, torch.float8_e4m3fn),
    "transposed": lambda n: ramp(n).view(4, -1).t(),
    "channels_last": lambda n: ramp(n).view(2, 2, 2, -1).to(memory_format=torch.channels_last),
    "expanded": lambda n: ramp(n).expand(3, n),
    "leaf": lambda n: ramp(n).requires_grad_(),
    "parameter": lambda n: torch.nn.Parameter(ramp(n)),
    "subclass": lambda n: ramp(n).as_subclass(Tagged),
}


@pytest.mark.parametrize("count", [16, BIG])
@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_keeps_its_values_and_layout(through, name, count):
    got, expected = through(TENSORS[name](count)), TENSORS[name](count)
    for quality in (type, torch.Tensor.stride, torch.Tensor.tolist):
        assert quality(got) == quality(expected)
    assert (got.dtype, got.requires_grad) == (expected.dtype, expected.requires_grad)


@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors(through):
    def make():
        return (
            torch.eye(3).to_sparse(),
            torch.nested.nested_tensor([ramp(2), ramp(3)]),
            torch.quantize_per_tensor(ramp(4), 0.5, 1, torch.quint8),
            torch.empty(2, 3, device="meta"),
            torch.tensor([1 + 2j]).conj(),
            ramp(3).requires_grad_() * 2,
        )

    sparse, nested, quantized, meta, conjugate, computed = through(make())
    assert sparse.is_sparse and sparse.to_dense().equal(torch.eye(3))
    assert [part.tolist() for part in nested.unbind()] == [[0, 1], [0, 1, 2]]
    assert quantized.dequantize().tolist() == [0, 1, 2, 3]
    assert meta.is_meta and meta.shape == (2, 3)
    assert conjugate.tolist() == [1 - 2j]
    assert computed.tolist() == [0, 2, 4] and not computed.requires_grad


ARRAYS = {
    "dense": lambda n: np.arange(n, dtype=np.float32),
    "fortran": lambda n: np.asfortranarray(np.arange(n).reshape(4, -1)),
    "reversed": lambda n: np.arange(n)[::-2],
    "read-only": lambda n: np.broadcast_to(np.arange(n), (2, n)),
    "big-endian": lambda n: np.arange(n, dtype=">i4"),
    "text": lambda n: np.arange(n).astype(str),
    "dates": lambda n: np.arange(n).astype("datetime64[D]"),
    "records": lambda n: np.ones(n, [("a", "i1"), ("b", "f8")]),
    "objects": lambda n: np.array([None, "a", n], object),
    "scalar": lambda n: np.array(1.5),
    "empty": lambda n: np.zeros((0, n)),
}


@pytest.mark.parametrize("count", [16, BIG])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_as_a_writable_copy(through, name, count):
    got, expected = through(ARRAYS[name](count)), ARRAYS[name](count)
    assert toys.plain(got) == toys.plain(expected) and got.flags.writeable


@pytest.mark.parametrize("count", [16, BIG])
def test_views_stay_views_and_carry_only_their_own_bytes(through, count):
    def make():
        whole, other = ramp(count), ramp(10 * count)
        return whole, whole[1:], whole, other[:count], other[::10]

    whole, tail, again, part, sparse = through(make())
    whole[1] = 99
    assert tail[0] == 99 and again is whole
    assert part.equal(ramp(count)) and sparse.equal(ramp(10 * count)[::10])
    assert part.untyped_storage().nbytes() == sparse.untyped_storage().nbytes() == 4 * count


def test_any_object_can_be_a_batch(box):
    class Local(enum.Enum):
        A = 1

    def from_worker(make):
        box.fill(make, 1)
        (batch,) = toys.loader(box, batch_size=None, num_workers=1, collate_fn=toys.same)
        return batch

    def make(_):
        return Pair(Record(ramp(BIG), "x" * 200_000), {Local.A: [None, b"", {1}]}), Local

    pair, cls = from_worker(make)
    assert type(pair) is Pair and cls is Local and pair.right == {Local.A: [None, b"", {1}]}
    assert pair.left.image.equal(ramp(BIG)) and len(pair.left.name) == 200_000
    assert from_worker(lambda _: None) is None


SAMPLES = {
    "wider second": lambda i: ramp(BIG, torch.float64 if i else torch.float32),
    "channels_last": lambda i: ramp(BIG).view(2, 2, -1).permute(2, 0, 1),
    "scalars": lambda i: (i, float(i), i > 0, "a", np.float32(i), np.int16(i), torch.tensor(i)),
    "int then float": lambda i: 0.5 if i else 1,
    "arrays": lambda i: np.full((2, BIG), i, np.uint8),
    "strided arrays": lambda i: np.arange(24).reshape(4, 6).T[::2] + i,
    "mixed arrays": lambda i: np.ones(3, np.float32 if i else np.float64),
    "bfloat16": lambda i: ramp(BIG, torch.bfloat16) + i,
    "empty": lambda i: (torch.empty(0, 2), np.zeros((2, 0))),
    "subclass": lambda i: ramp(BIG).as_subclass(Tagged),
    "nested": lambda i: {"pair": Pair(ramp(3) + i, [ramp(2), ramp(4)])},
}


@pytest.mark.parametrize("name", SAMPLES)
def test_default_collate_gives_what_torchs_workers_give(box, name):
    box.fill(SAMPLES[name], 3)
    ours, torchs = (
        list(x(box, batch_size=3, num_workers=1)) for x in (toys.loader, toys.torch_loader)
    )
    assert toys.plain(ours) == toys.plain(torchs)


@pytest.mark.parametrize(
    "read",
    [lambda i: ramp(3, torch.float32 if i else torch.int64), lambda i: ramp(3).requires_grad_()],
)
def test_what_torchs_workers_cannot_collate_is_collated_as_in_process(box, read):
    (batch,) = toys.loader(box.fill(read, 2), batch_size=2, num_workers=1)
    assert toys.plain(batch) == toys.plain(default_collate([read(0), read(1)]))
    assert not batch.requires_grad


@pytest.mark.parametrize("shapes", [[(2, 3), (3, 2)], [(2, 3), (1, 3), (3, 3)], [(4,), (2, 2)]])
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_samples_of_unequal_shape_are_refused(box, zeros, shapes):
    box.fill(lambda i: zeros(shapes[i]), len(shapes))
    with pytest.raises(RuntimeError, match=r"equal size"):
        list(toys.loader(box, batch_size=len(shapes), num_workers=1))


def filled(index):
    return torch.full((BIG + 1000 * (index // 2 % 50),), index, dtype=torch.int32)


@pytest.mark.parametrize("collate", [default_collate, lambda samples: torch.stack(samples)])
@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[1, 5:], lambda x: x.numpy()[0], lambda x: x.untyped_storage()],
    ids=["tensor", "view", "alias", "storage"],
)
def test_whatever_is_kept_of_a_batch_is_never_overwritten(box, keep, collate):
    loader = toys.loader(box.fill(filled, 120), batch_size=2, collate_fn=collate)
    kept = {n: keep(batch) for n, batch in enumerate(loader) if n % 7 == 0}
    box.fill(lambda index: filled(index) + 1000, 120)
    assert sum(1 for _ in loader) == 60
    for n, part in kept.items():
        if isinstance(part, torch.UntypedStorage):
            part = torch.empty(0, dtype=torch.int32).set_(part)
        assert set(np.unique(np.asarray(part))) <= {2 * n, 2 * n + 1}


def test_slots_are_reused_and_spare_ones_given_back(box):
    loader = toys.loader(box.fill(lambda _: torch.ones(1 << 18), 400), num_workers=1)
    iterator = iter(loader)
    kept = [next(iterator) for _ in range(100)]
    assert loader.stats().shared_bytes > 100 << 20
    assert sum(batch.sum() for batch in kept) == 100 << 18
    del kept
    gc.collect()
    assert sum(1 for _ in iterator) == 300
    assert loader.stats().shared_bytes < 16 << 20


def test_keeping_labels_does_not_keep_images(box):
    loader = toys.loader(box.fill(lambda i: (torch.ones(1 << 18), i), 200), num_workers=1)
    assert [int(label) for label in [label for _, label in loader]] == list(range(200))
    assert loader.stats().shared_bytes < 16 << 20


def test_each_object_of_a_class_is_reduced_as_pickle_would(through, monkeypatch):
    records = [Record(ramp(BIG) + n, str(n)) for n in range(3)]
    arrived = through([*records, records[0]])
    assert [(int(x.image[0]), x.name) for x in arrived[:3]] == [(0, "0"), (1, "1"), (2, "2")]
    assert arrived[3] is arrived[0]
    monkeypatch.setitem(copyreg.dispatch_table, Record, lambda record: (str, (record.name,)))
    assert through(records) == ["0", "1", "2"]
