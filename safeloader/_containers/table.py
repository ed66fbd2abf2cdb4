"""A hash table in shared memory that any process can read and fill, and that survives their deaths.

This is the storage behind `SharedCache`. Its keys and values are bytes. It is one shared file,
which is used from the front:

    | header | slots | record | record | larger slots | record | ... END      (no pages yet)      |
       |                 ^                ^   |
       |                 '----------------|---'   a slot holds the offset of a record
       '------------- SLOTS --------------'

A *record* is a key and its value. The *slots* are a hash table with linear probing. They are in the
file too, so a process that opens the table has nothing to build, and keeps nothing for an entry.

**Nothing is changed until it is cleared, except single words.** A writer appends what it has to
say beyond `END`, where nobody looks. Then it moves `END`, and last it stores one aligned word that
makes the new thing visible: a slot for a record, or `SLOTS` for a larger set of slots. A writer
that dies at any point has thus done everything or nothing, and has at worst wasted some room. The
price is that the room of a replaced or deleted value comes back only with `clear`.

**Writers take turns** under a lock that the system releases when its holder dies. The counts of
entries and of used slots take a second word to update. So a writer sets `BUSY` while it works, and
a writer that finds `BUSY` set counts the slots again.

**Readers take no lock**, so they never wait, for a writer or for each other. Only `clear` can take
memory from under a reader. It adds one to `CLEARS` before it does so. A reader that finds that word
changed after it has read throws away what it got, and reads again.

**Running out is no error.** Records and slots are appended with a system call, which fails where a
write through the mapping would kill the process. The table is then full, and keeps what it has.
"""

from __future__ import annotations

import errno
import mmap
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from safeloader._interrupts import raise_if_from_handler
from safeloader._machine import cgroups
from safeloader._transport.backends import EXHAUSTED, uses_memfd
from safeloader._transport.memory import MemoryMap, SharedFile

_T = TypeVar("_T")

# The header begins with the table's name, and goes on with these 64-bit words.
NAME_BYTES = 16
_LAYOUT = 2  # which version of this file, and of `entries.py`, made the table
_END = 3  # the offset of the first byte that is not in use
_SLOTS = 4  # the offset of the current slots, or 0 in an empty table
_COUNT = 5  # the number of entries
_USED = 6  # the number of slots that are not empty
_BUSY = 7  # 1 while a writer is at work, and after one has died
_CLEARS = 8  # how often the table has been cleared
_DELETIONS = 9  # how often `delete` has been called
_FULL = 10  # 1 once a value has been refused
_STARVED = 11  # 1 once the system has had no room, after which nothing more is tried
_HEADER_BYTES = 128
_THIS_LAYOUT = 2

# A set of slots is a word that gives their number, a power of two, and then a word for each.
_EMPTY, _DELETED = 0, 1  # any other value of a slot is the offset of a record
_FEWEST_SLOTS = 8
# A record is its key's hash, the sizes of its key and value, the two themselves, and padding.
_RECORD = struct.Struct("=IIQ")

# Linux would grant memory until it had to kill a process. So the table looks at what is left after
# every so many bytes, and stops early enough to leave the rest of the program some.
_LOOK_EVERY = 16 << 20
_LEAVE_FREE = 256 << 20


class Value(NamedTuple):
    """A copy of a value's bytes, and where in the table they are stored.

    `origin` is the table's count of clears and the record's offset, which together identify the
    record. It is None if the table had no room for the value.
    """

    data: bytes
    origin: tuple[int, int] | None = None


