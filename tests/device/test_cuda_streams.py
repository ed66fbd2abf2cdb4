"""A delivered batch is complete and as safe as one from `.to(device)`, and early copies overlap."""

import gc
import itertools
import sys
import threading
from pathlib import Path

import pytest
import torch
from batch_shapes import MovesAndPins, MovesInPlace
from cudasim import logged, needs_gpu, needs_simulator
from loopback import Loopback
from programs import CASES, run_case
from test_cuda_transfer import CUDA, through
from torch.overrides import TorchFunctionMode

from safeloader import _device, _interrupts
from safeloader._device import Transfer, release_unused

pytestmark = [pytest.mark.cuda, needs_gpu]
WIDTH, COUNT = 20_000, 12


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setenv("CUDASIM_SLOW", "1")
    link = Loopback()
    yield link
    link.inbox.abandon()
    gc.collect(1)
    release_unused()


def row(value):
    return torch.full((WIDTH,), value, dtype=torch.int32)


def table():
    return torch.empty(COUNT, WIDTH, dtype=torch.int32, device="cuda")


def assert_rows(seen, first=0):
    assert seen.cpu().equal(torch.stack([row(first + number) for number in range(COUNT)]))


@pytest.mark.parametrize("program", sorted(CASES.glob("streams/*.py")), ids=lambda path: path.stem)
def test_program(program, tmp_path):
    run_case(program, tmp_path)


@needs_simulator
@pytest.mark.parametrize("program", sorted(CASES.glob("devices/*.py")), ids=lambda path: path.stem)
def test_program_on_the_simulator(program, tmp_path):
    run_case(program, tmp_path)


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize("route", ["direct", "pinned"])
def test_a_stream_that_waits_for_nothing_reads_whole_batches(link, route, ahead):
    send = link.send if route == "direct" else lambda batch: batch
    seen, other = table(), torch.cuda.Stream()
    with logged():
        for number, batch in enumerate(through((send(row(n)) for n in range(COUNT)), ahead)):
            with torch.cuda.stream(other):
                seen[number].copy_(batch)
            other.synchronize()
    assert_rows(seen)


@needs_simulator
def test_an_early_copy_overlaps_the_step(link):
    """The slow simulator runs only what is waited for, so an unfinished step was not waited for."""
    seen, steps = table(), []
    with logged():
        for number, batch in enumerate(through((link.send(row(n)) for n in range(COUNT)), 3)):
            # This batch's copy is over. It waited for neither of the last two steps, nor did the
            # host, but it did wait for the step before those: the host cannot run further ahead.
            finished = [step.query() for step in steps]
            if number:
                assert finished == [step < number - 2 for step in range(number)]
            seen[number].copy_(batch)
            steps.append(torch.cuda.current_stream().record_event())
            if number == 3:  # later, a new registration or an unregistration may wait for all
                assert not steps[-1].query()
    assert_rows(seen)


class AllocatesItself(MovesInPlace):
    def to(self, device):
        self.x = torch.empty_like(self.x, device=device).copy_(self.x.pin_memory(), True)


def as_sparse(values):
    return torch.sparse_coo_tensor(torch.arange(WIDTH)[None], values, check_invariants=True)


# How to put a row into a batch and get it out. The last two lie in the copying stream's memory.
HOLDERS = {
    "dense": (lambda x: x, lambda x: x),
    "own allocation": (AllocatesItself, lambda batch: batch.x),
    "sparse": (as_sparse, torch.Tensor._values),
}


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize(("put", "get"), HOLDERS.values(), ids=HOLDERS)
def test_loaders_on_different_streams_do_not_overwrite_each_others_batches(link, put, get, ahead):
    streams, seen = [torch.cuda.Stream(), torch.cuda.Stream()], [table(), table()]
    epochs = [through([put(row(first + n)) for n in range(COUNT)], ahead) for first in (0, 100)]
    with logged():
        for number, side in itertools.product(range(COUNT), (0, 1)):
            with torch.cuda.stream(streams[side]):
                seen[side][number].copy_(get(next(epochs[side])))
    assert_rows(seen[0])
    assert_rows(seen[1], 100)


