"""Values whose copies, or whose own versions in a worker, could differ from the trainer's."""

import codecs
import collections
import functools
import os
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from app import unsendable
from app.forked import ours, run_scenarios, scenario

import safeloader

sys.path.append(os.path.abspath("site-packages"))
import mixer

WORDS = "ant bee cat dog eel fox gnu hen ibis jay".split()  # noqa: SIM905
Labels = collections.namedtuple("Labels", "names")
LABELS = Labels({*WORDS})
SLOTS, BY_SPLIT = [None, None, None], {"train": None}
EFFECT = mixer.Effect(lambda x: np.sin(x))
LINE = mixer.Line()
NORMED = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 1))


def counting():
    yield from range(9)


COUNTING = counting()
next(COUNTING)


def first_label(labels={*WORDS}):  # noqa: B006
    return next(iter(labels))


@scenario
def sets_keep_their_order():
    by_user = {user: {*random.sample(range(1000), 20)} for user in range(3)}
    by_user[0] -= {*sorted(by_user[0])[:10]}
    yield lambda: ([*LABELS.names], first_label(), [[*each] for each in by_user.values()])
    yield lambda: (LABELS.names.pop(), LABELS.names, isinstance(LABELS.names, set))


@scenario
def slots_that_are_filled_on_first_use_stay():
    def read():
        for table, key in (SLOTS, 1), (SLOTS, 2), (BY_SPLIT, "train"):
            assert table[key] is None or table[key].total_changes == 0
        if SLOTS[1] is None:
            SLOTS[1] = unsendable.connect()
        if SLOTS[2] is None:
            SLOTS[2] = unsendable.connect()
        if BY_SPLIT["train"] is None:
            BY_SPLIT["train"] = unsendable.connect()
        return len(SLOTS), [*BY_SPLIT]

    read()
    yield read


@scenario
def a_librarys_object_that_has_another_lambda():
    yield lambda: EFFECT.function(1.0)
    EFFECT.function = lambda x: np.cos(x)
    yield lambda: EFFECT.function(1.0)


@scenario
def an_unpicklable_object_gets_additions_and_deletions():
    del LINE.headers["secret"]
    LINE.headers["accept"], LINE._retries = "wav", 5
    yield lambda: (LINE.headers, LINE._retries, LINE.connection.total_changes)


@scenario
def a_handle_that_is_put_into_a_librarys_table_is_named():
    mixer.aliases["line"] = unsendable.connect()
    with pytest.raises(safeloader.PicklabilityError, match=r"mixer.aliases.*copies.py:\d+"):
        ours(lambda: mixer.aliases.get("line"), pickling="warn")
    del mixer.aliases["line"]


@scenario
def a_generator_that_delegates_has_moved_on():
    next(COUNTING)
    with pytest.raises(safeloader.PicklabilityError, match="COUNTING"):
        ours(lambda: next(COUNTING))


class Shuffled:
    def __init__(self, count):
        self.order, self.epoch = np.random.default_rng().permutation(count), 0

    def __reduce__(self):
        return Shuffled, (len(self.order),)

    def __call__(self):
        return self.order.tolist(), self.epoch


class Curriculum:
    def __init__(self):
        self.trainer = unsendable.connect()

    def __getstate__(self):
        return {"trainer": None}

    def __call__(self):
        return self.trainer.total_changes if self.trainer else "no trainer"


@scenario
def what_a_hook_leaves_out():
    shuffled = Shuffled(20)
    shuffled.epoch = 3
    yield shuffled
    with pytest.raises(safeloader.PicklabilityError, match=r"dataset.read.trainer.*__getstate__"):
        ours(Curriculum(), pickling="warn")
    assert ours(Curriculum(), pickling="quiet") == ["'no trainer'"] * 2


class Codec:
    def __init__(self):
        self.ready = False

    def encode(self, text):
        if not self.ready:
            codecs.register(find_codec)
            self.ready = True
        return text.encode("last")


def find_codec(name):
    return codecs.lookup("utf-16") if name == "last" else None


@scenario
def a_flag_in_a_long_list():
    global CODECS
    CODECS = [Codec() for _ in range(100)]
    CODECS[-1].encode("a")
    yield lambda: CODECS[-1].encode("b")
    codecs.unregister(find_codec)


class Link:
    def __init__(self, rest, label):
        self.rest, self.label = rest, [label]


@scenario
def a_long_chain_and_a_weak_reference():
    global CHAIN, WEAK

    def length():
        link, count = CHAIN, 0
        while link:
            link, count = link.rest, count + 1
        return count, WEAK() is CHAIN

    CHAIN = functools.reduce(Link, range(5000), None)
    WEAK = weakref.ref(CHAIN)
    yield length
    while CHAIN:
        CHAIN = CHAIN.rest


@scenario
def two_globals_that_view_one_tensor():
    global BUFFER, HEAD
    BUFFER = torch.zeros(4)
    HEAD = BUFFER[:2]
    yield lambda: (BUFFER.add_(1), HEAD)


class Extractor:
    def __init__(self):
        self.net = torch.nn.Linear(2, 2)
        self.handle = self.net.register_forward_hook(self.keep)

    def keep(self, module, given, made):
        self.features = made.tolist()


@scenario
def large_values_that_refer_to_each_other():
    global EXTRACTOR, ROWS, VIEW
    EXTRACTOR, index = Extractor(), {}
    ROWS = [index, *range(100_000)]
    VIEW = {"index": index, "rows": ROWS, "order": [*range(100_000)]}
    yield lambda: (EXTRACTOR.net(torch.ones(2)).tolist(), EXTRACTOR.features)
    yield lambda: (VIEW["rows"][0] is VIEW["index"], len(VIEW["order"]))
    ROWS.append(VIEW)
    yield lambda: ROWS[-1]["rows"] is ROWS


@scenario
def a_model_that_torch_refuses_to_pickle_gets_its_weights():
    NORMED.load_state_dict({name: torch.ones_like(x) for name, x in NORMED.state_dict().items()})
    yield lambda: NORMED(torch.ones(2)).tolist()


if __name__ == "__main__":
    run_scenarios()
