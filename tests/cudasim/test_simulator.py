"""The simulator tells right from wrong: each planted bug shows, and correct code passes."""

import contextlib
import ctypes
import io
import mmap
import os
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from cudasim import SIMULATED, calls, events, logged

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not SIMULATED, reason="tests the simulator")]

WIDTH, BATCHES, POISON = 1024, 12, 0xA5
NBYTES = WIDTH * 8


def raises(text, function):
    with pytest.raises(RuntimeError, match=text):
        function()


def python(code, **env):
    command = [sys.executable, "-c", f"import os, torch\n{code}"]
    return subprocess.check_output(command, env={**os.environ, **env}, text=True).strip()


def register(pointer, size):
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(pointer, size, 0))


def unregister(pointer):
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(pointer))


def shared_memory(size):
    fd = ctypes.CDLL(None).memfd_create(b"selftest", 1)
    os.ftruncate(fd, size)
    memory = mmap.mmap(fd, size)
    os.close(fd)
    return memory


@contextlib.contextmanager
def pinned_slots(count):
    yield torch.empty(count, WIDTH, dtype=torch.int64, pin_memory=True)


@contextlib.contextmanager
def registered_slots(count):
    slots = torch.frombuffer(shared_memory(count * NBYTES), dtype=torch.int64).view(count, WIDTH)
    assert not slots.is_pinned()
    register(slots.data_ptr(), slots.nbytes)
    assert slots.is_pinned() and slots[-1].is_pinned()
    yield slots
    torch.cuda.synchronize()
    unregister(slots.data_ptr())
    assert not slots.is_pinned()


def prefetch(slots, depth, bug=None):
    """Runs a side-stream prefetcher over a ring of host slots. Counts the wrong batches."""
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    copied, ahead = {}, []
    seen = torch.empty(BATCHES, WIDTH, dtype=torch.int64, device="cuda")
    for index in range(BATCHES + depth):
        if index < BATCHES:
            slot = index % len(slots)
            if slot in copied and bug != "early overwrite":
                copied[slot].synchronize()
            slots[slot].fill_(index)
            with torch.cuda.stream(side):
                ahead.append((slots[slot].to("cuda", non_blocking=True), side.record_event()))
            copied[slot] = ahead[-1][1]
        if index >= depth:
            batch, ready = ahead.pop(0)
            if bug != "no wait":
                main.wait_event(ready)
            if bug != "no record_stream":
                batch.record_stream(main)
            seen[index - depth].copy_(batch)  # stands in for the training step's kernels
            del batch
    return int((seen.cpu() != torch.arange(BATCHES)[:, None]).any(dim=1).sum())


def planted(bug, faults):
    for make in (pinned_slots, registered_slots):
        for depth in (0, 1, 2):
            torch.cuda.empty_cache()
            with logged(faults), make(depth + 2) as slots:
                wrong = prefetch(slots, depth, bug)
            assert bool(wrong) == bool(bug), (make.__name__, depth, wrong)


def test_correct_prefetcher():
    planted(None, faults=False)


def test_bug_source_overwritten_before_its_event():
    planted("early overwrite", faults=False)  # host writes are invisible: only the data shows it


def test_bug_consumer_does_not_wait():
    planted("no wait", faults=True)


def test_bug_missing_record_stream():
    planted("no record_stream", faults=True)


def test_prefetchers_in_threads():
    def work(index):
        torch.cuda.set_device(index % 2)
        with torch.cuda.stream(torch.cuda.Stream()), registered_slots(3) as slots:
            wrong.append(sum(prefetch(slots, 1) for _ in range(20)))

    wrong = []
    with logged():
        threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert wrong == [0] * 4, wrong


def test_basics():
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    with logged():
        torch.cuda.empty_cache()
        assert torch.empty(32 << 20, dtype=torch.uint8, device="cuda")[-1].item() == POISON
        data = torch.arange(8)
        on_device = data.to("cuda:1").to("cuda:0").clone()
        file = io.BytesIO()
        torch.save(on_device, file)
        file.seek(0)
        for copy in (on_device, pickle.loads(pickle.dumps(on_device)), torch.load(file)):
            assert copy.is_cuda and copy.cpu().equal(data)
        back = on_device.to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
        assert back.is_pinned() and back.equal(data)
    raises("out of memory", lambda: torch.empty(1 << 40, device="cuda"))


def test_copy_timing_and_log():
    pageable, pinned = torch.full((WIDTH,), 1), torch.full((WIDTH,), 1).pin_memory()
    with logged() as lines:
        blocking = pinned.to("cuda")
        early = pageable.to("cuda", non_blocking=True)
        late = pinned.to("cuda", non_blocking=True)
        pageable.fill_(2), pinned.fill_(2)
        torch.cuda.current_stream().synchronize()
    modes = ["pinned sync", "pageable async", "pinned async"]
    assert events(lines, "h2d") == [f"h2d {NBYTES} {mode} 0 0" for mode in modes], lines
    assert [copy[0].item() for copy in (blocking, early, late)] == [1, 1, 2]


