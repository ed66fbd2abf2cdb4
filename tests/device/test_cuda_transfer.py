"""Batches reach the GPU with the right data, by pinned copies on a side stream."""

import io
import itertools
import os
import signal
from pathlib import Path

import pytest
import torch
from batch_shapes import SHAPES, Image, MovesInPlace, PinsItself
from cudasim import SIMULATED, events, logged, needs_gpu
from programs import run_script
from tensor_samples import WRITERS, describe, tensors

import safeloader
from safeloader._device import Transfer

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


def move(batch):
    return Transfer(CUDA, False).deliver(0, batch)


def through(batches, ahead=0):
    """Delivers the batches as the loader would if `ahead` later ones had always come."""
    transfer, source, come = Transfer(CUDA, False), enumerate(batches), []
    while come := come + list(itertools.islice(source, ahead + 1 - len(come))):
        yield transfer.deliver(*come.pop(0), come)
    transfer.close()


@pytest.mark.parametrize("ahead", [0, 4])
@pytest.mark.parametrize(("put", "get"), SHAPES.values(), ids=SHAPES)
def test_the_step_sees_each_batch_whole(put, get, ahead):
    batches = [put(torch.full((WIDTH,), index)) for index in range(COUNT)]
    with logged() as lines:
        seen = consume(through(batches, ahead), get)
    assert_in_order(seen)
    assert_overlapped(lines)
    assert all(line.startswith("sync event") for line in events(lines, "sync")[:-1])


def test_a_consumer_on_its_own_stream():
    batches = [torch.full((WIDTH,), index) for index in range(COUNT)]
    with logged(), torch.cuda.stream(torch.cuda.Stream()):
        assert_in_order(consume(through(batches, ahead=4)))


def test_a_pinned_buffer_may_be_reused_at_once():
    buffer = torch.empty(WIDTH, dtype=torch.int64, pin_memory=True)
    batches = (PinsItself(buffer.fill_(index)) for index in range(COUNT))
    with logged():
        assert_in_order(consume(through(batches), lambda batch: batch.x))


def test_a_batch_that_is_already_on_the_device():
    class Copying(MovesInPlace):
        def to(self, device):
            self.x = self.x.clone()

    sources = [torch.full((WIDTH,), index).pin_memory() for index in range(COUNT)]
    batches = (Copying(source.to("cuda", non_blocking=True)) for source in sources)
    with logged():
        assert_in_order(consume(through(batches), lambda batch: batch.x))


@pytest.mark.parametrize("name", tensors())
def test_every_kind_of_tensor(name):
    tensor = tensors()[name]
    with logged() as lines:
        moved = move(tensor)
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
        moved = move(batch)
    assert [(type(x), x.is_cuda, x.requires_grad) for x in moved] == [
        (type(x), True, x.requires_grad) for x in batch
    ]
    assert moved[3].values().cpu().equal(torch.cat(rows))


def test_pinning_alone_is_torchs():
    batch = [torch.arange(3), PinsItself(torch.ones(1)), MovesInPlace(torch.ones(1))]
    transfer = Transfer(None, True)
    tensor, own, other = transfer.deliver(0, batch)
    assert tensor.is_pinned() and own.x.is_pinned() and not other.x.is_pinned()
    assert tensor.tolist() == [0, 1, 2] and transfer.route == "pinned"
    assert transfer.deliver(1, tensor) is tensor


@pytest.mark.parametrize(
    "view", [torch.Tensor.detach, torch.Tensor.t, lambda x: x[:, ::2], torch.Tensor.requires_grad_]
)
def test_a_large_tensor_is_pinned_as_torch_pins_it(view):
    tensor = view(torch.rand(1025, 4096))
    ours, torchs = Transfer(None, True).deliver(0, {"x": tensor})["x"], tensor.pin_memory()
    assert ours.is_pinned() and ours.equal(torchs)
    assert (ours.stride(), ours.requires_grad) == (torchs.stride(), torchs.requires_grad)


