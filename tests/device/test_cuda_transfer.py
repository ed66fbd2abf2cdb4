"""Batches reach the GPU with the right data, by pinned copies on a side stream."""

import io
import os

import pytest
import torch
from batch_shapes import SHAPES, Image, MovesInPlace, PinsItself
from cudasim import SIMULATED, events, logged, needs_gpu
from programs import run_script
from tensor_samples import WRITERS, describe, tensors

import safeloader
from safeloader._device import Stager

pytestmark = [pytest.mark.cuda, needs_gpu]

CUDA = torch.device("cuda")
WIDTH, COUNT = 1024, 40


def assert_overlapped(lines):
    """Every copy to the device was pinned, asynchronous and off the default stream."""
    copies = [line.split()[2:5] for line in events(lines, "h2d")]
    assert bool(copies) == SIMULATED
    assert all(copy[:2] == ["pinned", "async"] and copy[2] != "0" for copy in copies), copies


def consume(batches, get=lambda batch: batch):
    """A device copy stands in for the step. Reading each batch back would hide a race."""
    seen = torch.empty(COUNT, WIDTH, dtype=torch.int64, device="cuda")
    for index, batch in enumerate(batches):
        seen[index].copy_(get(batch).view(WIDTH))
    return seen


def assert_in_order(seen):
    assert seen.cpu().equal(torch.arange(COUNT)[:, None].expand(COUNT, WIDTH))


def through(stager, batches, ahead):
    if not ahead:
        return map(stager.move, batches)
    tickets = [stager.submit(batch, order) for order, batch in enumerate(batches)]
    return map(stager.claim, tickets)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(("put", "get"), SHAPES.values(), ids=SHAPES)
def test_the_step_sees_each_batch_whole(put, get, ahead):
    batches = [put(torch.full((WIDTH,), index)) for index in range(COUNT)]
    with logged() as lines:
        seen = consume(through(Stager(CUDA, False), batches, ahead), get)
        assert not events([line.split() for line in open(os.environ["CUDASIM_LOG"])], "sync")
    assert_in_order(seen)
    assert_overlapped(lines)


def test_a_consumer_on_its_own_stream():
    batches = [torch.full((WIDTH,), index) for index in range(COUNT)]
    with logged(), torch.cuda.stream(torch.cuda.Stream()):
        assert_in_order(consume(through(Stager(CUDA, False), batches, ahead=True)))


def test_a_pinned_buffer_may_be_reused_at_once():
    buffer = torch.empty(WIDTH, dtype=torch.int64, pin_memory=True)
    batches = (PinsItself(buffer.fill_(index)) for index in range(COUNT))
    with logged():
        assert_in_order(consume(map(Stager(CUDA, False).move, batches), lambda batch: batch.x))


def test_a_batch_that_is_already_on_the_device():
    class Copying(MovesInPlace):
        def to(self, device):
            self.x = self.x.clone()

    sources = [torch.full((WIDTH,), index).pin_memory() for index in range(COUNT)]
    batches = (Copying(source.to("cuda", non_blocking=True)) for source in sources)
    with logged():
        assert_in_order(consume(map(Stager(CUDA, False).move, batches), lambda batch: batch.x))


@pytest.mark.parametrize("name", tensors())
def test_every_kind_of_tensor(name):
    tensor = tensors()[name]
    with logged() as lines:
        moved = Stager(CUDA, False).move(tensor)
    assert moved.is_cuda and describe(moved) == describe(tensor)
    assert name != "channels_last" or moved.stride() == tensor.stride()
    if name not in ("quantized", "empty"):  # one cannot be pinned, and the other needs no copy
        assert_overlapped(lines)


def test_subclasses_and_gradients():
    leaf = torch.ones(2, requires_grad=True)
    rows = [torch.ones(2, 3), torch.zeros(1, 3)]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    batch = [torch.ones(2).as_subclass(Image), torch.nn.Parameter(torch.ones(2)), leaf, jagged]
    with logged():
        moved = Stager(CUDA, False).move(batch)
    assert [(type(x), x.is_cuda, x.requires_grad) for x in moved] == [
        (type(x), True, x.requires_grad) for x in batch
    ]
    assert moved[3].values().cpu().equal(torch.cat(rows))


def test_pinning_alone_is_torchs():
    batch = [torch.arange(3), PinsItself(torch.ones(1)), MovesInPlace(torch.ones(1))]
    stager = Stager(None, True)
    tensor, own, other = stager.claim(stager.submit(batch, 0))
    assert tensor.is_pinned() and own.x.is_pinned() and not other.x.is_pinned()
    assert tensor.tolist() == [0, 1, 2]


def test_memory_does_not_grow_with_the_queue_or_the_epochs():
    size, batch = 12 << 20, torch.zeros(12 << 20, dtype=torch.uint8)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with logged() as lines:
        for _ in range(4):
            for moved in through(Stager(CUDA, False), [batch] * 12, ahead=True):
                assert moved[0].item() == 0
    assert torch.cuda.max_memory_reserved() - before <= 8 * size
    assert len(events(lines, "host_alloc")) <= 8


def test_the_device_is_the_callers_and_no_other_is_touched(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    program = """
        import os, torch
        from safeloader._device import Stager, resolve_device

        device = resolve_device("auto")
        assert not torch.cuda.is_initialized()
        for name in ("cuda:1", device):
            stager = Stager(resolve_device(name), False)
            tickets = [stager.submit(torch.ones(2), order) for order in range(9)]
            assert {stager.claim(ticket).device.index for ticket in tickets[:5]} == {1}
            assert torch.cuda.current_device() == (name == device)
            torch.cuda.set_device(1)
        pinning = Stager(None, True)
        assert pinning.claim(pinning.submit(torch.ones(2), 0)).is_pinned()
        assert not torch._C._cuda_hasPrimaryContext(0)
        if not os.fork():
            stager.close()  # it holds staged batches, and freeing one here would abort
            os._exit(0)
        assert os.wait()[1] == 0
        print("OK")  # the stager is left open: the process must still end
    """
    run_script(tmp_path, program)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_loading_to_and_from_the_device(write):
    saved = {name: x for name, x in tensors().items() if name in ("dense", "gaps", "coo", "nested")}
    loaded = safeloader.load(io.BytesIO(write(saved)), device="cuda")
    assert all(x.is_cuda for x in loaded.values())
    back = safeloader.load(io.BytesIO(write(loaded["dense"])))
    assert back.is_cpu and back.equal(saved["dense"])
    assert describe(loaded["coo"]) == describe(saved["coo"])


def test_saving_from_the_device():
    grid, file = torch.arange(64.0).view(8, 8), io.BytesIO()
    weight, other = grid.cuda(), grid.cuda()
    safeloader.save([weight, weight.t(), other[:, 2]], file)
    assert b"cuda" not in file.getvalue()
    tied, transposed, column = torch.load(io.BytesIO(file.getvalue()))
    assert tied.equal(grid) and tied.data_ptr() == transposed.data_ptr()
    assert column.equal(grid[:, 2]) and column.untyped_storage().nbytes() == 32
