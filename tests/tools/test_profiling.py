"""The profile. Time is a counter that only the code under test moves on."""

import functools
import sys

import pytest
import torch
from torch import nn
from torch.utils import data

import safeloader
from safeloader._bench.profiling import Tracer, summarise


@pytest.fixture
def ticks():
    """A list whose length is the time. Extending it runs no line of Python."""
    return []


def trace(ticks, function, samples=1):
    tracer, earlier = Tracer(ticks.__len__), sys.gettrace()
    sys.settrace(tracer.on_call)
    try:
        for index in range(samples):
            function(index)
    finally:
        sys.settrace(earlier)
    return summarise(tracer, samples)


def tree(profile):
    return [(x.depth, x.position, x.name, x.seconds) for x in profile.transforms]


class Compose:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, value):
        for step in self.steps:
            value = step(value)
        return value


class Costs(nn.Module):
    def __init__(self, ticks, cost):
        super().__init__()
        self.spend = functools.partial(ticks.extend, range(cost))

    def forward(self, value):
        self.spend()
        return value


def test_each_line_gets_its_own_time(ticks):
    def decode():
        ticks.extend(range(6))

    def read(index):
        ticks.extend(range(3))
        decode()
        with pytest.raises(ZeroDivisionError):
            ticks.append(0), 1 / 0

    profile = trace(ticks, read, samples=5)
    assert [(x.function, x.source, x.seconds, x.share) for x in profile.lines if x.seconds] == [
        ("decode", "ticks.extend(range(6))", 6, 0.6),
        ("read", "ticks.extend(range(3))", 3, 0.3),
        ("read", "ticks.append(0), 1 / 0", 1, 0.1),
    ]
    assert f"60% 6000.000 ms  test_profiling.py:{decode.__code__.co_firstlineno + 1}" in str(
        profile
    )


def test_transforms_of_every_kind_and_depth(ticks):
    def costing(cost):
        return lambda value: ticks.extend(range(cost))

    def scale(value, by):
        ticks.extend(range(by))

    def decorated(function):
        return lambda *arguments: function(*arguments)

    class Wrapped:
        @decorated
        def __call__(self, value):
            ticks.append(0)

    twice = Costs(ticks, 2)
    inner = nn.Sequential(twice, Costs(ticks, 5), twice)
    steps = costing(3), costing(4), functools.partial(scale, by=7), inner, Wrapped(), str
    profile = trace(ticks, Compose(*steps), samples=2)
    assert tree(profile) == [
        (0, None, "Compose", 24),
        (1, 0, "<lambda>", 3),
        (1, 1, "<lambda>", 4),
        (1, 2, "scale", 7),
        (1, 3, "Sequential", 9),
        (2, 0, "Costs", 2),
        (2, 1, "Costs", 5),
        (2, 2, "Costs", 2),
        (1, 4, "Wrapped", 1),
    ]
    assert "    [3] Sequential\n" in str(profile)


def test_pipelines_that_are_built_for_each_sample_add_up(ticks):
    profile = trace(ticks, lambda index: Compose(Costs(ticks, 2))(index), samples=3)
    assert tree(profile) == [(0, None, "Compose", 2), (1, 0, "Costs", 2)]
    assert [each.calls for each in profile.transforms] == [3, 3]


@pytest.mark.parametrize("module", ["torchvision.transforms", "torchvision.transforms.v2"])
def test_torchvision(ticks, module):
    transforms = pytest.importorskip(module)
    sometimes = transforms.RandomApply(nn.ModuleList([Costs(ticks, 4)]), p=1)
    pipeline = transforms.Compose([transforms.CenterCrop(2), sometimes])
    assert tree(trace(ticks, lambda index: pipeline(torch.ones(3, 4, 4)))) == [
        (0, None, "Compose", 4),
        (1, 0, "CenterCrop", 0),
        (1, 1, "RandomApply", 4),
        (2, 0, "Costs", 4),
    ]


def profiled(dataset, **options):
    return safeloader.benchmark(dataset, **{"workers": 0, "seconds": 0.02, **options}, profile=True)


def test_a_librarys_dataset_shows_its_own_lines():
    before = sys.gettrace(), torch.get_num_threads()
    result = profiled(data.ConcatDataset([torch.ones(10)]), batch_size=5)
    assert {line.function for line in result.profile.lines} == {"__getitem__"}
    assert result.profile.samples % 5 == 0 and "By line:" in str(result)
    assert (sys.gettrace(), torch.get_num_threads()) == before


class OnlyInWorkers(data.IterableDataset):
    def __iter__(self):
        return iter([data.get_worker_info().id])


@pytest.mark.slow
def test_what_the_profile_or_spawn_cannot_run_leaves_the_other_rows():
    lambdas = {"collate_fn": lambda samples: 0, "pickling": "quiet"}
    result = profiled(OnlyInWorkers(), workers=1, compare=True, **lambdas)
    assert result.profile is None and result.rows[0].samples > 0
    assert "lambda" in result.rows[-1].error and "test_profiling.py:" in result.rows[-1].error
    assert "No profile" in result.notes[0] and "AttributeError" in result.notes[0]


def test_a_profile_that_is_mostly_decoding_points_to_the_cache(ticks):
    library = {"__name__": "PIL.ImageFile", "ticks": ticks}
    exec(compile("def load(n): ticks.extend([0] * n)", "<PIL>", "exec"), library)

    def imread(count):  # like a decoder that is written in C, this has no line of its own
        return functools.partial(ticks.extend, [0] * count)

    def read(decoding, index):
        library["load"](decoding)
        imread(1)()
        ticks.extend([0] * 4)

    mostly, partly = (trace(ticks, functools.partial(read, count)) for count in (5, 1))
    assert mostly.decoding_share == 0.6 and "SharedCache" in str(mostly)
    assert partly.decoding_share == 2 / 6 and "SharedCache" not in str(partly)
