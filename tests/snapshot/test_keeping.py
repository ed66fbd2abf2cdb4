"""A warm worker keeps plain data between epochs, and every epoch still starts as under fork."""

import collections
import dataclasses
import enum
import gc
import os
import pathlib
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import toys
from sending import check

from safeloader._check.startup import Inspector
from safeloader._snapshot.pickling.store import PayloadCache

COUNT = 200
Pair = collections.namedtuple("Pair", "path boxes")
FAVOURITE, UNKNOWN = None, float("nan")


@dataclasses.dataclass
class Example:
    path: str
    boxes: list


@dataclasses.dataclass(slots=True)
class Slotted:
    path: str
    boxes: list


class Split(enum.Enum):
    TRAIN = 1
    TEST = 2


def objects(items):
    return np.fromiter(items, object)


# For each shape: how to make its rows, and how to get to a list inside the first row.
SHAPES = {
    "dicts": (lambda: [{"boxes": [i]} for i in range(COUNT)], lambda x: x[0]["boxes"]),
    "tuples": (lambda: tuple((str(i), [i]) for i in range(COUNT)), lambda x: x[0][1]),
    "named": (lambda: [Pair(str(i), [i]) for i in range(COUNT)], lambda x: x[0].boxes),
    "records": (lambda: [Example(str(i), [i]) for i in range(COUNT)], lambda x: x[0].boxes),
    "slots": (lambda: [Slotted(str(i), [i]) for i in range(COUNT)], lambda x: x[0].boxes),
    "column": (lambda: objects([i] for i in range(COUNT)), lambda x: x[0]),
    "index": (
        lambda: collections.defaultdict(list, {i: [i, Split.TEST] for i in range(COUNT)}),
        lambda x: x[0],
    ),
    "ordered": (
        lambda: collections.OrderedDict((i, [i, pathlib.Path("a")]) for i in range(COUNT)),
        lambda x: x[0],
    ),
}


class Rows:
    """Its one sample is `read(self)`."""

    def __init__(self, rows, read):
        self.rows, self.read = rows, read

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.read(self)


def reader(dataset):
    """Return a function that runs an epoch in one worker, and gives its sample."""
    loader = toys.loader(dataset, num_workers=1, batch_size=None, collate_fn=toys.same)
    return lambda: [*loader][0]  # noqa: RUF015


def tokens(dataset, changes):
    """Name the pickle of the kept data, for an epoch before the changes and one after each."""
    inspector, found = Inspector(), []
    for change in [lambda: None, *changes]:
        change()
        stored = check(dataset, pickling="quiet", inspector=inspector)[0].plain_data
        found.append(stored and stored.token)
    return found


def shown(dataset):
    return repr([*dataset.rows.items()] if isinstance(dataset.rows, dict) else [*dataset.rows])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_change_on_either_side_is_as_under_fork(shape):
    make, inner = SHAPES[shape]

    def read(dataset):
        before = shown(dataset)
        if dataset.edits:
            inner(dataset.rows).append("worker")
        return before

    dataset = Rows(make(), read)
    epoch = reader(dataset)
    for edits, value in [(False, 0), (True, 0), (False, 0), (False, 0.0), (True, False)]:
        dataset.edits, inner(dataset.rows)[0] = edits, value
        assert epoch() == shown(dataset)


@pytest.mark.parametrize("shape", SHAPES)
def test_unchanged_data_is_pickled_once(shape):
    make, inner = SHAPES[shape]
    dataset = Rows(make(), shown)
    first, second, third = tokens(dataset, [lambda: None, lambda: inner(dataset.rows).append(1)])
    assert first and first == second != third


def mark(dataset):
    """Tell whether this worker has had the same record before, without changing the record."""
    known = torch.__dict__.setdefault("_marked", weakref.WeakSet())
    record = dataset.rows[0]
    was_known = record in known
    known.add(record)
    return was_known, os.getpid()


