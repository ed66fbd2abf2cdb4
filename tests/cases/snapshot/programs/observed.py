"""State in odd places. A worker has the trainer's value for each, or an error that names it."""

import builtins
import codecs
import collections
import contextvars
import dataclasses
import functools
import importlib
import itertools
import multiprocessing
import operator
import random
import sys
import tempfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from app import config, tables, unsendable
from app.forked import Holder, loader, ours, run_scenarios, scenario

import safeloader


class Borg:
    shared = {}

    def __init__(self):
        self.__dict__ = self.shared


class Meta(type):
    level = 1


class Outer(metaclass=Meta):
    class Inner:
        level = 1

    @property
    def level(self):
        return 1


class Loud:
    def say(self):
        return "loud"


class Quiet:
    def say(self):
        return "quiet"


@dataclasses.dataclass(frozen=True)
class Frozen:
    level: int = 1


@functools.singledispatch
def kind(value):
    return "any"


def keyword(*, level=1):
    return level


Pair = collections.namedtuple("Pair", "left right")
BORG, SPEAKER, FROZEN, PAIR = Borg(), Loud(), Frozen(), Pair([1], 2)
RECENT, COUNTS = collections.deque([1], maxlen=2), collections.Counter("a")
ORDERED, PLAIN = collections.OrderedDict(a=1, b=2), {"a": 1, "b": 2}
BYTES, TENSOR, ZERO, ONE = bytearray(b"ab"), torch.zeros(2), 0.0, 1
TICKETS, NAMES = itertools.count(), iter(["a", "b", "c", "d", "e"])
SPLIT = contextvars.ContextVar("split", default="train")
RNG = random.Random(0)
DRAW = RNG.random
NET = torch.nn.Linear(1, 1)
FIRST = SECOND = [1]
PROXY = types.MappingProxyType(PLAIN)


@scenario
def containers():
    def read():
        return RECENT, COUNTS, ORDERED, PLAIN, PROXY, BYTES, PAIR, TENSOR, ZERO, ONE

    global ZERO, ONE
    yield read
    RECENT.extend([2, 3])
    COUNTS.update("ab")
    ORDERED.move_to_end("a")
    PLAIN["a"] = PLAIN.pop("a")
    BYTES[0], TENSOR[0], ZERO, ONE = 120, 5, -0.0, True
    PAIR.left.append(2)
    yield read


@scenario
def classes_and_functions():
    def read():
        levels = Meta.level, Outer.Inner.level, Outer().level, FROZEN.level, keyword()
        return levels, SPEAKER.say(), kind(1), vars(Borg()), vars(BORG)

    yield read
    Meta.level = Outer.Inner.level = BORG.level = 2
    Outer.level = property(lambda self: 3)
    SPEAKER.__class__ = Quiet
    object.__setattr__(FROZEN, "level", 4)
    keyword.__kwdefaults__["level"] = 5
    kind.register(int, lambda value: "int")
    yield read
    Loud.say.__code__ = Quiet.say.__code__
    yield lambda: Loud().say()


@scenario
def things_that_move_on():
    for _ in range(2):
        next(TICKETS), next(NAMES), DRAW()
        SPLIT.set(SPLIT.get() + "!")
        with torch.no_grad():
            NET.bias += 1
        yield lambda: (
            next(TICKETS),
            next(NAMES),
            DRAW(),
            RNG.random(),
            SPLIT.get(),
            NET.bias.item(),
        )


@scenario
def identity():
    def read():
        FIRST.append(0)
        return FIRST, SECOND, FIRST is SECOND, held is config.OPTIONS

    global SECOND
    held = config.OPTIONS
    yield read
    SECOND = [*FIRST]
    yield read


@scenario
def modules_that_have_no_file():
    builtins.VERBOSE = 3
    sys.modules["options"] = types.ModuleType("options")
    sys.modules["options"].size = 4

    def read():
        import options

        return VERBOSE, options.size  # noqa: F821

    yield read
    del builtins.VERBOSE, sys.modules["options"]
    yield lambda: (hasattr(builtins, "VERBOSE"), "options" in sys.modules)


@scenario
def a_module_that_is_imported_by_a_computed_name():
    def read():
        module = importlib.import_module("".join(["app.", "plu", "gin"]))
        return module.LEVEL, tables.REGISTERED

    plugin = importlib.import_module("app.plugin")
    for plugin.LEVEL in (2, 3):
        yield read


def unseen(name):
    """Make a function that reads a name in `app.tables` in a way that no analysis can follow."""
    return functools.partial(operator.attrgetter(name), tables)


def total(get):
    return lambda: int(np.sum(get()))


@scenario
def a_large_value_that_is_read_unseen():
    for name in ("FEATURES", "ROWS"):
        yield total(unseen(name))
        getattr(tables, name)[0] = 5
        with pytest.raises(safeloader.PicklabilityError, match=rf"app\.tables\.{name} was not"):
            ours(total(unseen(name)))
    yield lambda: (tables.FEATURES[0], tables.ROWS[0])


@scenario
def a_large_value_that_nothing_reads_is_not_copied():
    numbers = loader(Holder(lambda: tables.REGISTERED))
    assert len(list(numbers)) == 2 and numbers.stats().shared_bytes < tables.FEATURES.nbytes


@scenario
def a_flag_goes_with_its_set_up_or_not_at_all():
    tables.encode("a"), tables.count()
    yield lambda: (tables.encode("abc"), tables.count())
    codecs.unregister(tables.find_codec)


