"""`fetch_threads` fetches a batch's samples side by side, and changes nothing else."""

import re
import threading
import time

import faults
import pytest
import torch
import toys
from processes import posix
from programs import run_script

import safeloader

both = pytest.mark.parametrize("workers", [0, 1])


def make(dataset, workers=1, **arguments):
    return toys.loader(dataset, batch_size=4, num_workers=workers, fetch_threads=4, **arguments)


class Meeting(toys.Map):
    """No sample comes unless four are fetched at once. The later ones come first."""

    lock, barrier = threading.Lock(), None

    def __getitem__(self, index):
        with self.lock:
            self.barrier = self.barrier or threading.Barrier(4, timeout=30)
        self.barrier.wait()
        time.sleep(0.005 * (-index % 4))
        return index, torch.is_grad_enabled()


@both
def test_samples_keep_their_order_and_the_callers_modes(workers):
    with torch.no_grad():
        indices, modes = map(torch.cat, zip(*make(Meeting(), workers), strict=True))
    assert indices.tolist() == list(range(12)) and not modes.any()


@both
def test_the_first_failing_sample_is_the_one_named(box, workers):
    box.fill(lambda index: time.sleep(0.05 * (index == 5)) or 1 // (index not in (5, 7)))
    _, error, _ = toys.outcomes(make(box, workers))
    assert "sample at index 5" in str(error) + str(getattr(error, "__notes__", ""))


@both
def test_skipping(box, workers):
    loader = make(box.fill(lambda index: index // (index not in (1, 2, 9))), workers, max_skipped=2)
    with pytest.warns(safeloader.SafeLoaderWarning, match="Skipped"):
        first, second, error = toys.outcomes(loader)
    assert (first, second, loader.stats().skipped) == ([0, 3], [4, 5, 6, 7], (1, 2))
    assert type(error) is ZeroDivisionError


@posix
def test_a_crash_names_its_sample_and_line(box):
    def read(index):
        time.sleep(0.05 if index == 6 else 0.3)  # so that the other threads have begun
        return faults.strike("segfault") if index == 6 else index

    box.fill(read)
    with (
        pytest.warns(safeloader.SafeLoaderWarning) as caught,
        pytest.raises(RuntimeError) as raised,
    ):
        list(make(box, max_restarts=3))
    assert re.search(r"indices \[4, 5, 6(, 7)?\]", str(caught[-1].message))
    assert faults.SEGFAULT_LINE in str(caught[-1].message)
    assert re.search(r"(?s)the sample at index 6\..*twice", str(raised.value))


@posix
def test_a_timeout_names_the_stuck_sample_and_line(box, tmp_path):
    def read(index):
        while index == 2 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    iterator = iter(make(box.fill(read, 4), timeout=1))
    with pytest.raises(RuntimeError, match=r"(?s)sample at index 2\..*in read"):
        next(iterator)
    (tmp_path / "go").touch()
    assert toys.outcomes(iterator) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("dataset", "arguments", "text"),
    [
        (toys.Stream(), {}, "does not apply to Stream. It needs a map-style"),
        (toys.Map().fill(__getitems__=list), {}, "does not apply to Map.*__getitems__"),
        (toys.Map(), {"batch_size": None}, "does not apply to Map.*batch_size"),
        (toys.Map(), {"seeding": "batch"}, "cannot make their draws repeatable"),
    ],
)
def test_one_warning_where_threads_do_not_do_what_is_expected(dataset, arguments, text):
    with pytest.warns(safeloader.SafeLoaderWarning, match=text) as caught:
        loader = safeloader.DataLoader(dataset, fetch_threads=2, **arguments)
        assert len([*loader, *loader]) == 24
    assert len(caught) == 1


def test_no_threads_is_an_error():
    with pytest.raises(ValueError, match=r"fetch_threads=0.*Fix"):
        safeloader.DataLoader([1], fetch_threads=0)


@posix
def test_ctrl_c_ends_the_program_while_a_read_is_stuck(tmp_path):
    source = """
        import signal, threading, time
        import safeloader

        class Stuck:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                # Python misses a signal that comes just as a wait begins, so it is repeated.
                while True:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    time.sleep(0.1)

        def interrupt_once(*_):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, interrupt_once)
        try:
            list(safeloader.DataLoader(Stuck(), fetch_threads=2))
        except KeyboardInterrupt:
            print("OK")
    """
    run_script(tmp_path, source)