@dataclasses.dataclass(eq=False)
class Marked:
    number: int


def test_a_worker_keeps_the_data(cold):
    epoch = reader(Rows([*map(Marked, range(COUNT))], mark))
    assert [epoch()[0] for _ in range(3)] == [False, True, True]


def test_a_worker_lets_go_when_the_dataset_is_gone(cold):
    dataset = Rows([*map(Marked, range(COUNT))], mark)
    dataset.rows[0].number = dataset.rows  # a cycle, which only the collector can free
    record, epoch = weakref.ref(dataset.rows[0]), reader(dataset)
    _, pid = epoch()
    count = reader(Rows([], lambda _: (len(vars(torch)["_marked"]), os.getpid())))
    assert count() == (1, pid)
    del dataset, epoch
    gc.collect()
    assert record() is None
    deadline = time.monotonic() + 20
    while count() != (0, pid):
        assert time.monotonic() < deadline


def test_closing_the_loader_lets_go_of_the_data():
    dataset = Rows([*map(Marked, range(COUNT))], lambda _: 0)
    loader, record = toys.loader(dataset, num_workers=1), weakref.ref(dataset.rows[0])
    list(loader)
    loader.close()
    dataset.rows = None
    assert record() is None


CHANGES = {
    "a key": lambda rows: rows[0].update(other=rows[0].pop("a")),
    "the order of keys": lambda rows: rows[0].update(a=rows[0].pop("a")),
    "a move between lists": lambda rows: rows[0]["b"].insert(0, rows[0]["a"].pop()),
    "an equal copy": lambda rows: rows[0].update(b=[*rows[0]["b"]]),
    "an attribute's name": lambda rows: setattr(rows[1], "other", vars(rows[1]).pop("boxes")),
    "a class": lambda rows: setattr(rows[1], "__class__", Marked),
    "an emptied slot": lambda rows: delattr(rows[2], "path"),
    "a factory": lambda rows: setattr(rows[3], "default_factory", dict),
    "an ordered dict's order": lambda rows: rows[4].move_to_end(1),
    "an array's shape": lambda rows: rows[5].resize(1, 2, refcheck=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_is_seen(change):
    rows = [{"a": [1], "b": [2]}, Example("x", []), Slotted("x", []), collections.defaultdict(list)]
    rows += [collections.OrderedDict({1: 1, 2: 1}), objects("ab"), *range(COUNT)]
    before, after = tokens(Rows(rows, len), [lambda: CHANGES[change](rows)])
    assert before and before != after


def aliases(dataset):
    rows = dataset.rows
    dataset.first["boxes"].append(0)
    return [
        *(dataset.first is rows[0], dataset.pair is rows[1]["pair"], dataset.name is rows[1]["id"]),
        *(dataset.by_id["2"] is rows[2], FAVOURITE[0] is rows[3]["boxes"], len(rows[0]["boxes"])),
    ]


def test_an_object_that_is_held_inside_and_outside_stays_one_object(monkeypatch):
    rows = [{"id": f"row {i}", "boxes": [], "pair": (i, [])} for i in range(COUNT)]
    dataset = Rows(rows, aliases)
    dataset.first, dataset.pair, dataset.name = rows[0], rows[1]["pair"], rows[1]["id"]
    dataset.by_id = {str(i): row for i, row in enumerate(rows)}
    monkeypatch.setitem(globals(), "FAVOURITE", [[]])
    epoch = reader(dataset)
    assert epoch() == epoch() == [True, True, True, True, False, 1]
    FAVOURITE[0] = rows[3]["boxes"]
    assert epoch() == epoch() == [True, True, True, True, True, 1]


def test_a_global_that_shares_many_records_with_the_dataset(monkeypatch):
    monkeypatch.setitem(globals(), "FAVOURITE", [{"id": i} for i in range(COUNT)][::-1])
    epoch = reader(Rows(FAVOURITE[:100], lambda x: (FAVOURITE, x.rows[7] is FAVOURITE[7])))
    assert epoch() == epoch() == (FAVOURITE, True)


class Flushing(Rows):
    def __getstate__(self):
        self.rows += self.pending
        self.pending.clear()
        return vars(self)


def test_what_a_pickle_hook_adds_arrives():
    dataset = Flushing([*range(COUNT)], lambda x: x.rows + x.pending)
    dataset.pending = []
    epoch = reader(dataset)
    for count in range(4):
        dataset.pending += [-1] * (count % 2)
        assert epoch() == dataset.rows + dataset.pending


class Sampling(Rows):
    def __getstate__(self):
        self.turn += 1
        return {**vars(self), "sample": self.rows[self.turn]}


def test_a_hook_that_hands_out_another_record_each_time():
    dataset = Sampling([[i] for i in range(COUNT)], lambda x: x.sample is x.rows[x.turn])
    dataset.turn = 0
    assert reader(dataset)() and dataset.turn < 20


def pop_later(dataset):
    rows, length = dataset.rows, len(dataset.rows)
    if dataset.how == "thread":
        threading.Timer(0.05, rows.pop).start()
    else:
        dataset.itself = dataset
        weakref.finalize(dataset, rows.pop)
    return length


@pytest.mark.parametrize("how", ["thread", "finalizer"])
def test_a_change_as_the_worker_lets_go_does_not_reach_the_next_epoch(how):
    dataset = Rows([*range(COUNT)], pop_later)
    dataset.how = how
    epoch = reader(dataset)
    for _ in range(3):
        assert epoch() == COUNT
        time.sleep(0.1)


def test_a_constant_inside_kept_data_keeps_its_identity():
    rows = [np.nan, UNKNOWN, *range(COUNT)]
    dataset = Rows(rows, lambda x: x.rows[0] is np.nan and x.rows[1] is UNKNOWN)
    epoch = reader(dataset)
    assert epoch() and epoch()


def test_records_of_a_local_class_have_the_epochs_class():
    @dataclasses.dataclass
    class Local:
        number: int

    epoch = reader(Rows([*map(Local, range(COUNT))], lambda x: type(x.rows[0]) is Local))
    assert epoch() and epoch()


def test_records_that_lead_back_to_the_dataset_go_with_it():
    dataset = Rows([], None)
    dataset.rows += [Example("", dataset) for _ in range(COUNT)]
    assert tokens(dataset, [lambda: None]) == [None, None]
    gone = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("in_place", [True, False])
def test_an_order_that_changes_each_epoch_does_not_cost_the_rest(in_place):
    dataset = Rows(SHAPES["dicts"][0](), len)
    dataset.order = [*range(COUNT)]

    def reorder():
        dataset.order.reverse() if in_place else setattr(dataset, "order", dataset.order[::-1])

    _, *later = tokens(dataset, [reorder] * 4)
    assert later[0] and len({*later}) == 1


def test_the_parts_of_a_long_concat_dataset_are_kept():
    parts = [Rows([*map(str, range(COUNT))], shown) for _ in range(70)]
    payload, _ = check(torch.utils.data.ConcatDataset(parts))
    assert len(payload.data) < payload.plain_data.size / 10


def test_what_a_hook_drops_is_not_kept():
    class Cached(Rows):
        def __getstate__(self):
            return {"rows": [*self.rows], "read": self.read}

    dataset = Cached([*range(COUNT)], len)
    dataset.cache = [*range(COUNT)]
    assert tokens(dataset, [lambda: None]) == [None, None]


def test_one_changed_array_leaves_the_others_in_place():
    dataset, cache = Rows([np.ones(1 << 20), np.ones(1 << 19)], len), PayloadCache()
    before = cache.store(check(dataset)[0])
    dataset.rows[1] += 1
    after = cache.store(check(dataset)[0])
    assert [x is y for x, y in zip(before.blocks[1:3], after.blocks[1:3], strict=True)] == [1, 0]
