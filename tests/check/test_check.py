"""What check_picklable finds, what it calls it, and what it leaves alone."""

import collections
import concurrent.futures
import dataclasses
import functools
import gc
import io
import json
import mmap
import multiprocessing
import pickle
import pickletools
import queue
import random
import re
import sched
import socket
import sqlite3
import sys
import threading
import tracemalloc
import unittest.mock
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from safeloader import PicklabilityError, check_picklable
from safeloader._check import kinds

SPAWN = multiprocessing.get_context("spawn")
Pair = collections.namedtuple("Pair", "left right")


class Holder:
    def __init__(self, **parts):
        vars(self).update(parts)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

    def __hidden(self):
        return 1


class Slots:
    __slots__ = ("empty", "full")

    def __init__(self, full):
        self.full = full


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class CarefulForwarding(Forwarding):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class DropsItsLock(Holder):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


class Reduced:
    def __init__(self, kept):
        self.kept, self.lock = kept, threading.Lock()

    def __reduce__(self):
        return Reduced, (self.kept,)


class Renames(Holder):
    def __getstate__(self):
        return {"other": [1, self.value]}


class Refuses:
    def __reduce__(self):
        raise ValueError("not today")


class Hostile(Holder):
    def __repr__(self):
        raise RuntimeError("repr")

    def __eq__(self, other):
        raise RuntimeError("eq")

    def __bool__(self):
        raise RuntimeError("bool")

    def __hash__(self):
        return 1


class Endless:
    def __reduce__(self):
        return Pair, (Endless(), Endless())


class Steps(list):
    pass


def findings(obj, pickler="pickle"):
    return check_picklable(obj, pickler=pickler, raise_exception=False).findings


def summary(obj, pickler="pickle"):
    return [(finding.path, finding.kind) for finding in findings(obj, pickler)]


def local_function():
    def inner():
        pass

    return inner


def local_instance():
    class Local:
        pass

    return Local()


def renamed():
    return type(local_function)(local_function.__code__, globals())


CARRIED = {
    "lambda": lambda: lambda: 0,
    "local-function": local_function,
    "local-class": local_instance,
    "wrong-name": renamed,
    "open-file": lambda: open(__file__),
    "lock": threading.Event,
    "module": lambda: json,
    "dict-view": lambda: {1: 2}.keys(),
    "non-leaf-tensor": lambda: torch.ones(2, requires_grad=True) * 2,
    "getattr-wrapper": lambda: Forwarding([1]),
}
REFUSED = [
    ("generator", lambda: (n for n in range(3))),
    ("sqlite", lambda: sqlite3.connect("").execute("create temp table t (x)").connection),
    ("zip", lambda: zipfile.ZipFile(io.BytesIO(), "w")),
    ("mmap", lambda: mmap.mmap(-1, 16)),
    ("socket", socket.socket),
    ("lock", lambda: threading.Barrier(1)),
    ("thread", threading.Thread),
    ("thread", queue.Queue),
    ("thread", threading.local),
    ("thread", concurrent.futures.ThreadPoolExecutor),
    ("weak-reference", lambda: weakref.ref(Holder)),
    ("regex-match", lambda: re.match("a", "a")),
    ("other", Refuses),
]


@pytest.mark.parametrize("kind", CARRIED)
def test_what_only_safeloader_carries(kind):
    dataset = Holder(part=CARRIED[kind]())
    assert summary(dataset) == [("dataset.part", kind)]
    assert summary(dataset, "safeloader") == []


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
@pytest.mark.parametrize(("kind", "make"), REFUSED)
def test_what_nothing_carries(kind, make, pickler):
    assert summary(Holder(part=make()), pickler) == [("dataset.part", kind)]


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork context")
@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
def test_multiprocessing_objects_need_the_spawn_context(pickler):
    def make(context):
        return Holder(
            value=context.Value("i"),
            lock=context.Lock(),
            queue=context.Queue(),
            event=context.Event(),
            barrier=context.Barrier(1),
            raw=context.RawArray("i", 4),
            pipe=context.Pipe(),
        )

    names = ["value", "lock", "queue", "event", "barrier"] * (pickler == "pickle")
    expected = [(f"dataset.{name}", "fork-context") for name in names]
    assert summary(make(multiprocessing.get_context("fork")), pickler) == expected
    assert summary(make(SPAWN), pickler) == []
    assert multiprocessing.context.get_spawning_popen() is None


