"""Tokens of definitions, and the merging of ranges."""

import itertools
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeloader._transport import tokens
from safeloader._transport.memory import merge_overlaps


@pytest.fixture(autouse=True)
def no_copies_left():
    yield
    tokens.forget_copies()


def test_a_token_gives_the_original_where_it_was_issued():
    class Local:
        pass

    assert tokens.resolve(tokens.issue(Local), pytest.fail) is Local
    assert tokens.reduce_copy(Local) is None


def test_the_first_copy_keeps_its_token():
    assert [tokens.adopt(copy, 7) for copy in (int, str)] == [int, int]
    function, arguments = pickle.loads(pickle.dumps(tokens.reduce_copy(int)))
    assert function(*arguments) is int


def test_a_missing_copy_is_loaded_once():
    assert tokens.resolve(7, tokens.adopt, int, 7) is int
    assert tokens.resolve(7, pytest.fail) is int


@given(st.lists(st.tuples(st.integers(-20, 40), st.integers(1, 9)), max_size=12))
def test_ranges_share_a_group_only_through_common_bytes(starts_and_sizes):
    ranges = [(start, start + size, n) for n, (start, size) in enumerate(starts_and_sizes)]
    groups = list(merge_overlaps(ranges))
    assert [each for _, _, members in groups for each in members] == sorted(ranges)
    for start, end, members in groups:
        assert {x for a, b, _ in members for x in range(a, b)} == set(range(start, end))
        assert all(any(a < cut < b for a, b, _ in members) for cut in range(start + 1, end))
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(groups))
