"""The GPU copies straight from registered slots, and breaking any of the rules for that shows."""

import ctypes
import gc
import random
import sys
import threading

import numpy as np
import pytest
import torch
from batch_shapes import SHAPES, Image, MovesAndPins, MovesInPlace
from cudasim import SIMULATED, calls, events, logged, needs_gpu, needs_simulator
from loopback import Loopback
from tensor_samples import describe
from test_cuda_transfer import CUDA, assert_overlapped, through

from safeloader._device import Transfer, direct, release_unused
from safeloader._transport import memory

pytestmark = [pytest.mark.cuda, needs_gpu, pytest.mark.filterwarnings("ignore:.*(beta|prototype)")]
BIG = 20_000


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setenv("CUDASIM_SLOW", "1")
    link = Loopback()
    yield link
    link.inbox.abandon()
    gc.collect(1)
    release_unused()


def total(lines, name):
    return sum(int(line.split()[1]) for line in events(lines, name))


def wrong_batches(link, sizes, ahead=3, put=lambda x: x, get=lambda x: x):
    """Sends a batch of each size, and counts those whose two ends reach the step changed."""
    seen = torch.empty(len(sizes), 2, 4, dtype=torch.int32, device="cuda")
    made = (put(torch.full((size,), n, dtype=torch.int32)) for n, size in enumerate(sizes))
    for n, batch in enumerate(through(map(link.send, made), ahead)):
        seen[n, 0].copy_(get(batch)[:4])
        seen[n, 1].copy_(get(batch)[-4:])
    return int((seen.cpu().flatten(1) != torch.arange(len(sizes))[:, None]).any(1).sum())


def changing_sizes(count=600):
    draw = random.Random(0)
    return [int(2 ** draw.uniform(13, 20)) for _ in range(count)]


@pytest.mark.parametrize(("ahead", "most_staged"), [(0, 0), (3, 200)])
def test_batches_of_changing_size_go_directly_within_the_budget(link, staged, ahead, most_staged):
    with logged() as lines:
        assert wrong_batches(link, changing_sizes(), ahead) == 0
        release_unused()
    assert_overlapped(lines)
    assert len(staged) <= most_staged and SIMULATED <= len(events(lines, "register")) <= 12
    assert total(lines, "unregister") == total(lines, "register") <= 32 << 20


@needs_simulator
def test_a_refusal_is_met_once_and_leaves_no_error(link, monkeypatch):
    monkeypatch.setenv("CUDASIM_REFUSE_REGISTER", "1")
    with logged() as lines:
        assert wrong_batches(link, changing_sizes()) == 0
        transfer = Transfer(CUDA, False)
        transfer.deliver(0, link.send(torch.ones(BIG)))
    assert_overlapped(lines)
    assert len(events(lines, "refused")) == 1 and not ctypes.CDLL(None).cudaPeekAtLastError()
    assert transfer.route == "pinned" and "refused to register" in transfer.reason


@needs_simulator
def test_what_is_registered_stays_direct_after_a_refusal(link, staged, monkeypatch):
    assert wrong_batches(link, [BIG] * 9) == 0
    monkeypatch.setenv("CUDASIM_REFUSE_REGISTER", "1")
    assert wrong_batches(link, [3 << 20, BIG, BIG]) == 0 and len(staged) == 1


@needs_simulator
def test_a_large_slot_is_registered_once_and_whole(link):
    with logged() as lines:
        for mebibytes in (17, 18, 30, 31):
            assert wrong_batches(link, [mebibytes << 18]) == 0
    assert events(lines, "register", "unregister") == [f"register {32 << 20}"]


@needs_simulator
def test_pinned_memory_stays_within_twice_the_batches_in_flight(link):
    sizes = [mebibytes << 18 for mebibytes in (9, 17, 33) for _ in range(6)]
    with logged() as lines:
        assert wrong_batches(link, sizes, ahead=1) == 0
    assert total(lines, "register") + total(lines, "host_alloc") <= 2 * 3 * (33 << 20) + 64
    assert not events(lines, "unregister")
    with logged() as lines:  # the next epoch makes room for the slots that are now in use
        assert wrong_batches(link, sizes[-6:], ahead=1) == 0
    assert_overlapped(lines)


@pytest.mark.parametrize("name", sorted(SHAPES))
def test_without_pinned_memory_every_shape_takes_a_plain_copy(monkeypatch, name):
    def refuse(tensor):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(direct, "pinned_copy", refuse)
    (put, get), transfer = SHAPES[name], Transfer(CUDA, False)
    with logged():
        moved = get(transfer.deliver(0, put(torch.arange(BIG))))
    assert moved.is_cuda and moved.cpu().equal(torch.arange(BIG))
    assert (transfer.route, transfer.reason) == ("plain", "the system has no more pinned memory")


PICKLABLE = {name: SHAPES[name] for name in SHAPES.keys() - {"tuple subclass", "forwarding"}}


