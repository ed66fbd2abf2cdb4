"""On random object graphs, the check agrees with pickle and leads to what was planted."""

import collections
import functools
import io
import pickle
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeloader import check_picklable


class Plain:
    pass


class Slotted:
    __slots__ = ("first", "second")


class Forgetful:
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "first"}


class Items(list):
    pass


def local_instance():
    class Local:
        pass

    return Local()


OFFENDERS = [lambda: lambda: 0, threading.Lock, local_instance, lambda: (n for n in ())]
NODES = [list, dict, Plain, Slotted, Forgetful, Items, collections.OrderedDict, collections.deque]
WRAPPERS = [
    lambda x: x,
    lambda x: (0, x),
    lambda x: functools.partial(max, x),
    lambda x: collections.defaultdict(list, key=x),
]


def attach(parent, name, child):
    if isinstance(parent, dict):
        parent[name] = child
    elif isinstance(parent, list | collections.deque):
        parent.append(child)
    else:
        setattr(parent, name, child)


@st.composite
def graphs(draw):
    nodes = [make() for make in draw(st.lists(st.sampled_from(NODES), min_size=1, max_size=8))]
    planted = [make() for make in draw(st.lists(st.sampled_from(OFFENDERS), max_size=3))]
    children = [*nodes, *planted, 1, "text", len]
    links = st.tuples(
        st.integers(0, len(nodes) - 1),
        st.sampled_from(["first", "second"]),
        st.sampled_from(WRAPPERS),
        st.integers(0, len(children) - 1),
    )
    for parent, name, wrap, child in draw(st.lists(links, min_size=len(nodes), max_size=24)):
        attach(nodes[parent], name, wrap(children[child]))
    return nodes[0], planted


def reached_by_pickle(obj, planted):
    class Recorder(pickle.Pickler):
        def persistent_id(self, candidate):
            if any(candidate is offender for offender in planted):
                reached.add(id(candidate))
                return "planted"

    reached = set()
    Recorder(io.BytesIO()).dump(obj)
    return reached


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(graphs())
def test_the_verdict_is_pickles_and_paths_lead_to_offenders(graph):
    obj, planted = graph
    report = check_picklable(obj, raise_exception=False)
    try:
        pickle.dumps(obj)
    except Exception:
        assert not report.ok
    else:
        assert report.ok
    reached = reached_by_pickle(obj, planted)
    assert sum(finding.count for finding in report.findings) == len(reached)
    for finding in report.findings:
        assert id(eval(finding.path, {"obj": obj, "dataset": obj})) in reached