def test_a_method_that_cannot_be_looked_up_again():
    dataset = Holder()
    dataset.method = dataset._Holder__hidden
    assert summary(dataset) == [("dataset.method", "wrong-name")]


def object_array(item):
    array = np.empty((2, 2), object)
    array[1, 0] = item
    return array


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
@pytest.mark.parametrize(
    ("wrap", "suffix"),
    [
        (lambda x: [0, (1, x)], "[1][1]"),
        (lambda x: {"a": {3: x}}, "['a'][3]"),
        (lambda x: {x}, None),
        (lambda x: {x: 1}, None),
        (lambda x: {Hostile(): x}, None),
        (lambda x: Holder(**{"not a name": x}), None),
        (lambda x: Slots(x), ".full"),
        (lambda x: Frozen(x), ".value"),
        (lambda x: Pair(1, x), ".right"),
        (lambda x: Steps([1, x]), "[1]"),
        (lambda x: collections.OrderedDict(a=x), "['a']"),
        (lambda x: collections.deque([0, x]), "[1]"),
        (lambda x: collections.Counter(a=x), "['a']"),
        (lambda x: functools.partial(max, 1, x), ".args[1]"),
        (lambda x: functools.partial(max, key=x), ".keywords['key']"),
        (lambda x: Holder(inner=x).__len__, ".__self__.inner"),
        (lambda x: Reduced([x]), ".kept[0]"),
        (lambda x: DropsItsLock(lock=threading.Lock(), inner=x), ".inner"),
        (lambda x: Renames(value=x), ".value"),
        (lambda x: Hostile(inner=x), ".inner"),
        (lambda x: CarefulForwarding(x), ".inner"),
        (lambda x: ValueError(x), ".args[0]"),
        (lambda x: data.Subset(data.ConcatDataset([[x]]), [0]), ".dataset.datasets[0][0]"),
        (object_array, "[(1, 0)]"),
    ],
)
def test_the_path_can_be_typed(wrap, suffix, pickler):
    lock = threading.Barrier(1)
    dataset = Holder(part=wrap(lock))
    (finding,) = findings(dataset, pickler)
    assert eval(finding.path) is lock
    assert suffix is None or finding.path == f"dataset.part{suffix}"


def test_what_pickle_leaves_out_is_no_finding():
    dataset = Holder(a=DropsItsLock(lock=threading.Lock()), b=Reduced(1), c=CarefulForwarding([]))
    dataset.cycle = [dataset]
    assert check_picklable(dataset)


def test_a_library_object_is_named_in_place_of_its_private_parts():
    (finding,) = findings(Holder(clock=sched.scheduler()))
    assert (finding.path, finding.kind) == ("dataset.clock", "lock")
    assert "a sched.scheduler, which holds a lock" in str(finding)


def test_the_users_lambda_is_named_inside_a_library_object():
    model = torch.nn.Sequential(torch.nn.ReLU())
    model[0].register_forward_hook(hook := lambda *_: None)
    dataset = Holder(model=model)
    (finding,) = findings(dataset)
    assert eval(finding.path) is hook


def test_repeats_are_folded_and_causes_are_not():
    shared = lambda: 1
    dataset = Holder(
        many=[lambda: n for n in range(500)],
        rows=[Holder(lock=threading.Lock()) for _ in range(7)],
        things=[type(first)() for first in [local_instance()] * 3],
        once=shared,
        again=shared,
        guard=threading.Lock(),
    )
    assert [(finding.path, finding.count) for finding in findings(dataset)] == [
        ("dataset.many[0]", 500),
        ("dataset.rows[0].lock", 7),
        ("dataset.things[0]", 3),
        ("dataset.once", 1),
        ("dataset.guard", 1),
    ]


