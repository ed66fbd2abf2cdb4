"""Taking objects apart, and noticing that any of many has changed."""

import collections
import contextvars
import functools
import threading
import types

import numpy as np
import pytest
import torch

from safeloader._inspection.changes import Ledger, Saved
from safeloader._inspection.parts import cache_entries, fill_cache, new_cache
from safeloader._snapshot.pickling.fingerprints import fingerprint
from safeloader._snapshot.pickling.stand_ins import StandIn


def ledger_of(*objects):
    ledger = Ledger()
    for obj in objects:
        ledger.add(obj)
    return ledger


class Slots:
    __slots__ = ("a", "b")


def function():
    return lambda a=1: a


def cached():
    return functools.lru_cache(lambda x: [x])


CHANGES = {
    "a key is renamed": (lambda: {"a": 1}, lambda x: x.update(b=x.pop("a"))),
    "1 becomes True": (lambda: [1], lambda x: x.__setitem__(0, True)),
    "a set grows": (set, lambda x: x.add(1)),
    "the order changes": (lambda: collections.OrderedDict(a=1, b=2), lambda x: x.move_to_end("a")),
    "a deque grows": (collections.deque, lambda x: x.append(1)),
    "a slot is set": (Slots, lambda x: setattr(x, "b", 1)),
    "an attribute is set": (types.SimpleNamespace, lambda x: setattr(x, "a", 1)),
    "a class gets a member": (lambda: type("Class", (), {}), lambda x: setattr(x, "a", 1)),
    "a default changes": (function, lambda x: setattr(x, "__defaults__", (2,))),
    "a function gets an attribute": (function, lambda x: setattr(x, "a", 1)),
    "a cell is filled": (types.CellType, lambda x: setattr(x, "cell_contents", 1)),
    "a thread's value is set": (threading.local, lambda x: setattr(x, "a", 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_ledger_sees_the_change_and_it_can_be_undone(name):
    make, change = CHANGES[name]
    obj = make()
    ledger, saved = ledger_of(obj), Saved(obj)
    assert ledger.is_unchanged()
    change(obj)
    assert not ledger.is_unchanged()
    saved.restore()
    assert ledger.is_unchanged()


@pytest.mark.parametrize(
    ("make", "change"),
    [(cached, lambda x: x(1)), (lambda: contextvars.ContextVar("name"), lambda x: x.set(1))],
)
def test_a_ledger_sees_into_caches_and_context_variables(make, change):
    ledger = ledger_of(obj := make())
    change(obj)
    assert not ledger.is_unchanged()


def test_a_ledger_sees_an_item_move_to_the_next_list():
    first, second = [1, 2], [3]
    ledger = ledger_of(first, second)
    second.insert(0, first.pop())
    assert not ledger.is_unchanged()


@pytest.mark.parametrize("maxsize", [None, 8])
@pytest.mark.parametrize("typed", [False, True])
def test_the_entries_of_a_cache(maxsize, typed):
    @functools.lru_cache(maxsize, typed)
    def function(*args, **kwargs):
        return {"args": args, **kwargs}

    calls = [((), {}), ((1,), {}), (((1, 2),), {}), (("a", 2.0), {"b": 3}), ((), {"b": 1, "c": 2})]
    expected = [(args, kwargs, function(*args, **kwargs)) for args, kwargs in calls]
    assert cache_entries(function) == expected and function.cache_info().hits == 0
    twin = new_cache(lambda *args, **kwargs: None, function.cache_parameters())
    fill_cache(twin, expected)
    assert all(twin(*args, **kwargs) is result for args, kwargs, result in expected)


def test_fingerprints_differ_just_where_values_do():
    def values():
        ring = []
        ring.append(ring)
        return [
            *(
                1,
                True,
                1.0,
                "1",
                [1],
                (1,),
                {1},
                {1: 1},
                [[1], 2],
                [[1, 2]],
                ring,
                threading.Lock(),
            ),
            *(np.zeros(2), np.zeros((1, 2)), np.ones(2), torch.zeros(2), torch.ones(2).bfloat16()),
            *(types.SimpleNamespace(a=1), types.SimpleNamespace(b=1), {"x", "y", ("z",)}),
        ]

    prints = [*map(fingerprint, values())]
    assert len({*prints}) == len(prints) and prints == [*map(fingerprint, values())]


def test_a_stand_in_passes_each_use_on():
    numbers, ones = StandIn(lambda: [1, 2]), StandIn(lambda: torch.ones(2))
    assert isinstance(numbers, list) and [0] + numbers == [0, 1, 2] and 2 in numbers  # noqa: RUF005
    assert torch.stack([ones, ones]).sum() == 4 and np.asarray(ones).tolist() == [1, 1]
    assert type("Holder", (), {"numbers": numbers})().numbers.__class__ is list


def test_an_operator_in_place_changes_the_value_behind_a_stand_in():
    numbers, ones = [1], np.ones(2)
    for_numbers, for_ones = StandIn(lambda: numbers), StandIn(lambda: ones)
    for_numbers += [2]
    for_ones *= 3
    assert numbers == [1, 2] and ones.tolist() == [3, 3]


def test_a_stand_in_passes_the_rarer_operators_on():
    six = StandIn(lambda: 6)
    assert [six << 1, 64 >> six, +six, round(six, -1), divmod(six, 4)] == [12, 1, 6, 10, (1, 2)]
