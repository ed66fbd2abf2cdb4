"""Choosing a device, finding the tensors of a batch, and copying on threads. No GPU is needed."""

import threading
import types

import numpy as np
import pytest
import torch
from batch_shapes import SHAPES, Image, MovesInPlace
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from safeloader import SafeLoaderWarning
from safeloader._device import Transfer, choice, pinning, resolve_device
from safeloader._device.pinning import run_on_threads

META = torch.device("meta")


def move(batch):
    return Transfer(META, False).deliver(0, batch)


def test_devices_that_are_there():
    assert resolve_device(None) is None
    assert resolve_device("cpu") == resolve_device(torch.device("cpu")) == torch.device("cpu")
    assert resolve_device("meta") == META
    best = resolve_device("auto")
    assert best.index is None and (best.type != "cpu") == torch.accelerator.is_available()


@pytest.mark.parametrize(
    ("device", "error"),
    [
        ("gpu", ValueError),
        ("cuda:-1", ValueError),
        (True, TypeError),
        (["cuda"], TypeError),
        ("cuda:99", RuntimeError),
        ("xla", RuntimeError),
        ("hip", RuntimeError),
    ],
)
def test_devices_that_are_not(device, error):
    with pytest.raises(error, match=r'test_device.py:\d+: device=.*Fix: .*"auto"'):
        resolve_device(device)


@pytest.mark.parametrize(("put", "get"), SHAPES.values(), ids=SHAPES)
def test_tensors_move_wherever_they_sit(put, get):
    batch = put(torch.arange(4))
    moved = move(batch)
    assert type(moved) is type(batch) and get(moved).is_meta
    assert get(batch).tolist() == [0, 1, 2, 3]


def test_an_object_decides_what_it_keeps_on_the_host():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    own, packed = move([MovesInPlace(torch.ones(1)), packed])
    assert own.lengths.is_cpu and packed.batch_sizes.is_cpu and packed.sorted_indices.is_meta


def test_what_holds_no_tensor_is_left_alone():
    class Quantity:
        def to(self, unit):
            raise ValueError(f"{unit} is not a unit")

    values = [Quantity(), np.ones(2), "text", range(3), (1, 2), threading.Lock(), torch, Image]
    assert all(a is b for a, b in zip(move(values), values, strict=True))


def test_repeats_and_cycles_are_kept():
    node = types.SimpleNamespace(x=torch.ones(1))
    node.children = [types.SimpleNamespace(parent=node, x=node.x)]
    moved = move(node)
    assert moved.x.is_meta and moved.children[0].x is moved.x and moved.children[0].parent is moved


def test_an_attribute_that_is_never_pickled_is_kept():
    class Guarded:
        def __getstate__(self):
            return {"x": self.x}

    batch = Guarded()
    batch.x, batch.lock = torch.ones(1), threading.Lock()
    assert move(batch).lock is batch.lock


class NoDoubles(TorchFunctionMode):
    """Makes the meta device refuse double precision, as MPS does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        double = getattr(result, "dtype", None) in (torch.float64, torch.complex128)
        if double and result.is_meta:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


@pytest.fixture
def no_doubles():
    choice._needs_single.cache_clear()
    with NoDoubles():
        yield
    choice._needs_single.cache_clear()


def test_double_precision_is_cast_with_one_warning_where_it_is_refused(no_doubles):
    doubles = default_collate([0.5, 1.5])
    batch = [doubles, MovesInPlace(doubles), doubles.as_subclass(Image), torch.arange(2)]
    with pytest.warns(SafeLoaderWarning, match="meta device has no torch.float64.*Fix") as caught:
        plain, own, image, integers = [move(batch) for _ in range(3)][-1]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert plain.is_meta and plain.dtype == own.x.dtype == image.dtype == torch.float32
    assert (doubles.dtype, integers.dtype) == (torch.float64, torch.int64)
    with pytest.warns(SafeLoaderWarning, match="complex128"):
        assert move(torch.ones(1, dtype=torch.complex128)).dtype == torch.complex64


@pytest.mark.filterwarnings("error")
def test_an_object_that_casts_by_itself_gets_no_warning(no_doubles):
    class Halving(MovesInPlace):
        def to(self, device):
            self.x = self.x.to(device, torch.float16)

    assert move(Halving(torch.ones(1, dtype=torch.float64))).x.dtype == torch.float16


@pytest.mark.filterwarnings("error")
def test_double_precision_stays_where_it_is_taken():
    assert move(torch.ones(1, dtype=torch.float64)).dtype == torch.float64


def test_a_device_without_streams_gets_plain_copies():
    transfer = Transfer(META, False)
    assert transfer.deliver(0, torch.ones(1), [(1, torch.ones(1))]).is_meta
    assert (transfer.route, transfer.reason) == ("plain", "the meta device has no streams")


@pytest.mark.parametrize(("size", "threads"), [(5, 0), ((12 << 20) + 1, 3), ((40 << 20) + 3, 8)])
def test_a_large_copy_is_shared_among_threads(monkeypatch, size, threads):
    def counting(calls):
        seen.extend(calls)
        run_on_threads(seen)

    seen = []
    monkeypatch.setattr(pinning, "run_on_threads", counting)
    monkeypatch.setattr(pinning, "_usable_cpus", lambda: 64)
    source, target = np.resize(np.arange(1, 252, dtype="u1"), size + 1), np.zeros(size + 1, "u1")
    pinning.copy_bytes(torch.from_numpy(target[:-1]), torch.from_numpy(source[:-1]))
    assert np.array_equal(target[:-1], source[:-1]) and target[-1] == 0 and len(seen) == threads


def test_an_error_on_a_thread_reaches_the_caller_once_all_have_ended():
    ran = []
    with pytest.raises(ZeroDivisionError):
        run_on_threads([lambda: 1 / 0, lambda: ran.append(threading.get_ident())])
    assert len(ran) == 1 and ran[0] != threading.get_ident()


def test_the_caller_makes_the_calls_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    ran = []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    run_on_threads([lambda: ran.append(1), lambda: ran.append(2)])
    assert ran == [1, 2]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is something to pin for")
def test_pinning_without_an_accelerator_changes_nothing():
    batch = [torch.ones(1)]
    assert Transfer(None, True).deliver(0, batch) is batch
