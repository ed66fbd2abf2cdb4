"""The comment `# safeloader: ignore` silences a finding, unless no worker can be given it."""

import threading
import warnings

import pytest
from sending import Holder, check
from torch.utils import data

from safeloader import DataLoader, PicklabilityError, check_picklable


def found(obj, **options):
    report = check_picklable(obj, raise_exception=False, **options)
    return [(each.path, each.kind) for each in report.findings]


class Guarded(Holder):
    def __init__(self):
        self.part = threading.Lock()  # fmt: skip  # safeloader:ignore, it is idle


class Running(Holder):
    def __init__(self):
        self.part = (n for n in range(2))  # safeloader: ignore


class Unread(Holder):
    def __init__(self):
        self.part = 1
        self.helper = threading.Thread()  # safeloader: ignore


def with_lambda():
    return Holder(lambda: 0)  # safeloader: ignore


@pytest.mark.parametrize("make", [with_lambda, Guarded])
def test_what_safeloader_carries_is_silenced(make):
    assert check_picklable(make())
    assert check(make())[1] == check(make(), pickling="strict")[1] == []


class Branching(Holder):
    def __init__(self, debug):
        if debug:
            self.part = threading.Lock()  # safeloader: ignore
        else:
            self.part = threading.RLock()


class Nested(Holder):
    def __init__(self):
        self.train, self.val = Holder(0), Holder(0)
        self.train.guard = threading.Lock()
        self.val.guard = threading.RLock()


class Twins(Holder):
    def __init__(self):
        self.train, self.val = Holder(0), Holder(0)
        self.train.turn = threading.Lock()  # safeloader: ignore
        self.val.turn = threading.Lock()


def unrelated(job):
    job.guard = threading.Lock()  # safeloader: ignore


def test_a_comment_on_another_assignment_silences_nothing():
    def lines(obj):
        return [each.source for each in check_picklable(obj, raise_exception=False).findings]

    assert lines(Branching(debug=False)) == ["self.part = threading.RLock()"]
    assert lines(Twins())
    assert lines(Nested()) == [
        "self.train.guard = threading.Lock()",
        "self.val.guard = threading.RLock()",
    ]


def test_only_the_comments_own_line_is_silenced():
    steps = [
        lambda: 0,  # safeloader: ignore
        lambda: "# safeloader: ignore",
        lambda: 2,  # safeloader: ignored
    ]
    assert found(steps) == [("obj[1]", "lambda"), ("obj[2]", "lambda")]
    (text,) = check(Holder(steps))[1]
    assert "part[0]" not in text and "part[1]" in text and "part[2]" in text


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
def test_what_no_worker_can_be_given_stays(pickler):
    report = check_picklable(Running(), pickler=pickler, raise_exception=False)
    assert [each.kind for each in report.findings] == ["generator"]
    assert "does not silence dataset.part" in report.notes[0]
    with pytest.raises(PicklabilityError, match="a generator"):
        check(Running())


def test_and_so_does_what_an_ignored_lambda_has_captured():
    rows = (n for n in range(2))
    dataset = Holder(lambda: next(rows))  # safeloader: ignore
    assert [kind for _, kind in found(dataset)] == ["generator"]


def test_and_what_is_left_behind():
    assert found(Unread()) == [("dataset.helper", "thread")]
    with pytest.raises(PicklabilityError, match=r"dataset\.helper"):
        check(Unread(), pickling="strict")


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
def test_no_worker_needs_the_sampler(pickler):
    assert check_picklable(data.DataLoader([1], sampler=Running()), pickler=pickler)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        DataLoader([1], sampler=Running(), num_workers=1)


class Differs(Holder):
    def __getitem__(self, index):  # safeloader: ignore
        if self.part and data.get_worker_info():
            raise KeyError  # safeloader: ignore
        return data.get_worker_info() is None


@pytest.mark.slow
def test_a_probes_difference_is_silenced_and_its_error_is_not():
    assert found(Differs(False), probe=1) == []
    assert found(Differs(True), probe=1) == [("dataset", "worker-error")]
