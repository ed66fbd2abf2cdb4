"""The table behind SharedCache: against a dict, and with writers that die or run out of room."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import linux, posix

from safeloader._containers import table
from safeloader._containers.table import Table
from safeloader._machine import cgroups
from safeloader._transport.memory import system

pytestmark = pytest.mark.usefixtures("memory")
NAME = bytes(range(16))
KEYS = st.integers(0, 40).map(b"%d".__mod__)
STEPS = st.one_of(
    st.tuples(st.just("put"), KEYS, st.binary(max_size=40)),
    st.tuples(st.just("put"), KEYS, st.just(b"")),
    st.tuples(st.just("delete"), KEYS),
    st.tuples(st.just("clear")),
)


def contents(shared):
    keys = shared.keys()
    assert shared.count() == len(keys)
    return {key: shared.get(key).data for key in keys}


@given(st.sampled_from([0, 100, 700, 1 << 20]), st.lists(STEPS, max_size=80))
def test_it_is_a_dict_but_for_what_does_not_fit(size, steps):
    shared, model = Table.create(NAME, size), {}
    for name, *arguments in steps:
        result = getattr(shared, name)(*arguments)
        if name == "clear":
            model.clear()
            assert shared.nbytes == 0 and not shared.is_full
        elif name == "delete":
            assert result == (model.pop(arguments[0], None) is not None)
        elif result.origin:
            model[arguments[0]] = arguments[1]
        else:
            model.pop(arguments[0], None)
            assert shared.is_full and size < 1 << 20
        assert contents(shared) == model and shared.nbytes <= size


@pytest.mark.parametrize("hashed", [0, 0xFFFFFFFF])
def test_keys_with_one_hash_wrap_around_the_slots(monkeypatch, hashed):
    monkeypatch.setattr(table, "_hash", lambda key: hashed)
    shared, model = Table.create(NAME, 1 << 20), {b"%d" % n: bytes(n) for n in range(100)}
    for key, value in model.items():
        shared.put(key, value)
    assert contents(shared) == model and shared.get(b"other") is None


def die_at_line(count, work):
    """Run `work` in a forked process that dies at the count-th line of the table's that it runs."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == count:
            os._exit(9)
        return trace if frame.f_code.co_filename == table.__file__ else None

    def run():
        sys.settrace(trace)
        work()
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return process.exitcode


BEFORE = {b"%d" % n: bytes([n]) * 9 for n in range(6)}  # one more needs new slots
OTHERS = {key: value for key, value in BEFORE.items() if key != b"0"}
WRITES = {
    "a new key": (lambda shared: shared.put(b"new", b"value"), BEFORE | {b"new": b"value"}),
    "a new value": (lambda shared: shared.put(b"0", b"value"), BEFORE | {b"0": b"value"}),
    "too large": (lambda shared: shared.put(b"0", bytes(1 << 17)), OTHERS),
    "delete": (lambda shared: shared.delete(b"0"), OTHERS),
    "clear": (lambda shared: shared.clear(), {}),
}


@posix
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.slow
def test_a_writer_that_dies_at_any_line_has_done_everything_or_nothing(name):
    write, after = WRITES[name]
    for count in itertools.count():
        shared = Table.create(NAME, 1 << 16)
        for key, value in BEFORE.items():
            shared.put(key, value)
        status = die_at_line(count, lambda: write(shared))
        unrepaired = {key: shared.get(key).data for key in shared.keys()}  # noqa: SIM118
        assert unrepaired in ([BEFORE, after] if status else [after])
        more = {b"more%d" % n: b"x" for n in range(20)}
        for key, value in more.items():
            shared.put(key, value)
        assert contents(shared) == unrepaired | more
        if status != 9:
            break
    assert status == 0 and count > 5


@posix
@pytest.mark.slow
def test_an_interrupt_at_any_call_frees_the_lock():
    for count in itertools.count():
        shared, events = Table.create(NAME, 1 << 16), itertools.count()

        def interrupt(frame, event, argument):
            if event in ("call", "c_return") and next(events) == count:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            shared.put(b"key", b"value")
            sys.setprofile(None)
        assert die_at_line(-1, lambda: shared.put(b"theirs", b"")) == 0
        shared.put(b"ours", b"")
        assert {b"key": b"value"} | contents(shared) == {
            b"key": b"value",
            b"theirs": b"",
            b"ours": b"",
        }
        if next(events) <= count:
            break
    assert count > 20


def test_a_clear_in_the_middle_of_a_read_is_noticed():
    for count in itertools.count():
        shared, lines = Table.create(NAME, 1 << 16), itertools.count()
        shared.put(b"key", b"old")

        def trace(frame, event, argument):
            if event == "line" and next(lines) == count:
                shared.clear()
                shared.put(b"\xff" * 3, b"\xff" * 1000)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            value = shared.get(b"key")
        finally:
            sys.settrace(earlier)
        assert value is None or value.data == b"old"
        if next(lines) <= count:
            break


def test_a_full_disk_makes_it_full_until_it_is_cleared(monkeypatch):
    def write_half(handle, offset, data, write=system.write):
        write(handle, offset, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    shared = Table.create(NAME, 1 << 20)
    shared.put(b"kept", b"1")
    with monkeypatch.context() as patch:
        patch.setattr(system, "write", write_half)
        shared.put(b"lost", b"2")
        assert Table.create(NAME, 1 << 20) is None
    shared.put(b"not tried", b"3")
    assert shared.is_full and contents(shared) == {b"kept": b"1"}
    shared.clear()
    shared.put(b"again", b"4")
    assert contents(shared) == {b"again": b"4"}


@linux
def test_it_stops_before_memory_runs_out(monkeypatch, memory):
    monkeypatch.setattr(cgroups, "spare_memory", lambda with_swap: 100 << 20)
    shared = Table.create(NAME, 64 << 20)
    for number in range(20):
        shared.put(b"%d" % number, bytes(1 << 20))
    assert shared.count() == (15 if memory == "default" else 20)


@linux
def test_clear_gives_the_memory_back():
    shared = Table.create(NAME, 64 << 20)
    shared.put(b"key", bytes(8 << 20))
    shared.clear()
    assert os.fstat(shared.file.handle).st_blocks * 512 < 4 << 20


def test_another_table_is_not_opened():
    shared = Table.create(NAME, 1 << 16)
    assert Table.open(NAME, shared.file) and Table.open(bytes(16), shared.file) is None


def test_a_write_from_inside_a_write_raises_and_does_not_hang():
    shared = Table.create(NAME, 1 << 16)
    with pytest.raises(RuntimeError, match="signal handler"):
        shared.file.exclusively(shared.clear)
    shared.put(b"key", b"value")
    assert contents(shared) == {b"key": b"value"}
