"""Warnings and reports, as someone reads them who has never seen the manual."""

import functools
import importlib
import sqlite3
import sys
import threading

import pytest
import torch
from programs import write
from sending import Holder, check
from torch.utils.data import DataLoader, RandomSampler

from safeloader import check_picklable

CLIENT = """
    class Parser:
        def __init__(self):
            self.steps = [lambda x: x, lambda x: -x]

    class Client:
        def __init__(self, hook=None, **options):
            self.callbacks = {"GET": lambda reply: reply, "SET": lambda reply: True}
            self.parser, self.hook = Parser(), hook
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    write(tmp_path / "site-packages/keystore.py", CLIENT)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield importlib.import_module("keystore")
    del sys.modules["keystore"]


def test_a_lambda_is_warned_of_once_in_a_process():
    def dataset():
        return Holder(lambda: 0)

    assert [len(check(dataset())[1]) for _ in range(3)] == [1, 0, 0]
    assert len(check(Holder(lambda: 1))[1]) == 1


def test_a_warning_that_needs_no_action_has_a_line_for_each_object():
    (text,) = check(Holder([step := lambda: 0, threading.Lock()]))[1]
    title, first, second = text.splitlines()
    assert "safeloader has carried it" in title and "dataset.part[1]: a lock" in second
    assert first.startswith("  dataset.part[0]: a lambda (")
    assert f"test_wording.py:{step.__code__.co_firstlineno}): (text,) = check(" in first


def test_a_librarys_lambdas_are_one_line(library):
    (text,) = check(Holder(library.Client()))[1]
    _, line = text.splitlines()
    assert "dataset.part: a keystore.Client, which holds lambdas of its own library" in line


def test_and_one_finding_apart_from_the_users_own(library):
    report = check_picklable(Holder(library.Client(lambda: 0)), raise_exception=False)
    assert [(each.path, each.kind, each.count) for each in report.findings] == [
        ("dataset.part", "lambda", 1),
        ("dataset.part.hook", "lambda", 1),
    ]
    assert "`def`" not in report.findings[0].fix and "`def`" in report.findings[1].fix


def connect():
    return sqlite3.connect(":memory:")


class Cached:
    @functools.cached_property
    def db(self):
        return connect()


class IfNone:
    _db = None

    @property
    def db(self):
        if self._db is None:
            self._db = connect()
        return self._db


class IfMissing:
    @property
    def db(self):
        if not hasattr(self, "_db"):
            self._db = connect()
        return self._db


class Eager:
    def __init__(self):
        self.db = None
        if self.db is None:
            self.db = connect()


@pytest.mark.parametrize("cls", [Cached, IfNone, IfMissing])
def test_a_class_that_waits_for_first_use_is_not_told_to(cls, monkeypatch):
    obj = cls()
    obj.db.close()
    (finding,) = check_picklable(obj, raise_exception=False).findings
    assert "on first use" not in finding.fix and "safeloader's loader handles" in finding.fix
    state = finding.fix.partition("`return ")[2].partition("`")[0]
    monkeypatch.setattr(cls, "__getstate__", eval(f"lambda self: {state}"), raising=False)
    assert check_picklable(obj)


def test_any_other_class_is():
    obj = Eager()
    obj.db.close()
    (finding,) = check_picklable(obj, raise_exception=False).findings
    assert "connect on first use" in finding.fix


def test_a_class_that_was_defined_again_is_not_told_to_move(tmp_path, monkeypatch):
    write(tmp_path / "reloaded.py", "class Rows: pass\ndef step(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("reloaded")
    old = [module.Rows(), module.step]
    importlib.reload(module)
    findings = check_picklable(old, raise_exception=False).findings
    del sys.modules["reloaded"]
    assert [each.kind for each in findings] == ["wrong-name"] * 2
    assert all("build the object again" in x.fix and "module level" not in x.fix for x in findings)


def test_a_sampler_is_told_when_it_matters():
    loader = DataLoader(Holder(lambda: 0), sampler=Holder(lambda: 1))
    in_dataset, in_sampler = check_picklable(loader, raise_exception=False).findings
    assert "only if the loader itself is pickled" in in_sampler.reason
    assert "only if" not in in_dataset.reason


@pytest.mark.parametrize(
    ("part", "pickler", "is_said"),
    [
        (lambda: 0, "pickle", True),
        ([lambda: 0, threading.Thread()], "pickle", False),
        (lambda held=threading.Thread(): held, "pickle", False),  # noqa: B008
        (threading.Thread(), "safeloader", False),
        (1, "pickle", False),
    ],
)
def test_a_check_says_if_safeloader_carries_all_that_it_found(part, pickler, is_said):
    report = check_picklable(Holder(part), pickler=pickler, raise_exception=False)
    assert ("--pickler safeloader" in str(report)) == is_said and not report.notes


def test_a_report_in_pytest_and_in_a_notebook():
    report = check_picklable([step := lambda: 0], raise_exception=False)
    assert repr(report).endswith(f"test_wording.py:{step.__code__.co_firstlineno} lambda obj[0]>")
    deep = functools.reduce(lambda part, _: Holder(part), range(60), step)
    assert repr(check_picklable(deep, raise_exception=False)).endswith(" lambda>")
    assert repr(check_picklable([])) == "<Report: ok>"
    assert pytest.importorskip("IPython.lib.pretty").pretty(report) == str(report)


@pytest.mark.parametrize("cls", [Holder, DataLoader, RandomSampler, torch.nn.Identity])
def test_a_class_in_place_of_its_instance_is_refused(cls):
    with pytest.raises(TypeError, match=f"{cls.__name__} is a class.*instance"):
        check_picklable(cls, raise_exception=False)
    assert check_picklable([cls])


def test_a_datasets_class_in_a_loader_is_refused():
    with pytest.raises(TypeError, match=r"Holder is a class.*instance"):
        check_picklable(torch.utils.data.DataLoader(Holder))


def test_a_function_that_may_make_the_dataset_gets_a_note():
    (note,) = check_picklable(test_any_other_class_gets_a_note).notes
    assert "nothing that it returns was checked" in note


def test_any_other_class_gets_a_note():
    (note,) = check_picklable(Eager).notes
    assert "Eager is a class" in note
