"""Programs that change their state after import. Workers must see it as forked ones do."""

import argparse
import ast
import builtins
import calendar
import codecs
import contextlib
import csv
import decimal
import functools
import importlib.util
import logging
import os
import pickle
import random
import string
import sys
import tempfile
import textwrap
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from app import config, data
from app.forked import forks, ours, run_scenarios, scenario
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import safeloader

LINE = r"\.py:\d+: " if "__file__" in globals() else ""  # `python -c` has no lines to give
GAIN = 1
TABLE = list(range(5000))
STEPS = {}
PICKLED = []
log = logging.getLogger("trainer")


def step(function):
    STEPS[function.__name__] = function
    return function


def scaled(function):
    @functools.wraps(function)
    def wrapper(x):
        return wrapper.factor * function(x)

    wrapper.factor = 1
    return wrapper


@step
@scaled
def gain(x):
    return x * GAIN


@torch.no_grad()
def decorated_by_a_library():
    return GAIN, TABLE[-1]


class Signal(data.Base):
    bias = 0

    def __init__(self):
        self.last = TABLE[-1]

    def __call__(self):
        return self.bias, self.read(), args.gain

    def again(self):
        return type(self)().last


class NeverPickled(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def __reduce__(self):
        PICKLED.append(self)
        return int, ()


class Trainer:
    model = NeverPickled()

    def __call__(self):
        return GAIN

    def fit(self):
        return model, self.model, writer


@scenario
def options_and_class_attributes():
    global args
    parser = argparse.ArgumentParser()
    parser.add_argument("--gain", type=int)
    args = parser.parse_args(["--gain", "3"])
    signal = Signal()
    yield signal
    args.gain, Signal.bias, data.Base.scale = 4, 5, 6
    config.CONFIG.rate, config.OPTIONS["crop"]["side"] = 0.5, 7
    yield signal


@scenario
def helpers_decorators_and_registries():
    global GAIN
    for GAIN in (2, 3):
        gain.factor += GAIN
        TABLE.append(GAIN)
        STEPS["late"] = lambda x: -x
        yield lambda: ([each(2) for each in STEPS.values()], decorated_by_a_library())
        yield Signal().again


@scenario
def names_that_are_computed():
    global GAIN
    GAIN, config.COMPUTED, name = 11, "changed", "gain"
    yield lambda: globals()[name](1)
    yield lambda: eval(name + "(1)")
    yield lambda: getattr(sys.modules[__name__], name)(1)
    yield lambda: importlib.import_module("app.config").COMPUTED
    yield lambda: vars(config)["COMPUTED"]
    yield lambda: "{0.COMPUTED}".format(config)  # noqa: UP030, UP032
    yield lambda: (__name__, Signal.__module__, gain.__module__)


@scenario
def a_name_imported_earlier_keeps_its_value():
    config.set_size(9)
    yield data.sizes
    data.SIZE = 10
    yield data.sizes


@scenario
def imports_inside_worker_code():
    def imported_by_both():
        from app.config import SIZE

        return SIZE

    def imported_by_workers():
        from app import lazy

        return lazy.DOUBLE

    for config.SIZE in (20, 30):
        config.OPTIONS[config.SIZE] = TABLE
        yield imported_by_workers
        yield imported_by_both


@scenario
def nothing_is_left_from_the_last_epoch():
    for config.SIZE in (1, 2):
        yield lambda: (data.cached_size(3), data.remembers())


@scenario
def singletons():
    for value in (1, 2):
        config.get_config().rate = config.Singleton().value = value
        yield lambda: (config.get_config().rate, config.Singleton().value)
        config.vocabulary("en").append(value)
        config.vocabulary("en", cased=True).append(-value)
        yield lambda: [config.vocabulary("fr", cased=True), config.vocabulary("en", cased=True)]
        yield lambda: config.vocabulary("en")


@scenario
def handles_stay_the_workers_own():
    data.connection()
    yield lambda: data.connection().execute("select 1").fetchone()
    data.opened("a")
    yield lambda: (data.opened("a"), config.SESSION.lock.locked())
    config.SESSION.level = config.LOCAL.split = 5
    yield lambda: (config.SESSION.level, config.SESSION.lock.locked(), config.LOCAL.split)


@scenario
def a_handle_made_later_raises_where_it_is_used():
    global late_lock
    late_lock = threading.Lock()
    late_lock.acquire()
    with pytest.raises(safeloader.PicklabilityError, match=LINE + r"\S+late_lock"):
        ours(lambda: late_lock.locked())
    config.LOCKS["first"] = threading.Barrier(1)
    config.HOOKS.append(threading.Barrier(1))
    yield lambda: (len(config.LOCKS), len(config.HOOKS))
    with pytest.raises(safeloader.PicklabilityError, match=LINE + r".*LOCKS\['first'\]"):
        ours(lambda: config.LOCKS["first"].parties)
    with pytest.raises(safeloader.PicklabilityError, match=LINE + r".*HOOKS\[0\]"):
        ours(lambda: config.HOOKS[0].parties)
    vars(config)["SESSION"].__dict__["late"] = threading.Barrier(1)
    with pytest.raises(pickle.PicklingError, match=r"\.py:\d+: app\.config\.SESSION.late"):
        ours(lambda: config.SESSION.late.parties)
    del config.SESSION.late


@scenario
def patches_of_own_modules():
    original = data.helper
    for patch in (lambda: "lambda", functools.wraps(original)(lambda: original() + " wrapped")):
        with mock.patch.object(data, "helper", patch):
            yield data.calls_helper
    with mock.patch.object(data, "helper", torch.no_grad()(lambda: torch.is_grad_enabled())):
        yield data.calls_helper
    with mock.patch.object(data, "helper", contextlib.contextmanager(original)):
        yield lambda: type(data.calls_helper()).__name__
    with mock.patch.object(data.Base, "side", lambda self: -1):
        yield lambda: Signal().side()
    yield data.calls_helper


@scenario
def patches_of_libraries():
    capwords, plain_sum = string.capwords, builtins.sum
    string.capwords = functools.wraps(capwords)(lambda text: capwords(text) + "!")
    builtins.sum = lambda *given: plain_sum(*given)
    calendar.MONDAY, textwrap.TextWrapper.unicode_whitespace_trans = 70, {9: 95}
    importlib.import_module("app.patches")
    yield lambda: (string.capwords("a b"), calendar.MONDAY, sum([1]), sum.__name__)
    yield lambda: (textwrap.SET_BY_PATCHES, textwrap.fill("a\tb", expand_tabs=False))
    string.capwords, builtins.sum = capwords, plain_sum
    yield lambda: (string.capwords("a b"), sum.__name__)
    with mock.patch("codecs.encode", lambda text: "mocked"):
        yield lambda: codecs.encode("a")
    yield lambda: codecs.encode("a")
    template = string.Template("$a")
    with mock.patch.object(string.Template, "substitute", lambda self, **_: "mocked"):
        yield lambda: template.substitute(a=1)
    yield lambda: template.substitute(a=1)


@scenario
def what_workers_do_not_read_is_not_sent():
    global model, writer
    model, writer = NeverPickled(), threading.Lock()
    PICKLED.clear()
    yield Trainer()
    assert not PICKLED
    del model


class Names(ast.NodeVisitor):
    def visit_Name(self, node):
        return GAIN, late_table[0]


@scenario
def what_is_read_unseen_is_right_or_an_error():
    global late_table
    names, late_table = Names(), [1]
    yield lambda: names.visit(ast.Name("a"))
    late_table = list(range(100_000))
    with pytest.raises(pickle.PicklingError, match=LINE + r"\S+late_table was not sent"):
        ours(lambda: names.visit(ast.Name("a")))


class Record:
    def last(self):
        return TABLE[-1]


@scenario
def samples_that_are_pickles():
    stored = pickle.dumps(Record())
    TABLE.append("later")
    yield lambda: pickle.loads(stored).last()


@scenario
def global_generators_get_the_workers_seed():
    draw = functools.partial(random.randint, 0, 10**9)
    yield lambda rand=np.random.rand: (draw(), rand(), torch.rand(1).item())


@scenario
def process_settings():
    def read():
        return (
            (os.getcwd(), os.environ.get("SPLIT"), sys.path[-1], time.tzname),
            (torch.ones(1).dtype, torch.is_grad_enabled(), np.geterr(), str(np.ones(1) / 3)),
            (csv.field_size_limit(), decimal.Decimal(1) / 3, torch.eye(1) @ torch.eye(1)),
        )

    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as patch,
        torch.no_grad(),
        torch.autocast("cpu"),
        np.errstate(all="raise"),
        np.printoptions(precision=2),
        decimal.localcontext(decimal.Context(prec=3)),
    ):
        patch.chdir(folder)
        patch.setenv("SPLIT", "val")
        patch.setattr(sys, "path", [*sys.path, folder])
        torch.set_default_dtype(torch.float64)
        csv.field_size_limit(10**7)
        yield read
    torch.set_default_dtype(torch.float32)
    yield read


