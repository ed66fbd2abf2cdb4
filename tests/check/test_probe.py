"""What a real worker shows, and the pieces that compare samples and restore the dataset."""

import collections
import dataclasses
import itertools
import os
import random
import re
import signal
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from safeloader import DataLoader, SafeLoaderWarning, check_picklable
from safeloader._check.comparing import first_difference, outline
from safeloader._lint import unchanged


class Sized:
    def __len__(self):
        return 3


class Noisy(Sized):
    """It opens a handle on first use, edits its rows, and draws from every generator."""

    def __init__(self):
        self.handle, self.rng = None, np.random.default_rng(0)
        self.rows = [{"seen": 0} for _ in range(3)]

    def __getitem__(self, index):
        self.handle = self.handle or threading.Lock()
        self.rows[index]["seen"] += 1
        draws = random.random(), np.random.rand(2), torch.rand(2), self.rng.random()
        return self.rows[index], draws


class LosesItsScale(Sized):
    def __init__(self):
        self.scale = 2

    def __setstate__(self, state):
        self.scale = min(state["scale"], 1)

    def __getitem__(self, index):
        return {"x": torch.tensor([0, index * self.scale]), "step": lambda: 0}


class FailsToLoad(Sized):
    def __init__(self):
        self.size = 3

    def __setstate__(self, state):
        self.size = state["length"]

    def __getitem__(self, index):
        return index


class Matches(Sized):
    def __getitem__(self, index):
        return {"year": re.search("2", str(index))}