@pytest.mark.parametrize("period", [1, 3])
def test_the_current_stream_may_change_within_an_epoch(link, period):
    streams, seen = [torch.cuda.Stream(), torch.cuda.Stream()], table()
    epoch = through(map(row, range(COUNT)), 3)
    with logged():
        for number in range(COUNT):
            with torch.cuda.stream(streams[number // period % 2]):
                seen[number].copy_(next(epoch))
    assert_rows(seen)


def test_another_thread_may_queue_a_step_and_free_its_batch_during_next(link):
    def step():
        seen[len(done)].copy_(waiting.pop())
        done.append(True)

    class Meanwhile(MovesAndPins):
        def to(self, device):
            if waiting:
                thread = threading.Thread(target=step)
                thread.start()
                thread.join()
            return self.x.to(device)

    seen, waiting, done, transfer = table(), [], [], Transfer(CUDA, False)
    with logged():
        for number in range(COUNT):
            waiting.append(transfer.deliver(number, Meanwhile(row(number))))
        step()
    assert_rows(seen)


class FillsNewMemory(TorchFunctionMode):
    """Writes to each new device tensor, as `torch.use_deterministic_algorithms` does.

    torch does that with a kernel, which the simulator cannot run.
    """

    def __init__(self):
        super().__init__()
        self.filling = row(-1).cuda()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.empty_like and result.is_cuda:
            result.copy_(self.filling)
        return result


@pytest.mark.parametrize("ahead", [0, 3])
def test_filling_new_memory_does_not_reach_a_batch_that_a_step_has_yet_to_read(link, ahead):
    seen, epoch = table(), through(map(row, range(COUNT)), ahead)
    with logged(), FillsNewMemory():
        for number in range(COUNT):
            seen[number].copy_(next(epoch))
    assert_rows(seen)


def test_no_stream_of_the_users_is_given_a_batch_that_a_step_has_yet_to_read(link):
    """torch has 32 streams of each priority, so one of the user's is also the copying stream."""
    streams = [torch.cuda.Stream(priority=-1) for _ in range(32)]
    seen, other, epoch = table(), row(-1).cuda(), through(map(row, range(COUNT)))
    with logged():
        for number in range(COUNT):
            seen[number].copy_(next(epoch))
            for stream in streams:
                with torch.cuda.stream(stream):
                    other.clone()
    assert_rows(seen)


class Converts(MovesInPlace):
    def to(self, device):
        self.x = self.x.to(device).clone()  # the first tensor is freed while its copy is queued


class UsesItsOwnStream(MovesInPlace):
    def to(self, device):
        caller, own = torch.cuda.current_stream(), torch.cuda.Stream()
        with torch.cuda.stream(own):
            own.wait_stream(caller)
            self.x = self.x.to(device)
            assert torch.cuda.current_stream() == own
        caller.wait_stream(own)


@pytest.mark.parametrize("cls", [Converts, UsesItsOwnStream])
def test_an_objects_own_method_may_do_more_than_copy(link, cls):
    seen, batches = table(), (link.send(cls(row(n))) for n in range(COUNT))
    with logged():
        for number, batch in enumerate(through(batches, 3)):
            seen[number].copy_(batch.x.clone())
            if cls is UsesItsOwnStream:  # torch's rule for memory of another stream
                batch.x.record_stream(torch.cuda.current_stream())
    assert_rows(seen)


def interrupt(action, point):
    """Run `action`, with Ctrl-C at the given one of the points where Python looks for signals.

    Those are the start of a function and the return from a built-in one. Returns whether `action`
    got that far. Only points in the package count, and those in the functions that it calls.
    """
    files, points = (str(Path(_device.__file__).parent), _interrupts.__file__), itertools.count()

    def watch(frame, event, _):
        if event in ("call", "c_return"):
            callers = (frame, frame.f_back, frame.f_back and frame.f_back.f_back)
            ours = any(each and each.f_code.co_filename.startswith(files) for each in callers)
            if ours and next(points) == point:
                raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(points) > point  # Python drops an interrupt that lands in a finalizer


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1", None])
def test_ctrl_c_anywhere_leaves_the_thread_as_it_was_and_later_batches_right(link, device):
    if device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    target = device and torch.device(device)

    def epoch():
        transfer = Transfer(target, True)
        come = [(0, link.send(MovesAndPins(row(point)))), (1, link.send(row(point)))]
        first = transfer.deliver(*come[0], come[1:])
        transfer.close()
        release_unused()
        return first.x

    stream = torch.cuda.Stream()
    with logged(), torch.cuda.stream(stream):
        for point in itertools.count():
            if not interrupt(epoch, point):
                break
            assert (torch.cuda.current_device(), torch.cuda.current_stream()) == (0, stream), point
            assert torch.cuda.current_stream(target) in (stream, torch.cuda.default_stream(target))
            assert not torch.overrides.has_torch_function([row(0)]), point
            assert epoch().cpu().equal(row(point)), point
    assert point > 50  # a real GPU has fewer points than the simulator, which is written in Python
