"""The check that a loader makes before it sends a dataset, and the one for a batch."""

import copy
import functools
import inspect
import pickle
import re
import threading
import types
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils import data

from safeloader import PicklabilityError, SafeLoaderWarning
from safeloader._check.batches import explain_batch
from safeloader._check.startup import Inspector, sampler_parts

TIMES_PICKLED = []


class Rows:
    def __init__(self, **parts):
        vars(self).update(parts)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.int64(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(())


class Counted:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        TIMES_PICKLED.append(self.name)
        return str, ()


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def send(inspector, dataset, pickling="warn", **kept):
    """The warnings of one send."""
    sent = {"dataset": dataset, "collate_fn": data.default_collate, "worker_init_fn": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert inspector.pack(sent, kept, pickling=pickling, import_script=None).data
    return [each for each in caught if each.category is SafeLoaderWarning]


def paths(error):
    return [finding.path for finding in error.value.report.findings]


CARRIED = [
    lambda: lambda: 0,
    lambda: defaultdict(lambda: 0),
    threading.Lock,
    lambda: types.MappingProxyType({}),
    lambda: open(__file__, "rb"),
    lambda: Forwarding([]),
    lambda: re,
    lambda: torch.ones(1, requires_grad=True) + 1,
    lambda: memoryview(b"a"),
    lambda: property(len),
]


@pytest.mark.parametrize("make", CARRIED)
def test_what_only_safeloader_carries(make):
    dataset, inspector = Rows(part=make()), Inspector()
    (warning,) = send(inspector, dataset)
    assert "dataset.part" in str(warning.message) and warning.filename == __file__
    assert send(inspector, dataset) == []
    assert send(Inspector(), dataset, "quiet") == []
    for _ in range(2):
        with pytest.raises(PicklabilityError, match=r"dataset\.part"):
            send(inspector, dataset, "strict")


@pytest.mark.parametrize("pickling", ["warn", "strict", "quiet"])
def test_what_nothing_carries(pickling):
    dataset = Rows(a=threading.Barrier(1), step=lambda x: (x.a, x.b), b=threading.Thread())
    with pytest.raises(PicklabilityError) as error:
        send(Inspector(), dataset, pickling)
    assert paths(error) == ["dataset.a", "dataset.b"] + ["dataset.step"] * (pickling == "strict")


def test_a_sampler_stays_in_the_trainer():
    sampler, inspector = (n for n in range(2)), Inspector()
    (warning,) = send(inspector, [1], sampler=sampler)
    assert "sampler: a generator" in str(warning.message)
    assert "only if the loader itself is pickled" in str(warning.message)
    assert send(inspector, [1], sampler=sampler) == []
    assert send(Inspector(), [1], "quiet", sampler=sampler) == []
    with pytest.raises(PicklabilityError, match="sampler: a generator"):
        send(Inspector(), [1], "strict", sampler=sampler)
    assert list(sampler) == [0, 1]


def test_a_later_epoch_warns_of_new_offenders_only():
    dataset, inspector = Rows(), Inspector()
    seen = []
    for epoch in range(3):
        dataset.first = lambda: epoch
        if epoch == 2:
            dataset.second = lambda: 2
        seen += [re.findall(r"dataset\.\w+:", str(x.message)) for x in send(inspector, dataset)]
    assert seen == [["dataset.first:"], ["dataset.second:"]]


@pytest.mark.parametrize("step", [abs, lambda x: x])
def test_a_later_epoch_pickles_the_dataset_once_and_the_sampler_never(step):
    dataset, inspector = Rows(part=Counted("dataset"), step=step), Inspector()
    sampler = Rows(source=dataset, part=Counted("sampler"))
    for warning in send(inspector, dataset, sampler=sampler):
        assert "sampler." not in str(warning.message)
    TIMES_PICKLED.clear()
    send(inspector, dataset, sampler=sampler)
    assert TIMES_PICKLED == ["dataset"]


def test_a_sampler_does_not_pickle_the_dataset_again():
    dataset = [Counted("dataset")]
    TIMES_PICKLED.clear()
    sampler = data.BatchSampler(data.RandomSampler(dataset), 1, False)
    assert send(Inspector(), dataset, batch_sampler=sampler) == []
    assert TIMES_PICKLED == ["dataset"]


def test_an_inspector_can_be_copied_with_its_loader():
    dataset, inspector = Rows(step=lambda: 0), Inspector()
    send(inspector, dataset)
    dataset.other = lambda: 1
    assert len(send(copy.deepcopy(inspector), dataset)) == 1


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_are_named_in_one_warning():
    mean = torch.zeros(2).cuda()
    dataset, inspector = Rows(table=torch.zeros(2).cuda(), step=lambda x: x - mean), Inspector()
    (warning,) = send(inspector, dataset)
    assert "dataset.table: a tensor on cuda:0" in str(warning.message)
    assert "a tensor on cuda:0, in the captured variable `mean`" in str(warning.message)
    assert send(inspector, dataset) == []


def test_sampler_parts():
    shuffled = data.DataLoader(Rows(), batch_size=2, shuffle=True)
    assert sampler_parts(shuffled) == {"sampler": shuffled.sampler}
    assert sampler_parts(data.DataLoader(Rows(), batch_size=None, sampler=[1])) == {"sampler": [1]}
    assert sampler_parts(data.DataLoader(Rows(), batch_sampler=[[1]])) == {"batch_sampler": [[1]]}
    assert sampler_parts(data.DataLoader(Stream())) == {}


def explained(batch, samples, indices):
    error = pickle.loads(pickle.dumps(explain_batch(batch, samples, indices, TypeError("why"))))
    return [(finding.path, finding.kind) for finding in error.report.findings]


def test_a_batch_is_explained_by_its_sample():
    carried = {"x": torch.ones(1, requires_grad=True) * 2, "f": lambda: 0}
    samples = [carried, {"x": re.match("a", "a"), "dropped": threading.Lock()}]
    batch = {"x": [sample["x"] for sample in samples], "f": carried["f"]}
    assert explained(batch, samples, [7, np.int64(9)]) == [("dataset[9]['x']", "regex-match")]
    assert explained(batch, samples, None) == [("samples[1]['x']", "regex-match")]
    assert explained(batch, None, [7, 9]) == [("batch['x'][1]", "regex-match")]


def test_the_first_wrapped_dataset_that_writes_the_key_is_pointed_at(monkeypatch):
    class First(Rows):
        def __getitem__(self, index):
            return {"guard": "first"}

    class Second(Rows):
        def __getitem__(self, index):
            return {"guard": "second"}

    dataset = data.ConcatDataset([First(), data.Subset(Second(), [0])])
    monkeypatch.setattr(data, "get_worker_info", lambda: types.SimpleNamespace(dataset=dataset))
    samples = [{"guard": threading.Lock()}]
    (finding,) = explain_batch(samples, samples, [0], TypeError()).report.findings
    assert finding.source == 'return {"guard": "first"}'


def test_what_collation_made_is_named_in_the_batch():
    with open(inspect.getfile(Rows)) as file:
        assert explained([1, file], [1], [0]) == [("batch[1]", "open-file")]


def test_what_collation_made_is_located_in_collate_fn():
    def collate(samples, size):
        return {"samples": samples, "guard": threading.Lock()}

    collate_fn = functools.partial(collate, size=1)
    (finding,) = explain_batch(collate_fn([1]), [1], [0], TypeError(), collate_fn).report.findings
    assert (finding.path, finding.lineno) == ("batch['guard']", collate.__code__.co_firstlineno + 1)


def test_a_batch_with_no_visible_fault_keeps_its_error():
    assert "TypeError: why" in str(explain_batch([1], [1], [0], TypeError("why")))