class Repeats(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


@dataclasses.dataclass
class Record:
    value: object


def probe(dataset, count=5):
    return check_picklable(dataset, probe=count, raise_exception=False)


def compare(left, right):
    return first_difference(outline(left), outline(right))


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed():
    random.seed(5), np.random.seed(5), torch.manual_seed(5)


def test_a_sound_dataset_passes_and_nothing_changes():
    dataset = Noisy()
    seed()
    expected = draws()
    seed()
    report = probe(data.DataLoader(dataset, shuffle=True))
    assert report.ok and [note for note in report.notes if "random generator" not in note] == []
    assert draws() == expected
    assert dataset.handle is None and dataset.rows == [{"seen": 0}] * 3
    assert dataset.rng.random() == np.random.default_rng(0).random()


def test_values_that_differ_and_samples_that_only_safeloader_carries():
    different, carried = probe(LosesItsScale()).findings
    assert (different.path, different.count) == ("dataset[1]['x'][1]", 2)
    assert "the main process got 2 and the worker got 1" in different.reason
    assert (carried.path, carried.kind) == ("dataset[0]['step']", "lambda")


def test_what_fails_only_on_load():
    (finding,) = probe(FailsToLoad()).findings
    assert (finding.path, finding.kind) == ("dataset", "worker-error")
    assert finding.source == 'self.size = state["length"]' and "KeyError" in finding.reason


class Advises(Sized):
    def __getitem__(self, index):
        raise ValueError(f'No shard. Fix: download it.\n  File "{__file__}", line 1, in other')


def test_the_words_of_an_error_change_neither_its_quotation_nor_its_line():
    (finding,) = probe(Advises()).findings
    assert finding.kind == "sample-error" and finding.source.startswith("raise ValueError")
    assert "reported ValueError: No shard. Fix: download it." in finding.reason


def test_a_sample_that_cannot_travel_back():
    (finding,) = probe(Matches()).findings
    assert (finding.path, finding.kind) == ("dataset[2]['year']", "regex-match")
    assert finding.source.startswith('return {"year"')


@pytest.mark.slow
def test_a_stream_that_every_worker_repeats():
    report = probe(Repeats())
    assert report.ok and "repeats the whole of dataset" in report.notes[0]


def test_no_worker_is_tried_for_what_cannot_be_sent():
    report = probe([threading.Barrier(1)])
    assert [finding.kind for finding in report.findings] == ["lock"]
    assert report.notes == ("No worker was tried: fix the above first.",)


def test_a_probe_needs_a_dataset():
    with pytest.raises(TypeError, match="needs a dataset"):
        probe(abs)


@pytest.mark.parametrize(
    ("make", "suffix"),
    [
        (lambda n: n, ""),
        (lambda n: [0, (str(n),)], "[1][0]"),
        (lambda n: {"a": n / 1e12}, "['a']"),
        (lambda n: {n}, ""),
        (lambda n: [n * 1j], "[0]"),
        (lambda n: torch.nested.nested_tensor([torch.tensor([n])], layout=torch.jagged), "[0][0]"),
        (lambda n: [0] * n, ""),
        (lambda n: Record(np.array([[float("nan"), n]])), ".value[0, 1]"),
        (lambda n: np.array(["a", str(n)]), "[1]"),
        (lambda n: torch.zeros(n), ""),
        (lambda n: torch.zeros(1, dtype=[torch.int8, torch.int16][n - 1]), ""),
        (lambda n: torch.tensor([n], dtype=torch.bfloat16), "[0]"),
        (lambda n: torch.tensor([0, n]).to_sparse(), "[1]"),
        (lambda n: Image.new("L", (2, 2), n), None),
    ],
)
def test_first_difference(make, suffix):
    assert compare(make(1), make(1)) is None
    difference = compare(make(1), make(2))
    assert difference and suffix in (None, difference.suffix)


def test_rounding_and_identity_are_no_difference():
    assert compare(torch.tensor([1.0, 0.0]), torch.tensor([1.000001, 1e-8])) is None
    assert compare(object(), object()) is None


def test_a_file_is_put_back_to_its_position():
    with open(__file__, "rb") as file:
        with unchanged(data.Subset(Record(file), [0])):
            file.seek(0, os.SEEK_END)
        assert file.tell() == 0


def test_slots_and_queues_are_put_back():
    slotted = dataclasses.make_dataclass("Slotted", ["rows", "at"], slots=True)
    slotted.__module__ = __name__
    dataset = slotted(collections.deque([1, 2]), 0)
    with unchanged(dataset):
        dataset.at = dataset.rows.popleft()
    assert ([*dataset.rows], dataset.at) == ([1, 2], 0)


class MovesInWorkers(Sized):
    def __getitem__(self, index):
        return torch.ones(1).to("cuda" if data.get_worker_info() else "cpu")


@pytest.mark.slow
def test_a_move_to_cuda_is_a_finding_only_without_a_device():
    with pytest.warns(SafeLoaderWarning, match="moves a tensor to CUDA"):
        assert check_picklable(DataLoader(MovesInWorkers(), device="auto"), probe=1)
    (finding,) = check_picklable(MovesInWorkers(), probe=1, raise_exception=False).findings
    assert "safeloader.DataLoader" in finding.fix and str(finding).count("Fix:") == 1


TALLY, SEEN = 0, {"kept"}


class Tallies(Sized):
    reads = 0

    def __init__(self):
        self.table = np.zeros(3)

    def __getitem__(self, index):
        global TALLY, NEW
        TALLY, NEW = TALLY + 1, None
        Tallies.reads += 1
        SEEN.discard("kept")
        SEEN.add(index)
        self.table += 1
        return self.table, TALLY, Tallies.reads, SEEN


@pytest.mark.slow
def test_globals_class_attributes_and_arrays_are_put_back():
    dataset = Tallies()
    assert probe(dataset).notes == () and probe(dataset).ok
    assert (TALLY, SEEN, Tallies.reads, dataset.table.sum()) == (0, {"kept"}, 0, 0)
    assert "NEW" not in globals()


class Signals:
    """It takes a signal while it is being pickled for the nth time."""

    def __init__(self, turn):
        self.turns = itertools.count(-turn)

    def __reduce__(self):
        if next(self.turns) == 0:
            signal.raise_signal(signal.SIGTERM)
        raise TypeError("cannot be pickled")


@pytest.mark.parametrize("turn", range(3))
def test_a_signal_handlers_error_is_no_finding(turn):
    def stop(*_):
        raise TypeError("preempted")

    before = signal.signal(signal.SIGTERM, stop)
    try:
        with pytest.raises(TypeError, match="preempted"):
            check_picklable(Signals(turn), raise_exception=False)
    finally:
        signal.signal(signal.SIGTERM, before)
