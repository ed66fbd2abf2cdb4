"""`load(unknown="placeholder")` builds what is safe, and runs nothing from the file."""

import collections
import copy
import enum
import io
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from programs import write

import safeloader


class Schedule:
    def __init__(self):
        self.warmup = torch.tensor(100)

    def step(self):
        pass


class Options(dict):
    pass


class Layers(list):
    pass


class Stage(enum.Enum):
    FIT = 1


class Marked(torch.Tensor):
    pass


class Grid(np.ndarray):
    pass


class Folder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def load(data):
    return safeloader.load(io.BytesIO(data), unknown="placeholder")


def saved(obj, **options):
    file = io.BytesIO()
    torch.save(obj, file, **options)
    return file.getvalue()


FORMATS = {
    "zip": saved,
    "legacy": lambda obj: saved(obj, _use_new_zipfile_serialization=False),
    **{f"pickle {n}": lambda obj, n=n: pickle.dumps(obj, n) for n in (0, 2, 5)},
}


@pytest.mark.parametrize("dumps", FORMATS.values(), ids=FORMATS)
def test_each_unknown_object_is_named_and_the_rest_is_built(dumps, tmp_path):
    schedule = Schedule()
    unknown = {
        "Schedule": schedule,
        "Options": Options(lr=0.1, decay=0),
        "Layers": Layers([1, 2]),
        "Stage": Stage.FIT,
        "Marked": torch.ones(2).as_subclass(Marked),
        "Grid": np.ones(2).view(Grid),
        "mkdir": Folder(str(tmp_path / "made")),
        "Folder": collections.defaultdict(Folder, a=1),
        "saved": saved,
    }
    rest = {"weight": torch.arange(3), "again": [schedule, schedule.step], "by": {Stage: 1}}
    got = load(dumps({"unknown": unknown, **rest}))
    for name, held in got["unknown"].items():
        assert "placeholder for" in repr(held) and name in repr(held) and not callable(held)
    assert got["weight"].tolist() == [0, 1, 2] and list(got["by"].values()) == [1]
    assert got["again"][0] is got["unknown"]["Schedule"] and not (tmp_path / "made").exists()
    assert got["unknown"]["Schedule"].state["warmup"].item() == 100
    assert got["unknown"]["Marked"].args[0].tolist() == [1, 1]
    assert got["unknown"]["Folder"].entries == {"a": 1}


def test_a_placeholder_keeps_what_the_file_gave_it():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    got = load(saved([model, Options(lr=0.1), Layers([1]), Layers([1, 2])]))
    assert repr(got[0]) == "<placeholder for torch.nn.modules.container.Sequential(...)>"
    assert got[0].state["_modules"]["0"].state["_parameters"]["weight"].equal(model[0].weight)
    assert (got[1].entries, got[2].items, got[3].items) == ({"lr": 0.1}, [1], [1, 2])


def test_using_or_saving_a_placeholder_says_what_it_is(tmp_path):
    got = load(saved({"schedule": Schedule()}))
    assert copy.deepcopy(got) == got
    with pytest.raises(AttributeError, match=r"Schedule.*'warmup'.*Fix"):
        got["schedule"].warmup  # noqa: B018
    with pytest.raises(TypeError, match=r"Schedule.*'warmup'.*Fix: .*\.entries"):
        got["schedule"]["warmup"]
    with pytest.raises(pickle.PicklingError, match=r"Schedule.*Fix"):
        safeloader.save(got, tmp_path / "again.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"\x80\x02(K\x01iold\nThing\n.", "old.Thing"),
        (b"\x80\x02(cold\nThing\nK\x01o.", "old.Thing"),
        (b"\x80\x04cold\nThing\n)}\x8c\x01aK\x01s\x92.", "old.Thing"),
        (b"\x80\x02cbuiltins\ngetattr\ncbuiltins\nint\nX\x04\0\0\0real\x86R.", "getattr"),
        (b"\x80\x02ccollections\nCounter\n)R}X\x01\0\0\0aK\x01sb.", "collections.Counter"),
    ],
    ids=["INST", "OBJ", "NEWOBJ_EX", "getattr", "state"],
)
def test_rarer_ways_to_make_an_object(data, name):
    assert name in repr(load(data))


def test_the_limit_on_nesting_holds():
    data = b"\x80\x02" + b"cold\nThing\n" * 3000 + b"N" + b"\x85R" * 3000 + b"."
    with pytest.raises(pickle.UnpicklingError, match="nested more than"):
        load(data)


def test_damage_is_still_an_error():
    with pytest.raises(safeloader.CorruptFileError):
        load(pickle.dumps([Schedule(), "text"])[:-4])


def test_a_module_is_not_imported(tmp_path, monkeypatch):
    write(tmp_path / "old_lab.py", "raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert repr(load(b"\x80\x02cold_lab\nThing\n.")) == "<placeholder for old_lab.Thing>"
    assert "old_lab" not in sys.modules


@pytest.mark.parametrize(
    ("name", "trusted", "kind"),
    [
        (b"no_such_lab\nThing", False, pickle.UnpicklingError),
        (b"no_such_lab\nThing", True, ModuleNotFoundError),
        (b"json\nThing", True, AttributeError),
    ],
)
def test_errors_offer_it(name, trusted, kind):
    with pytest.raises(kind, match=r'(?s)\.Thing.*unknown="placeholder"'):
        safeloader.load(io.BytesIO(b"\x80\x02c" + name + b"\n."), trusted=trusted)


@pytest.mark.parametrize(
    "wrong", [{"unknown": "skip"}, {"unknown": "placeholder", "trusted": True}]
)
def test_wrong_arguments(wrong):
    with pytest.raises(ValueError, match=r"unknown=.*Fix"):
        safeloader.load(io.BytesIO(pickle.dumps(1)), **wrong)
