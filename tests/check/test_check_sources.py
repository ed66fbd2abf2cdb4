"""The line that a finding points to. Each is marked by a comment that names the test's subject."""

import dataclasses
import functools
import linecache
import sqlite3
import sys
import threading
from pathlib import Path

import pytest
from programs import run_script

from safeloader import check_picklable

LINES = Path(__file__).read_text(encoding="utf-8").splitlines()
SHARED = None


def line_of(mark):
    (number,) = [n for n, line in enumerate(LINES, 1) if line.endswith(f"# {mark}")]
    return number


def only_finding(obj, pickler="pickle"):
    (finding,) = check_picklable(obj, pickler=pickler, raise_exception=False).findings
    return finding


def underlined(finding):
    lines = str(finding).splitlines()
    marks = next(n for n, line in enumerate(lines) if set(line.strip()) == {"^"})
    return lines[marks - 1][lines[marks].index("^") : len(lines[marks])]


class Base:
    def __init__(self):
        self.lazy = None
        self.table = {}

    def open(self):
        self.lazy = threading.Lock()  # lazy

    def fill(self):
        self.table["a"] = threading.Lock()  # table

    def unpack(self):
        self.number, self.__private = 1, threading.Lock()  # private

    @functools.cached_property
    def cached(self):  # cached
        return threading.Lock()


class OpensLate:
    def __init__(self, given=None):
        self.first, self.path = None, str(given)
        self.second = given
        self.shards = [None] * 2

    def open_first(self):
        self.first = threading.Lock()  # first of a pair

    def open_second(self):
        self.second = self.second or threading.Lock()  # optional

    def open_shard(self):
        lock = threading.Lock()
        self.shards[1] = lock  # shard

    def close(self):
        self.first = self.second = None


@dataclasses.dataclass
class OpensElsewhere:
    own: object = None
    shared = None
    table = dict.fromkeys("ab")

    def __getitem__(self, index):
        return self.own, self.shared, self.table, LATE

    def open_own(self):
        if self.own is None:
            object.__setattr__(self, "own", threading.Barrier(1))  # field

    def open_shared(self):
        type(self).shared = threading.Barrier(1)  # through the type

    def open_item(self):
        self.table["a"] = threading.Barrier(1)  # item of the class

    def open_global(self):
        global LATE
        LATE = threading.Barrier(1)  # late global

    def close(self):
        global LATE
        self.own = OpensElsewhere.shared = LATE = None
        self.table["a"] = None


LATE = None


class Child(Base):
    pass


@dataclasses.dataclass
class Settings:
    guard_of_settings: object


class Broken:
    def __getstate__(self):
        return {}["missing"]  # getstate


class ReadsState:
    guard = None

    def __getitem__(self, index):
        return helper(), self.guard


def helper():
    return SHARED


def connect():
    global SHARED
    SHARED = sqlite3.connect(":memory:")  # global
    SHARED.create_function("twice", 1, lambda x: 2 * x)


def test_the_form_of_a_report(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    dataset = Child()
    dataset.steps = [abs, lambda x: 1 - x]  # form
    dataset.open()
    assert str(check_picklable(dataset, raise_exception=False)).splitlines() == [
        "2 objects cannot be pickled",
        "",
        "obj.lazy: a lock (threading.Lock)",
        f"  test_check_sources.py:{line_of('lazy')}, in Base.open",
        f"    {LINES[line_of('lazy') - 1].strip()}",
        "  It guards the threads of one process, and means nothing in another.",
        "  Fix: create it on first use, or share a safeloader.get_context().Lock() between "
        "processes.",
        "",
        "obj.steps[1]: a lambda",
        f"  test_check_sources.py:{line_of('form')}",
        f"    {LINES[line_of('form') - 1].strip()}",
        "                          ^^^^^^^^^^^^^^^",
        "  pickle finds functions by name, and a lambda has none.",
        "  Fix: define it with `def` at module level, or use functools.partial.",
        "",
        "safeloader's DataLoader carries all of these. To check for that loader, pass "
        '--pickler safeloader, or in Python pickler="safeloader".',
    ]


@pytest.mark.parametrize(
    ("act", "mark"),
    [
        (Child.open, "lazy"),
        (Child.fill, "table"),
        (Child.unpack, "private"),
        (lambda child: child.cached, "cached"),
    ],
)
def test_an_attribute_points_to_the_line_that_gave_it_its_value(act, mark):
    act(child := Child())
    finding = only_finding(child)
    assert (finding.filename, finding.lineno) == (__file__, line_of(mark))


@pytest.mark.parametrize(
    ("act", "mark"),
    [
        (OpensLate.open_first, "first of a pair"),
        (OpensLate.open_second, "optional"),
        (OpensLate.open_shard, "shard"),
    ],
)
def test_a_handle_points_to_where_it_is_opened(act, mark):
    act(obj := OpensLate())
    assert only_finding(obj).lineno == line_of(mark)


@pytest.mark.parametrize(
    ("method", "mark"),
    [
        ("open_own", "field"),
        ("open_shared", "through the type"),
        ("open_item", "item of the class"),
        ("open_global", "late global"),
    ],
)
def test_a_handle_outside_the_instance_points_to_where_it_is_opened(method, mark):
    dataset = OpensElsewhere()
    getattr(dataset, method)()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[__name__], "__spec__", None)  # workers cannot import it
            assert only_finding(dataset, "safeloader").lineno == line_of(mark)
    finally:
        dataset.close()