def test_thousands_of_causes_give_a_short_report():
    dataset = Holder(**{f"lock_{n}": threading.Lock() for n in range(3000)})
    report = check_picklable(dataset, raise_exception=False)
    assert sum(finding.count for finding in report.findings) == 3000
    assert len(str(report).splitlines()) < 200


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
@pytest.mark.parametrize("link", [lambda x: [x], lambda x: Holder(next=x)])
def test_deep_nesting_is_a_finding_beside_the_others(link, pickler):
    chain = None
    for _ in range(30_000):
        chain = link(chain)
    dataset = Slots([threading.Barrier(1), chain])
    paths = dict(summary(dataset, pickler))
    assert paths.pop("obj.full[0]") == "lock"
    ((path, kind),) = paths.items()
    assert kind == "too-deep" and "obj.full[1]".startswith(path) and path != "obj"


def test_a_reduction_without_end_is_a_finding():
    assert [kind for _, kind in summary(Holder(part=Endless()))] == ["too-deep"]


class Recurses:
    def __getstate__(self):
        return self.__getstate__()


class HasSetter:
    def __reduce__(self):
        return HasSetter, (), {"size": 1}, None, None, lambda obj, state: None


def test_a_hook_that_calls_itself_is_not_taken_for_deep_nesting():
    (finding,) = findings(Holder(part=Recurses()))
    assert (finding.path, finding.kind) == ("dataset.part", "other")
    assert "RecursionError" in finding.reason and finding.source == "return self.__getstate__()"


class ReducesBadly:
    def __reduce__(self):
        return 1, 2


@pytest.mark.parametrize("make", [lambda: unittest.mock.Mock(spec=Holder), ReducesBadly])
def test_a_reduction_that_pickle_rejects_hides_no_later_finding(make):
    dataset = Slots([make(), threading.Lock()])
    assert summary(dataset) == [("obj.full[0]", "other"), ("obj.full[1]", "lock")]


def test_a_refusal_that_has_no_path_is_a_finding_still():
    assert summary(Holder(part=HasSetter())) == [("dataset", "other")]


def test_a_loader_is_checked_part_by_part():
    dataset = Holder(transform=lambda x: x)
    loader = data.DataLoader(dataset, shuffle=True, worker_init_fn=local_function())
    report = check_picklable(loader, raise_exception=False)
    assert [x.path for x in report.findings] == ["dataset.transform", "worker_init_fn"]
    assert str(report).endswith("Checked and fine: collate_fn, sampler")


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
def test_a_sampler_is_checked_and_not_advanced(pickler):
    batches = ([n] for n in range(2))
    loader = data.DataLoader(Holder(), batch_sampler=batches)
    assert summary(loader, pickler) == [("batch_sampler", "generator")]
    assert list(batches) == [[0], [1]]


@pytest.mark.filterwarnings("ignore")
def test_a_datapipe_is_seen_through_its_wrapper():
    pipe = data.datapipes.iter.IterableWrapper([threading.Lock()])
    assert summary(data.DataLoader(pipe)) == [("dataset.iterable[0]", "lock")]


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
@pytest.mark.parametrize("offender", [None, threading.Lock()])
def test_a_check_copies_and_changes_nothing(pickler, offender):
    tensor = torch.nn.Parameter(torch.zeros(1000))
    array = np.zeros(20_000_000)  # far larger than the globals of all the test modules
    dataset = Holder(a=array, b=array[::2], c=np.ma.array(array), t=tensor, x=offender)
    loader = data.DataLoader(dataset, shuffle=True)
    findings(loader, pickler)
    before = tensor.data_ptr(), random.getstate(), torch.get_rng_state().tolist()
    tracemalloc.start()
    try:
        findings(loader, pickler)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 8
    assert not tensor.is_shared()
    assert before == (tensor.data_ptr(), random.getstate(), torch.get_rng_state().tolist())


def test_a_check_does_not_keep_the_object_alive():
    dataset = Holder(transform=lambda x: x, part=Refuses())
    findings(dataset)  # the first imports leave cycles of their own
    dataset = Holder(transform=lambda x: x, part=Refuses())
    alive = weakref.ref(dataset)
    gc.disable()
    try:
        findings(dataset)
        del dataset
        assert alive() is None
    finally:
        gc.enable()


