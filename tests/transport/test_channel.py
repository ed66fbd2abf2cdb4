"""The channel and the shared files that it carries, with both ends in one process."""

import errno
import os
import pickle
import socket
import sys
import threading

import pytest

from safeloader._transport import memory
from safeloader._transport.channel import Channel, socket_pair
from safeloader._transport.memory import MemoryMap, SharedFile, collect_files, with_files

BACK_ENDS = {
    "default": {},
    "files": {"SAFELOADER_MEMORY": "files"},
    "tcp": {"SAFELOADER_CHANNEL": "tcp"},
}
with_descriptors = pytest.mark.skipif(sys.platform == "win32", reason="passes memory by name")


@pytest.fixture(params=BACK_ENDS if sys.platform == "linux" else ["default"])
def ends(request, monkeypatch):
    for name in ("SAFELOADER_MEMORY", "SAFELOADER_CHANNEL"):
        monkeypatch.setenv(name, BACK_ENDS[request.param].get(name, ""))
    ours, theirs = socket_pair()
    with ours, theirs:
        yield Channel(ours), Channel(theirs)


def receive(channel, count=1):
    messages = []
    while len(messages) < count:
        messages += channel.receive()
    return messages


def holding(data):
    file = SharedFile(len(data))
    file.write(0, memoryview(data))
    return file


def as_another_process():
    """Forget the open files, so that what arrives is not taken for the sender's own object."""
    memory._open_files.clear()


def test_no_thread_starts_for_a_message_that_fits(ends, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda self: pytest.fail("a thread started"))
    for size in (0, 100, 60_000):
        ends[0].send(bytes(size))
        assert receive(ends[1]) == [bytes(size)]


def test_tcp_sends_at_once(ends):
    delays = [
        not end.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        for end in ends
        if end.socket.family == socket.AF_INET
    ]
    is_tcp = sys.platform == "win32" or os.environ["SAFELOADER_CHANNEL"] == "tcp"
    assert delays == [False, False] * is_tcp


def test_two_busy_ends_neither_block_nor_reorder(ends):
    file = holding(b"late")
    messages = [os.urandom(size) for size in (9 << 20, 3, 300_000, 0)]
    for end in ends:
        for message in [*messages, file]:
            end.send(message)
    as_another_process()
    for end in ends:
        *arrived, last = receive(end, 5)
        assert arrived == messages and MemoryMap(last).buffer.raw == b"late"


def test_the_end_of_a_conversation(ends):
    ends[0].send("last")
    assert receive(ends[1]) == ["last"]
    ends[0].hang_up()
    ends[0].send("dropped")
    with pytest.raises(EOFError):
        ends[1].receive()


def test_a_file_is_shared_and_a_private_mapping_is_not(ends):
    file = holding(b"abcd")
    ends[0].send([file, file])
    as_another_process()
    ((first, second),) = receive(ends[1])
    assert first is second is not file
    MemoryMap(first, private=True).buffer[0] = b"x"
    MemoryMap(first).buffer[1] = b"y"
    assert MemoryMap(file).buffer.raw == b"aycd"


def test_many_files_in_one_message(ends):
    files = [holding(b"%d" % number) for number in range(210 if sys.platform != "darwin" else 50)]
    ends[0].send(files)
    as_another_process()
    (arrived,) = receive(ends[1])
    assert [int(MemoryMap(file).buffer.raw) for file in arrived] == list(range(len(files)))


def test_a_file_inside_another_pickle(ends):
    file = holding(b"inner")
    _, found = collect_files(pickle.dumps, [file])
    assert found == [file] and type(with_files(pickle.dumps, 1)) is bytes
    ends[0].send(with_files(pickle.dumps, file))
    as_another_process()
    (data,) = receive(ends[1])
    assert MemoryMap(pickle.loads(data)).buffer.raw == b"inner"


def test_a_file_that_its_sender_has_closed(ends):
    """A descriptor keeps it alive. A name must give an error, and never other memory."""
    ends[0].send(holding(b"gone"))
    other = holding(b"next")
    (file,) = receive(ends[1])
    if ends[0].socket.family == socket.AF_INET:
        with pytest.raises(FileNotFoundError):
            MemoryMap(file)
    else:
        assert MemoryMap(file).buffer.raw == b"gone" != MemoryMap(other).buffer.raw


@with_descriptors
def test_no_room_for_a_descriptor(ends):
    import resource

    ends[0].send(("text", file := holding(b"a")))
    as_another_process()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        ((text, lost),) = receive(ends[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (text, lost.size) == ("text", file.size)
    with pytest.raises(OSError, match="ulimit -n") as caught:
        MemoryMap(lost)
    assert caught.value.errno == errno.EMFILE


@with_descriptors
def test_nothing_stays_open_or_is_inherited(ends):
    before = len(os.listdir("/dev/fd"))
    ends[0].send(file := holding(b"a"))
    as_another_process()
    (arrived,) = receive(ends[1])
    assert not os.get_inheritable(arrived.handle) and not os.get_inheritable(file.handle)
    buffer = MemoryMap(arrived).buffer
    del file, arrived
    assert len(os.listdir("/dev/fd")) == before and buffer.raw == b"a"