@pytest.mark.parametrize("name", sorted(PICKLABLE))
def test_every_shape_of_batch_goes_directly(link, staged, name):
    put, get = PICKLABLE[name]
    with logged() as lines:
        assert wrong_batches(link, [BIG] * 8, put=put, get=get) == 0
    assert_overlapped(lines)
    assert not staged


def grid():
    return torch.rand(128, 256) + 1


KINDS = {
    "bfloat16": lambda: grid().bfloat16(),
    "bool": lambda: grid() > 1.5,
    "transposed": lambda: grid().t(),
    "channels_last": lambda: grid().view(2, 4, 16, -1).to(memory_format=torch.channels_last),
    "conjugate": lambda: torch.complex(grid(), grid()).conj(),
    "gaps": lambda: grid()[:, ::2],
    "subclass": lambda: grid().as_subclass(Image),
    "coo": lambda: grid().to_sparse(),
    "csr": lambda: grid().to_sparse_csr(),
    "bsc": lambda: grid().to_sparse_bsc((2, 2)),
    "nested": lambda: torch.nested.nested_tensor([grid(), grid()[:3]]),
    "jagged": lambda: torch.nested.nested_tensor([grid(), grid()[:3]], layout=torch.jagged),
}


@pytest.mark.parametrize("holder", [None, MovesAndPins])
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_tensor_goes_directly(link, staged, name, holder):
    tensor, transfer = KINDS[name](), Transfer(CUDA, False)
    with logged():
        moved = transfer.deliver(0, link.send(holder(tensor) if holder else tensor))
        link.send([grid() for _ in range(3)])
    moved = moved.x if holder else moved
    assert moved.is_cuda and describe(moved) == describe(tensor)
    assert name not in ("transposed", "channels_last") or moved.stride() == tensor.stride()
    assert (transfer.route, transfer.reason, staged) == ("direct", "", [])


def test_views_of_one_tensor_go_directly_unless_they_have_gaps(link, staged):
    whole = grid()
    views = [whole, whole[64:], whole[:, 1:]]
    with logged():
        moved = Transfer(CUDA, False).deliver(0, link.send(views))
    assert [*map(describe, moved)] == [*map(describe, views)] and len(staged) == 1


@pytest.mark.parametrize(
    ("make", "variable", "reason"),
    [
        (lambda link: link.send(torch.ones(9)), None, "under 32 KiB"),
        (lambda link: grid(), None, "num_workers=0"),
        (lambda link: link.send(grid().requires_grad_()), None, "gradient"),
        (lambda link: link.send(grid()), ("SAFELOADER_DIRECT", "0"), "SAFELOADER_DIRECT=0"),
        (lambda link: link.send(grid()), ("SAFELOADER_MEMORY", "files"), "could not be sealed"),
    ],
)
def test_the_reason_for_not_going_directly(link, monkeypatch, make, variable, reason):
    if variable:
        monkeypatch.setenv(*variable)
    transfer, batch = Transfer(CUDA, False), make(link)
    with logged() as lines:
        assert describe(transfer.deliver(0, batch)) == describe(batch)
    assert transfer.route == "pinned" and reason in transfer.reason
    assert not events(lines, "register")


@pytest.mark.parametrize(
    ("module", "name", "value", "reason"),
    [(sys, "platform", "win32", "only on Linux"), (torch.version, "hip", "6.4", "ROCm")],
    ids=["Windows", "ROCm"],
)
def test_windows_and_rocm_take_the_fallback(link, monkeypatch, module, name, value, reason):
    torch.cuda.init()
    with monkeypatch.context() as patch:  # the route is chosen as an epoch starts
        patch.setattr(module, name, value)
        transfer = Transfer(CUDA, False)
    batch = link.send(grid())
    with logged() as lines:
        moved = transfer.deliver(0, batch)
    assert_overlapped(lines)
    assert moved.cpu().equal(batch) and not events(lines, "register")
    assert transfer.route == "pinned" and reason in transfer.reason


class KeepsBoth(MovesInPlace):
    def to(self, device):
        self.moved = self.x.to(device)


class Clears(MovesInPlace):
    def to(self, device):
        self.moved = self.x.to(device)
        self.x.zero_()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("cls", [KeepsBoth, Clears])
def test_writing_to_what_stays_on_the_host_does_not_reach_the_device(link, cls, mode):
    host = link.send(cls(torch.ones(BIG)))
    with logged(), mode():
        batch = Transfer(CUDA, False).deliver(0, host)
        batch.x.fill_(5)
    assert batch.x.is_cpu and batch.moved.cpu().eq(1).all()


class OnlyPins(MovesAndPins):
    def to(self, device):
        return self


