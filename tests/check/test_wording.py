"""Warnings and reports, as someone reads them who has never seen the manual."""

import functools
import importlib
import sqlite3
import sys
import threading

import pytest
from programs import write
from sending import Holder, check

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


def test_a_warning_that_needs_no_action_has_no_fix():
    (text,) = check(Holder([lambda: 0, threading.Lock()]))[1]
    assert "which safeloader sends" in text and "Fix" not in text and "functools.partial" in text


def test_a_librarys_lambdas_are_one_line(library):
    (text,) = check(Holder(library.Client()))[1]
    line = "dataset.part: a keystore.Client, which holds lambdas of its own library"
    assert text.splitlines()[1:] == ["", line]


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