def test_polling_makes_progress():
    stream = torch.cuda.Stream()
    for make_waitable in (stream.record_event, lambda: stream):
        with torch.cuda.stream(stream):
            copy = torch.arange(4).pin_memory().to("cuda", non_blocking=True)
        waitable = make_waitable()
        assert [waitable.query() for _ in range(3)] == [False, False, True]
        assert copy.tolist() == [0, 1, 2, 3]


def test_host_allocator_protects_its_own_blocks():
    with logged():
        copies = [
            torch.full((WIDTH,), i).pin_memory().to("cuda", non_blocking=True) for i in range(20)
        ]
        assert [copy[0].item() for copy in copies] == list(range(20))


def test_host_memory_released_under_a_copy():
    for how in ("munmap", "free"):
        with logged(faults=True) as lines:
            if how == "free":
                source = torch.empty(NBYTES, dtype=torch.uint8)
            else:
                source = torch.frombuffer(shared_memory(NBYTES), dtype=torch.uint8)
            pointer = source.fill_(1).data_ptr()
            register(pointer, NBYTES)
            copy = source.to("cuda", non_blocking=True)
            del source
            unregister(pointer)
        assert [line[2] for line in lines if line[1] == "fault"] == [f"{how}:"], lines
        assert copy[0].item() == POISON


def test_unregistering_waits():
    source = torch.frombuffer(shared_memory(NBYTES), dtype=torch.uint8).fill_(1)
    with logged() as lines:
        register(source.data_ptr(), NBYTES)
        copy = source.to("cuda", non_blocking=True)
        unregister(source.data_ptr())
        source.fill_(2)
    assert "sync unregister -1 waited" in events(lines, "sync") and copy[0].item() == 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("process", ["this", "another"])
def test_discarding_a_page(process, registered):
    memory = shared_memory(2 * NBYTES)
    source = torch.frombuffer(memory, dtype=torch.uint8)[NBYTES:]
    with logged(faults=registered) as lines:
        register(source.data_ptr(), NBYTES)
        if process == "this" or not os.fork():
            memory.madvise(mmap.MADV_REMOVE, NBYTES * registered, NBYTES)
            if process != "this":
                os._exit(0)
        else:
            os.wait()
        copy = source.fill_(1).to("cuda")
        unregister(source.data_ptr())
    assert [line[2] for line in lines if line[1] == "fault"] == ["discard:", "stale:"] * registered
    assert copy[0].item() == (POISON if registered else 1)


def test_a_slow_device_finishes_only_what_is_waited_for(monkeypatch):
    monkeypatch.setenv("CUDASIM_SLOW", "1")
    torch.arange(4).pin_memory().to("cuda", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert not any(event.query() for _ in range(9))
    event.synchronize()
    assert event.query()


def test_calls_are_counted_and_those_of_other_threads_logged(monkeypatch):
    monkeypatch.setenv("CUDASIM_LOG_THREADS", "1")
    torch.cuda.init()
    before = calls()
    with logged() as lines:
        thread = threading.Thread(target=torch.cuda.current_stream().synchronize)
        thread.start()
        thread.join()
    assert calls() > before and "thread cudaStreamSynchronize" in events(lines, "thread")
    assert "thread cudaDeviceSynchronize" not in events(lines, "thread")


def test_kernels_fail_loudly():
    data = torch.arange(4.0).to("cuda")
    for kernel in (lambda: data + 1, data.sum, data.half, data[::2].contiguous, data.neg_):
        raises("cudasim cannot run kernels", kernel)
    assert data.tolist() == [0, 1, 2, 3]


class Numbers(Dataset):
    def __init__(self, device):
        self.device = device

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, os.getpid()]).to(self.device)


def test_stock_dataloader_pins():
    with logged() as lines:
        loader = DataLoader(
            Numbers("cpu"), 2, num_workers=2, pin_memory=True, multiprocessing_context="fork"
        )
        batches = [(batch.is_pinned(), batch.to("cuda", non_blocking=True)) for batch in loader]
    assert all(pinned for pinned, _ in batches)
    assert torch.cat([batch.cpu() for _, batch in batches])[:, 0].tolist() == list(range(8))
    assert {line[0] for line in lines} == {str(os.getpid())}, lines


def test_forked_worker_cannot_use_cuda():
    torch.empty(1, device="cuda")
    loader = DataLoader(Numbers("cuda"), None, num_workers=1, multiprocessing_context="fork")
    raises("Cannot re-initialize CUDA", lambda: list(loader))


def test_fork_fails_below_torch_too():
    code = """
import ctypes
def in_child():
    if not os.fork():
        os._exit(ctypes.CDLL(None).cudaSetDevice(0))
    return os.waitstatus_to_exitcode(os.wait()[1])
print(torch.cuda.device_count(), in_child(), torch.cuda.is_available(), in_child())"""
    assert python(code) == "2 0 True 3"  # 3 is cudaErrorInitializationError


def test_another_process_logs_its_own_init():
    with logged() as lines:
        pid = python("torch.empty(1, device='cuda'); print(os.getpid())")
    assert [pid, "init", "0"] in lines, lines


def test_visible_devices():
    code = "print(torch.cuda.is_available(), torch.cuda.device_count())"
    assert python(code, CUDA_VISIBLE_DEVICES="") == "False 0"
    assert python(code, CUDA_VISIBLE_DEVICES="1") == "True 1"