def test_notes_give_sizes_and_generators():
    inner = Holder(images=np.zeros(2_000_000, np.uint8), names=[str(n) for n in range(50_000)])
    inner.masks, inner.rng = torch.zeros(250_000), np.random.default_rng(0)
    report = check_picklable(data.Subset(inner, [0]))
    size, generator = report.notes
    assert "its own copy of 2 MiB, and all share 977 KiB" in size
    assert "dataset.dataset.images (2 MiB), dataset.dataset.masks (977 KiB)" in size
    assert generator.startswith("dataset.dataset.rng is a random generator")
    assert "all share 3 MiB" in check_picklable(inner, pickler="safeloader").notes[0]


def test_a_samplers_generator_needs_no_note():
    loader = data.DataLoader(Holder(), shuffle=True, generator=torch.Generator())
    assert check_picklable(loader).notes == ()


def test_the_error_holds_the_report_and_can_be_pickled():
    with pytest.raises(pickle.PicklingError) as caught:
        check_picklable(Holder(transform=lambda x: x))
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is PicklabilityError and not error.report and not error.report.ok
    assert str(error) == str(error.report) == str(caught.value)
    assert json.loads(json.dumps(error.report.to_dict()))["findings"][0]["kind"] == "lambda"


def test_a_pickled_report_names_no_private_module():
    report = check_picklable([lambda: n for n in range(2)], raise_exception=False)
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(report)) if type(text) is str]
    assert "safeloader" in texts and not [x for x in texts if x.startswith("safeloader.")]


def test_a_report_that_an_earlier_release_pickled_keeps_its_text():
    stored = Path(__file__).parents[1] / "released/objects-c05b781.pickle"
    pickles = pickle.loads(stored.read_bytes())
    report, error = pickle.loads(pickles["Report"]), pickle.loads(pickles["PicklabilityError"])
    assert "obj['lock']: a lock (threading.Lock)" in str(error)  # the text that was stored
    assert str(report) == str(error.report) == str(error)
    assert b"safeloader._" not in pickle.dumps(report)


@pytest.mark.parametrize("options", [{"pickler": "dill"}, {"probe": -1}, {"probe": "3"}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        check_picklable([], **options)


def test_torchvision_transforms():
    transforms = pytest.importorskip("torchvision.transforms")
    from torchvision import tv_tensors
    from torchvision.datasets import FakeData
    from torchvision.transforms import v2

    old = transforms.Compose([transforms.ToTensor(), transforms.Lambda(lambda x: 1 - x)])
    new = v2.Compose([v2.RandomApply([v2.Lambda(lambda x: x)]), v2.RandomCrop(2)])
    dataset = data.ConcatDataset([FakeData(transform=old), FakeData(transform=new)])
    dataset.mask = tv_tensors.Mask(torch.zeros(2, 2))
    assert summary(dataset) == [
        ("dataset.datasets[0].transform.transforms[1].lambd", "lambda"),
        ("dataset.datasets[1].transform.transforms[0].transforms[0].lambd", "lambda"),
    ]
    assert not dataset.mask.is_shared()


@pytest.mark.parametrize("pickler", ["pickle", "safeloader"])
def test_handles_of_libraries(tmp_path, pickler):
    h5py, lmdb = pytest.importorskip("h5py"), pytest.importorskip("lmdb")
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    with (
        h5py.File(tmp_path / "a.h5", "w") as file,
        lmdb.open(str(tmp_path / "db")) as environment,
        tensorboard.SummaryWriter(tmp_path) as writer,
    ):
        rows = file.create_dataset("rows", data=[1])
        found = findings(Holder(file=file, rows=rows, db=environment, log=writer), pickler)
    assert [(str(finding).splitlines()[0], finding.kind) for finding in found] == [
        ("dataset.file: an open h5py.File", "h5py"),
        ("dataset.rows: an open h5py.Dataset", "h5py"),
        *[("dataset.db: an open lmdb.Environment", "lmdb")] * (pickler == "pickle"),
        ("dataset.log: a TensorBoard SummaryWriter", "summary-writer"),
    ]


def test_the_docs_list_every_kind():
    page = (Path(__file__).parents[2] / "docs/checking.md").read_text(encoding="utf-8")
    table = page.partition("## Kinds")[2].partition("## Notes")[0]
    known = vars(kinds).values()
    first_column = " ".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE))
    assert {*re.findall(r"`([\w-]+)`", first_column)} == {
        kind.name for kind in known if isinstance(kind, kinds.Kind)
    }
