"""An object of the script's top level is the worker's own where a copy of it would be broken."""

import calendar
import functools
import operator
import os
import pickle
import tempfile
import threading
import weakref
import zipfile

import pytest
from app import unsendable
from app.forked import ours, run_scenarios, scenario

try:
    from PIL import ImageFont
except ImportError:
    FONTS = None
else:
    FONTS = {"small": ImageFont.load_default(10)}

FILES = [calendar.__file__, functools.__file__, operator.__file__, pickle.__file__]
SHARDS = [os.open(path, os.O_RDONLY) for path in FILES * 8]
SIZES = [20, 16]  # numbers that happen to be those of open files
REPEATS = 1
OPENED = {}
ARCHIVES = {}
SESSION = {"lock": threading.Lock(), "seen": []}


class Reader:
    first = os.open(FILES[2], os.O_RDONLY)

    def __init__(self, path):
        self.descriptor, self.size = os.open(path, os.O_RDONLY), 20

    def read(self):
        return os.pread(self.descriptor, self.size, 0), os.pread(self.first, 20, 0)


class Database:
    def __init__(self, value):
        self.gain = 1
        self.open(value)

    def open(self, value):
        self.name, self.connection = value, unsendable.connect()
        self.connection.execute("create table t as select ?", (value,))

    def __getstate__(self):
        return {**vars(self), "connection": None}

    def read(self):
        return self.connection.execute("select * from t").fetchone()[0] * self.gain * REPEATS


class Lazy(Database):
    def read(self):
        if self.connection is None:
            self.open(self.name)
        return super().read()


class Key:
    pass


class Vocabulary:
    WORDS = {}
    LETTERS = {}


READER, DATABASE, LAZY, KEY = Reader(FILES[1]), Database("a"), Lazy("a"), Key()
NAMES = weakref.WeakKeyDictionary({KEY: "key"})


@scenario
def descriptors():
    yield lambda: ([os.pread(each, 30, 0) for each in SHARDS], READER.read(), SIZES)
    for size in range(21, 25):  # one of them is open on the file that the worker's 20 is
        READER.size = SIZES[0] = size
        yield lambda: (READER.read(), SIZES)


@scenario
def a_pickle_that_drops_a_connection():
    global REPEATS
    yield lambda: (DATABASE.read(), LAZY.read())
    DATABASE.gain = REPEATS = 2
    LAZY.open("b")
    yield lambda: (DATABASE.read(), LAZY.read())


@scenario
def a_font():
    if FONTS is None:
        pytest.skip("needs Pillow")
    yield lambda: FONTS["small"].getbbox("word")


@scenario
def a_weak_dictionary():
    yield lambda: NAMES[KEY]
    later = Key()
    NAMES[later] = "later"
    yield lambda: (NAMES[KEY], NAMES[later], len(NAMES))


@scenario
def a_large_class_attribute_that_is_read_by_a_computed_name():
    vocabulary = Vocabulary()
    Vocabulary.WORDS = dict.fromkeys(range(50_000))
    Vocabulary.LETTERS.update(Vocabulary.WORDS)
    for name in ("WORDS", "LETTERS"):
        yield lambda: len(getattr(vocabulary, name))
        get = operator.attrgetter(name)
        with pytest.raises(pickle.PicklingError, match=rf"top_level.py:\d+: Vocabulary.{name} was"):
            ours(lambda: len(get(vocabulary)))
    yield lambda: len(vocabulary.WORDS)


@scenario
def a_flag_that_is_set_on_the_line_of_its_condition():
    from app import flags

    flags.set_up(fast=True)
    yield lambda: (calendar.SUNDAY, calendar.FRIDAY)


@scenario
def a_container_that_the_script_fills_with_handles():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("train", "test"):
            with zipfile.ZipFile(f"{folder}/{name}", "w") as archive:
                archive.writestr("text", name)
            ARCHIVES[name] = zipfile.ZipFile(f"{folder}/{name}")
        assert ours(lambda: ARCHIVES["test"].read("text")) == ["b'test'"] * 2


def opened(name):
    if name not in OPENED:
        OPENED[name] = unsendable.connect()
    return sorted(OPENED)


def connected(function):
    connection = None

    @functools.wraps(function)
    def wrapper():
        nonlocal connection
        was_open, connection = connection is not None, unsendable.connect()
        return was_open, function(connection)

    return wrapper


@connected
def connect(connection, held={}):  # noqa: B006
    held[len(held)] = connection
    return len(held) - 1


@scenario
def what_workers_opened_is_not_left_for_the_next_dataset():
    opened("trainer")
    for name in ("train", "validation"):
        assert ours(lambda: opened(name)) == [repr([name])] * 2
    connect()
    for _ in range(2):
        got = ours(connect)
        assert got == ["(False, 0)", "(True, 1)"], got


@scenario
def an_own_object_is_renewed():
    def read():
        SESSION["seen"].append(1)
        SESSION[len(SESSION)] = None
        return list(SESSION), SESSION["seen"]

    SESSION["split"] = "train"
    yield read
    del SESSION["split"]
    yield read


if __name__ == "__main__":
    run_scenarios()