@pytest.mark.parametrize("name", ["transposed", "subclass"])
def test_what_an_object_pins_and_keeps_on_the_host_leaves_its_slot(link, name):
    tensor = KINDS[name]()
    kept = Transfer(CUDA, False).deliver(0, link.send(OnlyPins(tensor))).x
    assert describe(kept) == describe(tensor) and kept.is_pinned() and link.recall() == 1


@pytest.mark.parametrize("name", ["coo", "csr", "nested", "jagged"])
def test_a_sparse_or_nested_tensor_that_stays_on_the_host_may_be_written_to(link, name):
    tensor = KINDS[name]()
    batch = Transfer(CUDA, False).deliver(0, link.send(KeepsBoth(tensor)))
    batch.x.values().zero_()
    assert describe(batch.moved) == describe(tensor)


def test_the_caller_never_gets_registered_memory(link):
    moved, array = Transfer(CUDA, False).deliver(0, link.send([grid(), np.ones(BIG)]))
    assert moved.is_cuda and not torch.from_numpy(array).is_pinned()
    release_unused()
    assert wrong_batches(link, [BIG] * 9) == 0
    later = link.send(torch.ones(BIG))  # as for a loader without a device
    assert not later.is_pinned() and Transfer(None, True).deliver(0, later) is not later


@needs_simulator
def test_an_ended_workers_memory_is_unregistered_only_between_epochs(link):
    transfer, kept = Transfer(CUDA, False), link.send(np.ones(BIG))
    with logged() as lines:
        transfer.deliver(0, link.send(grid()))
        second = Loopback()
        last = second.send(grid())
        transfer.deliver(1, second.send(grid()))
        second.inbox.abandon()
        assert transfer.deliver(2, last).cpu().equal(last) and transfer.route == "direct"
        del last
        for number in range(3, 8):
            transfer.deliver(number, link.send(grid()))
        Transfer(CUDA, False).close()  # a validation loader runs in mid-epoch
        release_unused()
    assert len(events(lines, "register")) == 2 and not events(lines, "unregister")
    with logged() as lines:
        transfer.close()
        link.inbox.abandon()
        Transfer(CUDA, False).close()
    assert len(events(lines, "unregister")) == 2 and kept.all()


@needs_simulator
def test_pinned_memory_follows_the_batches_down_at_the_next_epoch(link):
    with logged() as lines:
        assert wrong_batches(link, [3 << 20] * 8 + [BIG] * 200) == 0
        assert wrong_batches(link, [BIG] * 8) == 0
    assert total(lines, "register") - total(lines, "unregister") <= 16 << 20


@needs_simulator
def test_dropping_a_transfer_or_a_worker_makes_no_cuda_call(link, monkeypatch):
    monkeypatch.setenv("CUDASIM_LOG_THREADS", "1")
    gc.collect()
    with logged() as lines:
        held = [Transfer(CUDA, False)]
        come = [(n, link.send([torch.full((3 << 20,), n), torch.ones(1)])) for n in range(3)]
        first = held[0].deliver(*come[0], come[1:])
        before = calls()
        del come
        thread = threading.Thread(target=lambda: (held.clear(), link.inbox.abandon(), gc.collect()))
        thread.start()
        thread.join()
        assert calls() == before and link.recall() == 1  # the early copies still hold their slots
        release_unused()
        assert link.recall() == 2 and first[0][-1].item() == 0
    allowed = {"cudaGetDevice", "cudaSetDevice", "cuDevicePrimaryCtxGetState"}
    allowed |= {"cudaHostRegister", "cudaHostUnregister"}
    assert {line.split()[1] for line in events(lines, "thread")} <= allowed
    assert total(lines, "unregister") == total(lines, "register") > 0


def batches_reserved(link, epochs, length):
    size = 12 << 20
    release_unused()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    seen, batch = torch.empty(1, device="cuda"), link.send(torch.zeros(size // 4))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for _ in range(epochs):
        for moved in through([batch] * length, ahead=length):
            seen.copy_(moved[:1])
    return (torch.cuda.max_memory_reserved() - before) / size


@pytest.mark.parametrize(("epochs", "length"), [(1, 20), (20, 1)])
def test_device_memory_is_bounded_when_the_host_runs_ahead(link, epochs, length):
    assert batches_reserved(link, epochs, length) <= 4


@needs_simulator
def test_a_slot_that_goes_back_before_its_event_spoils_batches(link, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda self: None)
    assert wrong_batches(link, [BIG] * 20) > 0


@needs_simulator
@pytest.mark.parametrize("sealing", [True, False])
def test_only_the_seal_keeps_a_discard_from_spoiling_batches(link, monkeypatch, sealing):
    if not sealing:
        monkeypatch.setattr(memory.system, "_F_SEAL_FUTURE_WRITE", 0)
    with logged(faults=not sealing):
        wrong = wrong_batches(link, [BIG] * 8 + [8 * BIG] * 70 + [BIG] * 8)
    assert bool(wrong) != sealing