@scenario
def added_collate_functions():
    default_collate_fn_map[Path] = lambda paths, **_: "+".join(map(str, paths))
    yield lambda: default_collate([Path("a"), Path("b")])
    del default_collate_fn_map[Path]
    yield lambda: Path in default_collate_fn_map


@scenario
def logging_reaches_the_trainers_handlers():
    def read():
        log.debug("hidden")
        log.info("filtered")
        log.log(25, "sample %d", 1, extra={"shard": 2})

    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append((record.levelname, record.msg, record.shard))
    handler.addFilter(lambda record: record.getMessage() != "filtered")
    logging.addLevelName(25, "NOTICE")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    ours(read)
    assert records == [("NOTICE", "sample 1", 2)] * 2, records


class Blurry(UserWarning):
    pass


@scenario
def warnings_meet_the_trainers_filters():
    def read():
        warnings.warn("ignored", stacklevel=1)
        warnings.warn("blurry", Blurry, stacklevel=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "ignored", module=__name__)
        ours(read)
        heard = [(str(each.message), each.category) for each in caught]
        assert heard == [("blurry", Blurry)] * 2, heard
        warnings.simplefilter("error", Blurry)
        for run in (forks, ours):
            with pytest.raises(Blurry):
                run(read)


@scenario
def a_file_that_is_edited():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        file = Path(folder, "edited.py")
        file.write_text("def read():\n    return 'old'\n")
        edited = importlib.import_module("edited")
        file.write_text("def read():\n    return 'newer'\n")
        with pytest.warns(safeloader.SafeLoaderWarning, match=r"edited\.py has changed"):
            assert ours(edited.read) == ["'old'"] * 2


@scenario
def a_module_loaded_from_its_path():
    spec = importlib.util.spec_from_file_location("unlisted", config.__file__)
    unlisted = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, unlisted=unlisted):
        spec.loader.exec_module(unlisted)
    unlisted.set_size(77)
    yield lambda: (unlisted.SIZE, unlisted.get_config(), unlisted.set_size(1), unlisted.SIZE)


def test_scenarios():
    run_scenarios()


if __name__ == "__main__":
    run_scenarios()