class Table:
    """This process's view of a table. Make one with `create`, or with `open` from its file."""

    def __init__(self, file: SharedFile) -> None:
        self.file = file
        self._mapping = MemoryMap(file)
        self._bytes = memoryview(self._mapping.buffer).cast("B")
        self._words = self._bytes.cast("Q")

    @classmethod
    def create(cls, name: bytes, size: int) -> Table | None:
        """Make an empty table that holds up to `size` bytes, or return None if there is no room.

        If the system refuses a file or a mapping of that size, the table is made smaller.
        """
        header = struct.pack(f"={NAME_BYTES}sQQ", name, _THIS_LAYOUT, _HEADER_BYTES)
        size = min(size, 1 << 44)  # no machine can map much more
        while True:
            try:
                file = SharedFile(_HEADER_BYTES + size // 8 * 8)
                file.write_unchecked(0, memoryview(header.ljust(_HEADER_BYTES, b"\0")))
                return cls(file)
            except OSError as error:
                if error.errno not in EXHAUSTED:
                    raise
                if size < mmap.PAGESIZE:
                    return None
                size //= 2

    @classmethod
    def open(cls, name: bytes, file: SharedFile) -> Table | None:
        """Return the table in this file, or None if the file holds no table of that name."""
        table = cls(file)
        is_same = table._bytes[:NAME_BYTES] == name and table._words[_LAYOUT] == _THIS_LAYOUT
        return table if is_same else None

    # ---- Reading ----

    @property
    def nbytes(self) -> int:
        """The bytes in use, for records and for slots."""
        return self._words[_END] - _HEADER_BYTES

    @property
    def is_full(self) -> bool:
        """Whether a value has been refused since the table was last cleared."""
        return bool(self._words[_FULL])

    @property
    def removals(self) -> int:
        """A number that rises with each call of `delete` or `clear`, in any process."""
        return self._words[_CLEARS] + self._words[_DELETIONS]

    def count(self) -> int:
        """Return the number of entries."""
        if self._words[_BUSY]:  # wait for that writer, or count again if it has died
            return self._write(lambda: self._words[_COUNT])
        return self._words[_COUNT]

    def get(self, key: bytes, earlier: Value | None = None) -> Value | None:
        """Return a copy of the key's value, or None if the table lacks the key.

        `earlier` is a result that the caller has kept. If the key still has the same record,
        `earlier` is returned and nothing is copied.
        """
        return self._read(self._value_of, key, earlier)

    def keys(self) -> list[bytes]:
        """Return the keys, in the order in which their values were stored."""
        return self._read(lambda: [self._key_at(at) for at in np.sort(self._records()).tolist()])

    def _read(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Return `work(*arguments)`, calling it again if the table was cleared while it ran."""
        words = self._words
        while True:
            clears = words[_CLEARS]
            try:
                result = work(*arguments)
            except Exception as error:  # after a clear, any bytes may stand for an offset or size
                raise_if_from_handler(error)
                if words[_CLEARS] == clears:
                    raise
            else:
                if words[_CLEARS] == clears:
                    return result

    def _value_of(self, key: bytes, earlier: Value | None) -> Value | None:
        if record := self._find(key)[1]:
            origin = self._words[_CLEARS], record
            if earlier and earlier.origin == origin:
                return earlier
            start = record + _RECORD.size + len(key)
            end = start + _RECORD.unpack_from(self._bytes, record)[2]
            if end <= self._words[_END]:  # false only after a clear, when the size may be huge
                return Value(self._bytes[start:end].tobytes(), origin)
        return None

    def _key_at(self, record: int) -> bytes:
        start = record + _RECORD.size
        end = start + _RECORD.unpack_from(self._bytes, record)[1]
        return self._bytes[start : min(end, self._words[_END])].tobytes()

    def _find(self, key: bytes) -> tuple[int, int]:
        """Return the key's slot, as an index into `_words`, and the offset of its record.

        For a key that is not there, return the empty slot that it would take, and 0.
        """
        words, data, hashed = self._words, self._bytes, _hash(key)
        clears = words[_CLEARS]
        if not (first := words[_SLOTS] // 8):
            return 0, 0
        size, first = words[first], first + 1
        at = hashed * size >> 32
        while words[_CLEARS] == clears:  # some slots are always empty, which ends the search
            record = words[first + at]
            if record == _EMPTY:
                return first + at, 0
            if record != _DELETED and _RECORD.unpack_from(data, record)[:2] == (hashed, len(key)):
                start = record + _RECORD.size
                if data[start : start + len(key)] == key:
                    return first + at, record
            at = (at + 1) % size
        return 0, 0

    def _slots(self) -> np.ndarray[Any, Any]:
        """Return the current slots as an array over the table's own memory."""
        if not (offset := self._words[_SLOTS]):
            return np.zeros(0, np.int64)
        size = min(self._words[offset // 8], max(0, self._words[_END] - offset) // 8)
        return np.frombuffer(self._bytes, np.int64, size, offset + 8)

    def _records(self) -> np.ndarray[Any, Any]:
        """Return the offsets of the entries' records."""
        slots = self._slots().copy()  # a writer may change them meanwhile
        return np.compress(slots > _DELETED, slots)

    # ---- Writing ----

    def put(self, key: bytes, value: bytes) -> Value:
        """Store a value, and return it as `get` would.

        If it does not fit, remove the key's old value, and mark the table full.
        """
        padding = bytes(-(len(key) + len(value)) % 8)
        record = b"".join([_RECORD.pack(_hash(key), len(key), len(value)), key, value, padding])
        return Value(value, self._write(self._put, key, record))

    def delete(self, key: bytes) -> bool:
        """Remove a key, and return whether it was there."""
        return self._write(self._delete, key)

    def clear(self) -> None:
        """Remove every entry, and on Linux give their memory back to the system."""
        self._write(self._clear)

    def _write(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Call `work(*arguments)` as the only writer."""
        result: _T = self.file.exclusively(self._as_writer, work, arguments)
        return result

    def _as_writer(self, work: Callable[..., _T], arguments: tuple[Any, ...]) -> _T:
        """Call `work` with `BUSY` set, first repairing the counts if a writer was cut off."""
        words = self._words
        if words[_BUSY]:  # the last writer was killed or interrupted
            if words[_SLOTS]:
                words[_COUNT], words[_USED] = len(self._records()), len(self._slots().nonzero()[0])
            else:
                self._clear()
        words[_BUSY] = 1
        result = work(*arguments)
        words[_BUSY] = 0
        return result

    def _put(self, key: bytes, record: bytes) -> tuple[int, int] | None:
        """Append a record and point the key's slot at it. Return its origin, or None if no room."""
        words = self._words
        slot, old = self._find(key)
        if old and self._bytes[old : min(old + len(record), words[_END])].tobytes() == record:
            return words[_CLEARS], old  # as when two workers have made the same sample at once
        # A new key needs new slots if the table has none, or if two thirds of them are used.
        if not old and (not slot or 3 * words[_USED] >= 2 * words[words[_SLOTS] // 8]):
            slot = self._find(key)[0] if self._grow(len(record)) else 0
        if slot and (offset := self._append(record)):
            words[slot] = offset
            if not old:
                words[_COUNT] += 1
                words[_USED] += 1
            return words[_CLEARS], offset
        words[_FULL] = 1
        if old:
            words[slot] = _DELETED
            words[_COUNT] -= 1
        return None

    def _delete(self, key: bytes) -> bool:
        slot, old = self._find(key)
        self._words[_DELETIONS] += 1
        if old:
            self._words[slot] = _DELETED
            self._words[_COUNT] -= 1
        return bool(old)

    def _clear(self) -> None:
        words = self._words
        words[_SLOTS] = 0
        words[_CLEARS] += 1
        words[_COUNT] = words[_USED] = words[_FULL] = words[_STARVED] = 0
        words[_END] = _HEADER_BYTES
        self._mapping.discard(mmap.PAGESIZE, self.file.size - mmap.PAGESIZE)

    def _grow(self, then: int) -> bool:
        """Append a new set of slots and switch to it. Return whether there was room.

        `then` is the size of the record that is about to be appended, which must fit too. At most
        half of the new slots are in use, and the deleted keys are left behind.
        """
        size = max(_FEWEST_SLOTS, 1 << (2 * self._words[_COUNT]).bit_length())
        if not self._fits(8 * (1 + size) + then):
            return False
        records = self._records()
        block = _new_slots(size, records, np.frombuffer(self._bytes, np.uint32)[records // 4])
        if offset := self._append(block):
            self._words[_SLOTS] = offset
            self._words[_USED] = len(records)
        return bool(offset)

    def _fits(self, size: int) -> bool:
        return not self._words[_STARVED] and self._words[_END] + size <= self.file.size

    def _append(self, data: bytes | memoryview) -> int:
        """Write `data` at the end, and return its offset, or 0 if there is no room for it."""
        offset = self._words[_END]
        if not self._fits(len(data)):
            return 0
        try:
            if (offset + len(data)) // _LOOK_EVERY > offset // _LOOK_EVERY:
                _require_spare_memory(len(data))
            self.file.write_unchecked(offset, memoryview(data))
        except OSError as error:
            if error.errno not in EXHAUSTED:
                raise
            self._words[_STARVED] = 1
            return 0
        self._words[_END] = offset + len(data)
        return offset


def _hash(key: bytes) -> int:
    """Return 32 bits that are the same in every process. The top ones choose the key's slot."""
    return zlib.crc32(key) * 0x9E3779B1 & 0xFFFFFFFF


def _new_slots(
    size: int, records: np.ndarray[Any, Any], hashes: np.ndarray[Any, Any]
) -> memoryview:
    """Return the bytes of a set of `size` slots that holds these records, which have these hashes.

    This is linear probing, done for all records at once. The records are sorted by the slot that
    their hash chooses. Each takes that slot, or the slot after the previous record's if that is
    further on. So the choices 2, 2, 3, 7 give the slots 2, 3, 4, 7. Records that run off the end
    take the first empty slots.
    """
    records = records[np.argsort(hashes)]
    places, steps = np.sort(hashes).astype(np.int64) * size >> 32, np.arange(len(records))
    places -= steps
    np.maximum.accumulate(places, out=places)
    places += steps
    inside = int(np.searchsorted(places, size))
    block = np.zeros(1 + size, np.int64)
    block[0], slots = size, block[1:]
    slots[places[:inside]] = records[:inside]
    at = 0
    for record in records[inside:]:
        while slots[at] != _EMPTY:
            at += 1
        slots[at] = record
    return block.data.cast("B")


def _require_spare_memory(size: int) -> None:
    """Raise ENOMEM if taking `size` more bytes would leave less than `_LEAVE_FREE` of memory."""
    spare = cgroups.spare_memory(with_swap=False) if uses_memfd() else None
    if spare is not None and spare < size + _LEAVE_FREE:
        raise OSError(errno.ENOMEM, "little memory is left")
