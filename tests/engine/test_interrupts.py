"""Wherever a signal lands in `next()`, a state taken then, or afterwards, loses no batch."""

import contextlib
import functools
import gc
import inspect
import itertools
import linecache
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import toys

import safeloader
from safeloader._engine.iterator import EpochIterator
from safeloader._interrupts import (
    interruptible,
    new_lock,
    uninterrupted,
    without_collector,
    without_warnings,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*has no state_dict")
KINDS = [toys.Map, toys.Stream, toys.StatefulStream]
LINES, FIRST = inspect.getsourcelines(EpochIterator.__next__)
RETURN = EpochIterator.__next__.__code__, FIRST + len(LINES) - 1  # Python runs no handler there


def at_lock(frame):
    """Python runs no handler between the end of a `with` block and the release of its lock."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).endswith("_lock:\n")


@contextlib.contextmanager
def at_each_line(action):
    def trace(frame, event, argument):
        if event == "line" and (frame.f_code, frame.f_lineno) != RETURN and not at_lock(frame):
            action()
        return trace if frame.f_globals["__name__"].startswith(("safeloader", "toys")) else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def make(kind, workers, **arguments):
    return toys.loader(kind().fill(length=6), batch_size=2, num_workers=workers, **arguments)


def rest_from(state, loader):
    loader.load_state_dict(state)
    return [] if state["finished"] else toys.outcomes(loader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_state_taken_at_any_line(kind, workers):
    loader, seen, states = make(kind, workers), [], {}

    def save():
        state = loader.state_dict()
        key = len(seen), state["position"], state["order"]["drawn"], repr(state["lanes"])
        states[key] = state

    iterator = iter(loader)
    for _ in range(3):
        with at_each_line(save):
            batch = next(iterator)
        seen.append(batch.tolist())
    del iterator
    assert {count for count, *_ in states} == {0, 1, 2}
    for (count, *_), state in states.items():
        assert seen[:count] + rest_from(state, make(kind, workers)) == seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_an_interrupt_at_any_line(kind, monkeypatch):
    # With this module loaded, the search for its streams would add a thousand lines.
    monkeypatch.delitem(sys.modules, "datasets.iterable_dataset", raising=False)
    expected, iterators = toys.outcomes(make(kind, 0)), []
    gc.collect()
    for line in range(1000):
        loader, lines = make(kind, 0), iter(range(line))
        iterator = iter(loader)
        iterators.append(iterator)  # so that no finalizer is interrupted
        seen = [next(iterator).tolist()]

        def interrupt():
            if next(lines, None) is None:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), at_each_line(interrupt):
            next(iterator)
            break
        assert seen + rest_from(loader.state_dict(), make(kind, 0)) == expected, line
        try:
            assert seen + [batch.tolist() for batch in iterator] == expected, line
        except RuntimeError as error:
            assert "This epoch was ended by" in str(error)
    assert 20 < line < 999


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_an_epoch_with_workers_goes_on_after_ctrl_c_at_a_sample_of_lines(kind):
    loader = make(kind, 1, persistent_workers=True)
    expected = toys.outcomes(loader)
    iterator = iter(loader)
    last = count_lines(lambda: next(iterator))
    for line in random.Random(0).sample(range(last), 12):
        iterator, seen = iter(loader), []
        press_ctrl_c_at(line, lambda: seen.append(next(iterator).tolist()))
        assert seen + [batch.tolist() for batch in iterator] == expected, line


def test_a_batch_that_a_framework_holds_in_reserve_is_saved_as_unused_at_any_line():
    loader, counts = make(toys.Map, 1), []
    iterator = iter(loader)
    iterator.epoch.progress.is_read_ahead = True
    next(iterator)
    with at_each_line(lambda: counts.append(loader.state_dict()["batches"])):
        next(iterator)
    assert set(counts) == {0} and loader.state_dict()["batches"] == 1


def test_a_held_signal_comes_at_the_next_wait_or_when_it_is_repeated():
    def work(then):
        signal.raise_signal(signal.SIGINT)
        steps.append("held")
        then()
        steps.append("too late")

    steps = []
    with pytest.raises(KeyboardInterrupt):
        uninterrupted(work, lambda: interruptible(int))
    with pytest.raises(KeyboardInterrupt):
        uninterrupted(work, lambda: (time.sleep(1.1), signal.raise_signal(signal.SIGINT)))
    assert steps == ["held", "held"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("handler", "error"), [(signal.default_int_handler, KeyboardInterrupt), (preempt, Preempted)]
)
def test_a_signal_while_the_sampler_is_drawn_from(workers, handler, error):
    signals = [signal.SIGINT]

    class Sampler:
        def __iter__(self):
            for index in range(20):
                if index == 10 and signals:
                    signal.raise_signal(signals.pop())
                yield index

    first, second = (
        toys.loader(range(20), batch_size=2, sampler=Sampler(), num_workers=workers) for _ in "12"
    )
    seen, before = [], signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(error):
            for batch in first:
                seen += batch.tolist()
    finally:
        signal.signal(signal.SIGINT, before)
    second.load_state_dict(first.state_dict())
    assert seen + [index for batch in second for index in batch.tolist()] == list(range(20))


def test_an_error_of_a_signals_handler_is_not_a_sample_to_skip(box):
    signals = [signal.SIGINT]
    box.fill(lambda index: signal.raise_signal(signals.pop()) if signals else index, 2)
    iterator = iter(safeloader.DataLoader(box, batch_size=2, max_skipped=5))
    before = signal.signal(signal.SIGINT, preempt)
    try:
        with pytest.raises(Preempted), warnings.catch_warnings():
            warnings.simplefilter("error")
            next(iterator)
    finally:
        signal.signal(signal.SIGINT, before)
    assert toys.outcomes(iterator) == [[0, 1]]


def process_state():
    """All that an interrupted call might leave changed in this process."""
    return {
        "collector": gc.isenabled(),
        "handler": signal.getsignal(signal.SIGINT),
        "mask": hasattr(signal, "SIG_BLOCK") and signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "environment": dict(os.environ),
        "filters": list(warnings.filters),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "spawning": multiprocessing.context.get_spawning_popen(),
        "daemon": multiprocessing.current_process().daemon,
        "threads": torch.get_num_threads(),
        "python": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
    }


def count_lines(call):
    lines = []
    with at_each_line(lambda: lines.append(None)):
        call()
    return len(lines)


def press_ctrl_c_at(line, call):
    """Send a real SIGINT as `call` comes to this many lines of safeloader's."""
    lines = itertools.count()
    with (
        contextlib.suppress(KeyboardInterrupt),
        at_each_line(lambda: next(lines) == line and signal.raise_signal(signal.SIGINT)),
    ):
        call()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("workers", "seeding", "tries"), [(0, "batch", 150), (1, "worker", 12), (1, "batch", 6)]
)
@pytest.mark.slow
def test_the_next_epoch_works_after_ctrl_c_at_a_sample_of_lines(workers, seeding, tries):
    loader = make(toys.Map, workers, shuffle=True, seeding=seeding)
    list(loader)
    lines, before = count_lines(lambda: list(loader)), process_state()
    for line in random.Random(0).sample(range(lines), tries):
        press_ctrl_c_at(line, lambda: list(loader))
        assert process_state() == before, line
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(6)), line


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("step", ["building", "iter", "close"])
@pytest.mark.slow
def test_close_leaves_no_process_after_ctrl_c_at_a_sample_of_lines(cold, step):
    """No worker gets as far as importing torch, so many lines can be tried."""
    others, before, loaders = set(multiprocessing.active_children()), process_state(), []
    steps = {
        "building": lambda: loaders.append(make(toys.Map, 1)),
        "iter": lambda: iter(loaders[-1]),
        "close": lambda: loaders[-1].close(),
    }

    def run(around):
        for name, call in steps.items():
            result = around(call) if name == step else call()
            if name == step:
                break
        while loaders:
            loaders.pop().close()
        if step == "building":  # there may be no loader to close, and its worker serves the next
            with make(toys.Map, 1) as loader:
                iter(loader)
        assert set(multiprocessing.active_children()) <= others
        assert process_state() == before
        return result

    run(count_lines)
    lines = range(run(count_lines))
    for line in random.Random(0).sample(lines[-1200:], 60):
        run(functools.partial(press_ctrl_c_at, line))