def test_an_attribute_set_from_outside():
    child = Child()
    child.added = threading.Lock()  # outside
    settings = Settings(guard_of_settings=threading.Lock())  # keyword
    assert only_finding(child).lineno == line_of("outside")
    assert only_finding(settings).lineno == line_of("keyword")


def test_an_error_in_getstate_points_to_where_it_was_raised():
    finding = only_finding(Broken())
    assert finding.lineno == line_of("getstate") and "KeyError: 'missing'" in finding.reason


def test_local_definitions():
    @functools.cache
    def cached():  # local cached
        pass

    @dataclasses.dataclass
    class Local:  # local class
        value: int = 0

    assert only_finding(cached).lineno == line_of("local cached")
    assert only_finding(cached.__wrapped__).lineno == line_of("local cached")
    assert only_finding(Local()).lineno == line_of("local class")


def test_a_captured_variable_is_named():
    cache_guard = threading.Barrier(1)
    obj = [lambda: cache_guard]  # captures
    finding = only_finding(obj, "safeloader")
    assert eval(finding.path) is cache_guard and finding.lineno == line_of("captures")
    assert "in the captured variable `cache_guard`" in str(finding)


def test_a_global_that_a_helper_reads(monkeypatch):
    monkeypatch.setitem(globals(), "SHARED", None)
    connect()
    dataset = ReadsState()
    finding = only_finding(dataset, "safeloader")
    assert eval(finding.path) is SHARED and finding.lineno == line_of("global")
    assert "in the global `SHARED`" in str(finding)
    assert check_picklable(dataset), "plain pickle does not send globals"


def test_a_class_attribute(monkeypatch):
    monkeypatch.setattr(ReadsState, "guard", None)
    ReadsState.guard = threading.Barrier(1)  # class attribute
    dataset = ReadsState()
    finding = only_finding(dataset, "safeloader")
    assert eval(finding.path) is dataset.guard and finding.lineno == line_of("class attribute")


def cell(source, name):
    """Runs source as a notebook does: it is in linecache and in no file."""
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


EXPRESSIONS = [
    "lambda x: x + 1",
    "lambda x: x - 1",
    "lambda x: x + 2",
    "lambda y: y + 1",
    "lambda: 0",
    "lambda: 'é'",
    "lambda x: x.real",
    "lambda x: lambda: x",
    "lambda x=lambda: 3: x",
]


def test_each_lambda_of_a_line_is_told_apart():
    steps = cell(f"steps = ['ü', {', '.join(EXPRESSIONS)}]\n", "<cell 1>")["steps"][1:]
    assert [underlined(only_finding(step)) for step in steps] == EXPRESSIONS
    assert underlined(only_finding(steps[-2](1))) == "lambda: x"
    assert underlined(only_finding(steps[-1]())) == "lambda: 3"


OPENER = "def open(self):\n    self.other = None\n    self.other = threading.Lock()\n"


def opened_by(function):
    """The finding for an attribute that only this method sets."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Child, "opener", function, raising=False)
        (child := Child()).opener()
        return only_finding(child)


def test_a_method_in_a_cell_has_its_line():
    finding = opened_by(cell(f"import threading\n{OPENER}", "<cell 2>")["open"])
    assert (finding.filename, finding.lineno) == ("<cell 2>", 4)


@pytest.mark.parametrize("filename", ["<no source>", "<string>", "deleted.py"])
def test_code_without_source_gives_way_to_the_line_that_asked(filename):
    namespace = {"threading": threading}
    exec(compile(f"{OPENER}step = lambda: 0", filename, "exec"), namespace)
    for finding in opened_by(namespace["open"]), only_finding(namespace["step"]):
        assert finding.filename == __file__ and "check_picklable(" in finding.source


def test_a_function_that_a_library_generated_is_not_pointed_at():
    generated = cell("__name__ = 'json'\nstep = lambda: 0\n", "<generated by a library>")["step"]
    child = Child()
    child.generated = generated  # generated
    assert only_finding(child).lineno == line_of("generated")


def test_definitions_that_torch_would_not_find_are_noted(tmp_path):
    run_script(
        tmp_path,
        """
        from safeloader import check_picklable

        class Above:
            pass

        (unguarded,) = check_picklable(Above()).notes
        assert unguarded.startswith("Above: defined in a notebook, or a script with no"), unguarded

        if __name__ == "__main__":
            class Below:
                pass

            assert check_picklable(Above()).notes == ()
            (note,) = check_picklable([Above(), Below()]).notes
            assert note.startswith("Below: "), note
            print("OK")
        """,
    )
