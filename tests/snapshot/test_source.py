"""The assignments and definitions that are found in source text."""

import ast
import itertools
import linecache

import pytest

from safeloader._inspection import names, source
from safeloader._inspection.source import Given

NUMBERS = itertools.count()


def cell(text):
    """Runs text as a notebook does, and gives its file name and its globals."""
    name, namespace = f"<source cell {next(NUMBERS)}>", {}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), namespace)
    return name, namespace


def method(body):
    return cell(f"def method(self, value):\n {body}\n")[1]["method"].__code__


def targets(assignments):
    return [".".join((*each.owner, each.name)) for each in assignments]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("lib.A = lib.B = 1", ["lib.A", "lib.B"]),
        ("lib.inner.A += 1", ["lib.inner.A"]),
        ("self.a: int = 1; self.b: int", ["self.a"]),
        ("self.a = value; value.A = self", ["self.a", "value.A"]),
        ("import a.b as c; c.A = value", ["a.b.A"]),
        ("import a.b; a.A = value", ["a.A"]),
        ("from a import b as c; c.A = lambda: c", ["a.b.A"]),
        ("alias = lib.inner; alias.A = 1", ["lib.inner.A"]),
        ("a, b = lib.x, lib.y; a, b = b, a; b.A = 1", ["lib.x.A"]),
        ("setattr(lib, 'A', value); setattr(lib, value, 1); setattr(*value)", ["lib.A"]),
        ("object.__setattr__(self, 'a', value)", ["self.a"]),
        ("self.register_buffer('a', value, False)", ["self.a"]),
        ("type(self).a = self.rows[0].b = 1", [".a", ".b"]),
        ("self.table['a'] = 1", ["self.table", "self.table.a"]),
        ("for lib.A in value: pass", ["lib.A"]),
        ("with value as self.a: pass", ["self.a"]),
        ("try: f()\n except E: lib.A, *lib.B = value", ["lib.A", "lib.B"]),
        ("def inner(): self.a = 1", ["self.a"]),
        ("global a; a = b = 1", ["a"]),
        ("TABLE[1] = value[1] = 1; rows = []; rows.append(1); f().append(1)", ["TABLE"]),
    ],
)
def test_targets(body, expected):
    assert targets(source.assignments_in_function(method(body))) == expected


@pytest.mark.parametrize(
    ("body", "given", "fills"),
    [
        ("self.a = None", Given.PLACEHOLDER, False),
        ("self.a = -1", Given.PLACEHOLDER, False),
        ("self.a, self.b = None, f()", Given.PLACEHOLDER, False),
        ("self.a = dict()", Given.PLACEHOLDER, False),
        ("self.a = []", Given.PLACEHOLDER, False),
        ("self.a = value", Given.VALUE, False),
        ("made = []; self.a = made", Given.VALUE, False),
        ("global a; a = f(value, key=1)", Given.RESULT, False),
        ("made = f(*value); self.a = made", Given.RESULT, False),
        ("self.b, self.a = f()", Given.RESULT, False),
        ("self.a = self.a or f()", Given.RESULT, False),
        ("self.a = f() if value else None", Given.RESULT, False),
        ("self.a = [f(x) for x in value]", Given.RESULT, False),
        ("setattr(self, 'a', f())", Given.RESULT, False),
        ("self.a[value] = f()", Given.RESULT, True),
        ("self.a[value].append(None)", Given.VALUE, True),
        ("row = self.a[0]; row[value] = f()", Given.RESULT, True),
    ],
)
def test_what_is_given(body, given, fills):
    (found,) = source.assignments_in_function(method(body), "a")
    assert (found.given, found.fills, found.line) == (given, fills, 2)


MODULE = """\
SIZES = [n for n in range(2)]

class Rows:
    table = {}

    @staticmethod
    def open(rows):
        global SIZES
        rows.__handle = SIZES = list(rows)
"""


def test_a_module_a_class_and_a_method():
    name, namespace = cell(MODULE)
    in_method = ["rows._Rows__handle", "SIZES"]
    in_class = ["Rows.table", *in_method, "Rows.open"]
    assert targets(source.assignments_in_function(namespace["Rows"].open.__code__)) == in_method
    assert targets(source.assignments_in_file(name)) == ["SIZES", *in_class, "Rows"]
    found = source.assignments_in_file(name, "SIZES")
    assert [(each.line, each.in_function) for each in found] == [(1, False), (9, True)]


@pytest.mark.parametrize("text", ["", "def broken(:\n", "\ndef method(self): self.a = 1\n"])
def test_nothing_is_found_if_the_text_is_missing_or_has_changed(text):
    code = method("self.a = 1")
    linecache.cache[code.co_filename] = 0, None, text.splitlines(keepends=True), code.co_filename
    assert source.definition_of(code) is None and source.assignments_in_function(code) == []


def test_lambdas_are_told_apart_without_columns(monkeypatch):
    monkeypatch.setattr(source, "_lambdas_by_position", lambda *_: [])  # as on Python 3.10
    lambdas = ["lambda x: x + 1", "lambda x: x - 1", "lambda x: x + 2", "lambda y: y + 1"]
    lambdas += ["lambda: 0", "lambda: 'é'", "lambda x: x.real", "lambda x: lambda: x"]
    lambdas += ["lambda x=lambda: 3: x"]
    text = f"steps = [{', '.join(lambdas)}]\n"
    nodes = [source.definition_of(step.__code__) for step in cell(text)[1]["steps"]]
    assert [ast.get_source_segment(text, node) for node in nodes] == lambdas


TABLE = None


class Reader:
    def read(self, index):
        from .config import SIZE

        table = self.model.table
        self.__count += 1
        return TABLE[index], table, SIZE, len(self), getattr(index, "name", None)

    def pick(self, name):
        return getattr(self, name)


def test_what_a_function_reads():
    found = names.reads(Reader.read.__code__)
    assert found.globals == ("TABLE", "len", "getattr") and not found.any_attribute
    assert "model" in found.self_attributes and {"table", "SIZE", "name"} <= found.attributes
    assert found.imports == (".config", ".config.SIZE") and found.takers_of_self == {"len"}
    assert names.reads(Reader.pick.__code__).any_attribute


def test_with_no_source_each_name_counts_in_every_way():
    found = names.reads(eval("lambda self: TABLE + self.model").__code__)
    assert found.globals == ("TABLE", "model") and "model" in found.attributes
