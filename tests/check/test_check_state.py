"""Findings in globals, class attributes and library objects: the path and the line."""

import ctypes
import functools
import importlib
import logging
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from programs import write

from safeloader import check_picklable

LINES = Path(__file__).read_text(encoding="utf-8").splitlines()
GUARD = None
GUARDS = {}
settings = None

SETTINGS = """
HANDLE = None

class Config:
    handle = None
"""


def findings(dataset, pickler="safeloader"):
    return check_picklable(dataset, pickler=pickler, raise_exception=False).findings


def reached(finding, dataset):
    return eval(finding.path, {"dataset": dataset})


def is_at(finding, mark):
    return finding.filename == __file__ and LINES[finding.lineno - 1].endswith(f"# {mark}")


class Rows:
    def __getitem__(self, index):
        return self.read()


class ByStaticMethod(Rows):
    @staticmethod
    def read():
        return GUARD


class ByClassMethod(Rows):
    @classmethod
    def read(cls):
        return GUARD


class ByProperty(Rows):
    @property
    def read(self):
        return GUARD


class ByCachedMethod(Rows):
    @functools.cache  # noqa: B019
    def read(self):
        return GUARD


class Inherits(ByStaticMethod):
    pass


@pytest.mark.parametrize(
    "cls", [ByStaticMethod, ByClassMethod, ByProperty, ByCachedMethod, Inherits]
)
def test_the_path_leads_through_any_kind_of_method(cls, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "GUARD", None)
    bind_guard()
    dataset = cls()
    (finding,) = findings(dataset)
    assert reached(finding, dataset) is GUARD and is_at(finding, "bound")


def bind_guard():
    global GUARD
    GUARD = threading.Barrier(1)  # bound


def test_attributes_of_two_local_classes_are_two_findings():
    class Inner:
        guard = threading.Barrier(1)  # inner

    class Outer:
        guard = threading.Barrier(1)  # outer

        def __getitem__(self, index):
            return self.guard, self.inner.guard

    dataset = Outer()
    dataset.inner = Inner()
    found = {reached(finding, dataset): finding for finding in findings(dataset)}
    assert is_at(found[Inner.guard], "inner") and is_at(found[Outer.guard], "outer")


def test_the_line_that_fills_a_global():
    def read():
        return GUARDS

    namespace = {"__name__": "cell", "GUARDS": {}}
    dataset = Rows()
    dataset.read = type(read)(read.__code__, namespace)
    GUARDS["a"] = threading.Barrier(1)  # filled
    namespace["GUARDS"] = {"a": GUARDS.pop("a")}
    (finding,) = findings(dataset)
    assert reached(finding, dataset) is namespace["GUARDS"]["a"] and is_at(finding, "filled")


def test_assignments_from_another_file(tmp_path, monkeypatch):
    write(tmp_path / "settings.py", SETTINGS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "settings", importlib.import_module("settings"))
    try:
        settings.HANDLE = threading.Barrier(1)  # global
        settings.Config.handle = threading.Barrier(1)  # attribute
        dataset = Rows()
        dataset.read = lambda: (settings.HANDLE, settings.Config.handle)
        found = {reached(finding, dataset): finding for finding in findings(dataset)}
        first, second = dataset[0]
        assert is_at(found[first], "global") and is_at(found[second], "attribute")
    finally:
        del sys.modules["settings"]


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
def test_a_library_object_is_named_whole(pickler, tmp_path):
    np.savez(tmp_path / "arrays.npz", a=np.ones(2))
    dataset = Rows()
    dataset.arrays = np.load(tmp_path / "arrays.npz")  # arrays
    dataset.handler = logging.FileHandler(tmp_path / "log")  # handler
    dataset.native = ctypes.CDLL(np.random.mtrand.__file__)  # native
    found = findings(dataset, pickler)
    dataset.arrays.close()
    dataset.handler.close()
    names = ["arrays"] * (pickler == "pickle") + ["handler", "native"]
    assert [each.path for each in found] == [f"dataset.{name}" for name in names]
    assert all(is_at(each, each.path.removeprefix("dataset.")) for each in found)
    assert pickler == "safeloader" or found[0].kind == "zip"


def test_of_two_assignments_the_one_that_has_run():
    first, second = Rows(), Rows()
    first.latch = threading.Barrier(1)  # first
    assert is_at(findings(first)[0], "first")
    second.latch = threading.Barrier(1)  # second
    assert is_at(findings(second)[0], "second")