def are_free(locks):
    with ThreadPoolExecutor(1) as other:  # the locks are reentrant, so this thread cannot tell
        return all(other.map(lambda lock: lock.acquire(blocking=False), locks))


def test_an_interrupt_as_a_lock_is_taken_releases_it(monkeypatch):
    """Python 3.14 runs handlers whenever a compiled call returns. A profiler imitates that."""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 14))
        lock = new_lock()

    def interrupt(frame, event, argument):
        if event == "c_return" and lock._is_owned():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        try:
            sys.setprofile(interrupt)
            lock.__enter__()
        finally:
            sys.setprofile(None)
    assert are_free([lock])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="older Pythons run no handler there")
@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer that sends a signal")
def test_an_interrupt_leaves_no_lock_held():
    """On Python 3.14, about half of these interrupts leave a lock of `threading` held."""
    locks = [new_lock() for _ in range(50)]
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for lock in locks:
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    with lock:
                        pass
    finally:
        signal.signal(signal.SIGVTALRM, handler)
    assert are_free(locks)


class Handler:
    def __call__(self, number, frame):
        raise Preempted


def preempt_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


@pytest.mark.parametrize("handler", [preempt, Handler(), preempt_once])
def test_a_handlers_error_is_not_taken_for_a_bad_sample_or_state(box, handler):
    def interrupted(value=None):
        signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)

    class Sampler(list):
        state_dict = load_state_dict = interrupted

    before = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(Preempted):
            list(safeloader.DataLoader(box.fill(interrupted), max_skipped=99))
        with pytest.raises(Preempted):
            list(safeloader.DataLoader(range(3), sampler=Sampler([0, 1])))
    finally:
        signal.signal(signal.SIGTERM, before)


def test_threads_that_overlap_leave_the_collector_and_the_warning_filters_alone():
    inside, before = [threading.Event(), threading.Event()], [*warnings.filters]

    @without_collector
    def hold(own, until):
        without_warnings(lambda: (own.set(), until(), warnings.warn("hidden", stacklevel=1)))

    first = threading.Thread(target=hold, args=(inside[0], inside[1].wait))
    first.start()
    inside[0].wait()
    hold(inside[1], first.join)
    assert gc.isenabled() and warnings.filters == before