class Counted(MovesInPlace):
    def to(self, device):
        self.tries.append(int(self.x))
        if self.x < 0:
            raise ValueError("stays here")
        super().to(device)


def counted(*values):
    Counted.tries = []
    return [(number, Counted(torch.tensor(value))) for number, value in enumerate(values)]


def test_a_few_upcoming_batches_are_copied_early_and_once():
    transfer, come = Transfer(CUDA, False), counted(0, 1, 2, 3, 4, 5)
    for number in range(6):
        assert transfer.deliver(*come[number], come[number + 1 :]).x.item() == number
        assert Counted.tries == list(range(6))[: number + 3]


def test_an_error_waits_for_its_turn():
    transfer, come = Transfer(CUDA, False), counted(0, -1, 2)
    assert transfer.deliver(*come[0], come[1:]).x.item() == 0
    with pytest.raises(ValueError, match="stays here"):
        transfer.deliver(*come[1], come[2:])
    assert transfer.deliver(*come[2]).x.item() == 2


def test_a_signal_handlers_error_is_not_taken_for_an_upcoming_batchs():
    class Interrupted(MovesInPlace):
        def to(self, device):
            signal.raise_signal(signal.SIGTERM)

    transfer, before = Transfer(CUDA, False), signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            transfer.deliver(0, torch.ones(1), [(1, Interrupted(torch.ones(1)))])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert transfer.deliver(0, torch.ones(1)).item() == 1


def test_batches_may_be_repeated_replaced_or_never_asked_for():
    transfer, come = Transfer(CUDA, False), counted(0, 1, 2, 3, 4, 5)
    assert [transfer.deliver(*come[0], come[1:]).x.item() for _ in range(2)] == [0, 0]
    assert transfer.deliver(*come[3], come[4:]).x.item() == 3
    assert Counted.tries == [0, 1, 2, 0, 3, 4, 5]
    assert transfer.deliver(4, torch.tensor(9)).item() == 9


def test_memory_does_not_grow_with_the_queue_or_the_epochs():
    size, batch = 12 << 20, torch.zeros(12 << 20, dtype=torch.uint8)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with logged() as lines:
        for _ in range(4):
            for moved in through([batch] * 12, ahead=12):
                assert moved[0].item() == 0
    assert torch.cuda.max_memory_reserved() - before <= 8 * size
    assert len(events(lines, "host_alloc")) <= 8


def test_the_device_is_the_callers_and_no_other_is_touched(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    program = """
        import os, sys, torch
        from loopback import Loopback
        from safeloader._device import Transfer, release_unused, resolve_device

        device, link = resolve_device("auto"), Loopback()
        assert not torch.cuda.is_initialized()
        release_unused()
        assert not torch.cuda.is_initialized()
        for name in ("cuda:1", device):
            transfer = Transfer(resolve_device(name), False)
            come = [(number, link.send(torch.ones(20_000))) for number in range(9)]
            assert transfer.deliver(*come[0], come[1:]).device.index == 1
            assert torch.cuda.current_device() == (name == device) and transfer.route == "direct"
            transfer.close()
            release_unused()
            assert torch.cuda.current_device() == (name == device)
            torch.cuda.set_device(1)
        assert Transfer(None, True).deliver(0, torch.ones(2)).is_pinned()
        assert not torch._C._cuda_hasPrimaryContext(0)

        transfer = Transfer(device, False)
        transfer.deliver(*come[0], come[1:])
        if not os.fork():  # freeing an event or a copy here would abort
            transfer.close()
            del transfer
            release_unused()
            sys.exit(0)
        assert os.wait()[1] == 0
        print("OK")  # the transfer is left open: the process must still end
    """
    tests = Path(__file__).parents[1]
    paths = [str(tests), str(tests / "support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    run_script(tmp_path, program, env={"PYTHONPATH": os.pathsep.join(paths)})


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