@scenario
def a_handle_that_was_replaced_is_not_the_workers_own():
    yield lambda: tables.DATABASE.execute("select 1").fetchone()
    tables.OTHER = unsendable.connect()
    with pytest.raises(safeloader.PicklabilityError, match=r"observed.py:\d+: app.tables.OTHER"):
        ours(lambda: tables.OTHER.total_changes)


class FailsToLoad:
    def __reduce__(self):
        return operator.truediv, (1, 0)


@scenario
def a_value_that_fails_to_load_harms_no_other():
    config.COMPUTED, config.SIZE = FailsToLoad(), 77
    yield lambda: config.SIZE
    with pytest.raises(safeloader.PicklabilityError, match=r"config.COMPUTED.*ZeroDivisionError"):
        ours(lambda: str(config.COMPUTED))
    config.COMPUTED = None


@scenario
def a_copy_never_deletes_the_trainers_file():
    global scratch
    with tempfile.NamedTemporaryFile() as scratch:
        for _ in range(2):
            yield lambda: config.SIZE
        assert Path(scratch.name).exists()


@scenario
def mocks():
    global CALLED
    CALLED = mock.MagicMock(return_value=3, size=4)
    CALLED(threading.Lock())
    yield lambda: (CALLED(), CALLED.size)
    with mock.patch("random.random", side_effect=[0.1, 0.2]):
        yield lambda: random.random()
    with mock.patch.object(Path, "exists", autospec=True, return_value="surely"):
        yield lambda: Path("missing").exists()
    yield lambda: Path("missing").exists()


@scenario
def a_shared_value_in_a_global():
    global COUNTER

    def count():
        with COUNTER.get_lock():
            COUNTER.value += 1

    COUNTER = multiprocessing.get_context("fork").Value("i", 0)
    ours(count)
    assert COUNTER.value == 2


class Store:
    def open(self, name):
        self.connection = unsendable.connect(name)

    def reopen(self, name):
        self.open(name)


STORE = Store()
STORE.open(":memory:")
LINKED = Store()
LINKED.link = None
TOUCH = False


@functools.cache
def cached(value):
    return value


cached.scale = 1


@scenario
def a_handle_that_a_method_has_replaced():
    STORE.reopen(":memory:")
    with pytest.raises(safeloader.PicklabilityError, match=r"STORE\.connection"):
        ours(lambda: STORE.connection.total_changes)


@scenario
def a_handle_that_was_given_is_not_made_on_first_use():
    def read():
        LINKED.link = LINKED.link or unsendable.connect()
        return LINKED.link.total_changes

    LINKED.link = unsendable.connect()
    with pytest.raises(safeloader.PicklabilityError, match=r"LINKED\.link"):
        ours(read)


@scenario
def a_generator_starts_each_epoch_where_the_trainers_is():
    for _ in range(2):
        yield lambda: next(tables.NUMBERS)
    next(tables.NUMBERS)
    with pytest.raises(safeloader.PicklabilityError, match="NUMBERS"):
        ours(lambda: next(tables.NUMBERS))


@scenario
def a_setter_of_a_compiled_object_stops_the_run():
    tables.TRACED.set_trace_callback(None)
    with pytest.raises(
        safeloader.PicklabilityError, match=r"observed.py:\d+: .*set_trace_callback"
    ):
        ours(lambda: tables.TRACED.total_changes, pickling="warn")
    yield lambda: tables.TRACED.total_changes  # with pickling="quiet"


@scenario
def a_switch_that_workers_may_turn_off_is_no_flag_of_set_up():
    global TOUCH

    def read():
        global TOUCH
        if TOUCH:
            try:
                pytest.approx(1)
            except TypeError:
                TOUCH = False
        return TOUCH

    TOUCH = True
    yield read


@scenario
def a_docstring_and_a_name_that_is_added_to_sys():
    keyword.__doc__, sys.is_testing = "A prompt.", True
    yield lambda: (keyword.__doc__, getattr(sys, "is_testing", False))


@scenario
def attributes_of_a_cached_function():
    for cached.scale in (2, 3):
        yield lambda: cached.scale
        cached(1)


@scenario
def subclasses_that_only_their_base_knows():
    plugins = []
    for name in ("First", "Second", "Third"):
        plugins.append(type(name, (Loud,), {}))
        yield lambda: [cls.__name__ for cls in Loud.__subclasses__()]


class Lazy:
    """Makes five handles on first use, each in another way."""

    def __init__(self):
        self.__pool, self._ready, self._by_name = None, False, {}
        self._local = threading.local()

    def _connect(self):
        self._connection, self._ready = unsendable.connect(), True

    def __call__(self):
        self.__pool = self.__pool or ThreadPoolExecutor(1)
        if not self._ready:
            self._connect()
        if not hasattr(self, "_numbers"):
            self._numbers = (number for number in itertools.repeat(1))
        if "a" not in self._by_name:
            self._by_name["a"] = unsendable.connect()
        if getattr(self._local, "connection", None) is None:
            self._local.connection = unsendable.connect()
        connections = self._connection, self._by_name["a"], self._local.connection
        changes = [each.total_changes for each in connections]
        return self.__pool.submit(abs, -1).result(), next(self._numbers), changes


@scenario
def handles_that_a_look_at_the_dataset_has_made():
    lazy = Lazy()
    expected = repr(lazy())
    assert ours(lazy) == [expected] * 2


if __name__ == "__main__":
    run_scenarios()
