"""SharedCache as a user sees it: keys, values, a full cache, pickles, and many processes."""

import collections
import copy
import dataclasses
import enum
import gc
import multiprocessing
import os
import pickle
import pickletools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath

import cloudpickle
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from processes import gone, linux, posix
from programs import run_script, write
from torch.utils import data

import safeloader
from safeloader import DataLoader, SharedCache

pytestmark = pytest.mark.usefixtures("memory")
METHODS = multiprocessing.get_all_start_methods()
Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.IntEnum):
    RED = 3


@dataclasses.dataclass
class Sample:
    label: int


class Tagged(torch.Tensor):
    pass


class Named(SharedCache):
    def __init__(self, name):
        super().__init__()
        self.name = name


class Decoded:
    """Gives whether the value that it read back was right, and whether it had to make it."""

    def __init__(self, cache, count=24):
        self.cache, self.count = cache, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if missed := index not in self.cache:
            self.cache[index] = np.full(1000, index)
        return bool((self.cache[index] == index).all()), missed


def misses(loader):
    right, missed = (torch.cat(column) for column in zip(*loader, strict=True))
    assert right.all()
    return int(missed.sum())


def in_thread(work, *arguments):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(work, *arguments).result()


# ---- Keys and values ----


def test_it_is_a_mapping():
    cache = SharedCache()
    assert not cache and cache.nbytes == 0 and cache.get(1) is None and cache.get(1, 2) == 2
    cache.update({"b": 1, "a": None, 3: 4})
    cache["b"] = 5
    del cache[3]
    assert list(cache.items()) == [("a", None), ("b", 5)] and len(cache) == 2 and "a" in cache
    assert cache.get("a", 1) is None and cache.setdefault("c", 6) == cache.pop("c") == 6
    for action in (cache.__getitem__, cache.__delitem__):
        with pytest.raises(KeyError, match="3"):
            action(3)
    assert repr(cache).startswith("<SharedCache of 2 entries, ")
    cache.clear()
    assert cache == {} and cache.nbytes == 0


EQUAL_KEYS = [
    [3, np.int64(3), np.uint8(3), 3.0, np.float32(3), Fraction(3), Decimal(3), 3 + 0j, Colour.RED],
    [1, True, np.True_],
    [0, -0.0, False],
    [-3],
    [2**80, float(2**80)],
    [2**80 + 1],
    [0.5, np.float16(0.5), Fraction(1, 2), Fraction(np.int64(1), 2), Decimal("0.5")],
    [0.1],
    [Fraction(1, 10), Decimal("0.1")],
    [float("inf"), np.float32("inf"), Decimal("inf")],
    [float("-inf")],
    [1 + 2j, np.complex64(1 + 2j)],
    ["3", np.str_("3")],
    [b"3", np.bytes_(b"3")],
    [""],
    ["é\udc80"],
    [PurePosixPath("3"), PurePosixPath("./3")],
    [PureWindowsPath("A/b"), PureWindowsPath("a\\B")],
    [Path("folder/file")],
    [()],
    [(3,), (3.0,)],
    [(3, "1:x"), Pair(np.int8(3), "1:x")],
    [((3,), "1:x")],
]


def test_equal_keys_are_one_key_and_others_are_not():
    cache = SharedCache()
    for number, keys in enumerate(EQUAL_KEYS):
        cache[keys[-1]] = number
    assert list(cache) == [keys[0] for keys in EQUAL_KEYS]
    for number, keys in enumerate(EQUAL_KEYS):
        assert [cache[key] for key in keys] == [number] * len(keys)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (torch.tensor(3), r"tensor\(3\).*Tensor.*int\(index\)"),
        ([1, 2], r"\[1, 2\].*list.*a tuple"),
        ((1, None), r"\(1, None\).*holds None"),
        (float("nan"), "NaN"),
        (np.timedelta64(3, "s"), "its type is timedelta64"),
        (Sample(1), r"Sample\(label=1\)"),
    ],
)
def test_a_bad_key_is_named_with_its_line(key, words):
    cache = SharedCache()
    for use in (lambda: key in cache, lambda: cache[key], lambda: cache.update([(key, 1)])):
        with pytest.raises(TypeError, match=words) as caught:
            use()
        assert f"{__file__}:{use.__code__.co_firstlineno}" in str(caught.value)


def test_a_bad_value_is_named_with_its_line_and_the_old_one_stays():
    cache = SharedCache()
    cache["key"] = 1
    with open(__file__) as file:
        for part, words in ((threading.Lock(), "lock"), (file, "open file")):
            pattern = rf"dict for the key 'key'.*test_shared_cache.py:\d+.*{words}.*Fix: "
            with pytest.raises(pickle.PicklingError, match=pattern):
                cache["key"] = {"part": part}
    assert cache["key"] == 1


@pytest.mark.parametrize("size", [-1, 0.25, float("nan"), float("inf"), "1GB", True])
def test_a_bad_size(size):
    with pytest.raises((TypeError, ValueError), match=r"max_bytes.*Fix: "):
        SharedCache(size)


def test_the_sizes(monkeypatch):
    assert SharedCache(1e6).max_bytes == 1_000_000
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    cache = SharedCache()
    assert 0 < cache.max_bytes <= psutil.virtual_memory().total // 16
    for name in ("nbytes", "max_bytes"):
        with pytest.raises(AttributeError):
            setattr(cache, name, 1)


def test_arrays_and_tensors_come_back_as_writable_copies():
    grid, cache = torch.arange(2400.0).view(2, 3, 20, 20), SharedCache()
    values = [
        np.frombuffer(bytes(8000)),
        np.broadcast_to(np.arange(3), (500, 3)),
        np.asfortranarray(grid.numpy()),
        grid.numpy()[:, ::2],
        np.array(3),
        grid,
        grid[1, :, ::2],
        grid.contiguous(memory_format=torch.channels_last),
        grid.bfloat16(),
        grid.as_subclass(Tagged),
        torch.tensor(3),
        torch.ones(1).expand(5),
        torch.ones(0, 2),
    ]
    for value in values:
        cache["alone"], cache["inside"] = value, [value]
        for read in (lambda: cache["alone"], lambda: cache["inside"][0]):
            got = read()
            assert (type(got), got.dtype, got.shape) == (type(value), value.dtype, value.shape)
            got += 8
            assert (read() == value).all()
    cache[0] = values[7]
    assert cache[0].stride() == values[7].stride() and cache[0].resize_(5000).numel() == 5000


def test_a_view_is_stored_without_the_rest_of_its_tensor():
    cache = SharedCache()
    cache[0] = torch.zeros(1000, 1000)[3]
    assert cache.nbytes < 5000


def test_other_values():
    cache, image = SharedCache(), Image.new("RGB", (4, 4), "red")
    cache[0] = image, Sample(1), Pair(1, Colour.RED), np.array([Sample(2)]), Path("a")
    assert cache[0] == (image, Sample(1), Pair(1, Colour.RED), [Sample(2)], Path("a"))
    cache[1] = torch.eye(3).to_sparse(), torch.ones(2, requires_grad=True), lambda: 7
    sparse, leaf, function = cache[1]
    assert sparse.to_dense().equal(torch.eye(3)) and leaf.requires_grad and function() == 7


def test_a_local_class_is_the_same_class_for_everyone():
    class Local:
        def kind(self):
            return Local

    class Boxes:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index not in cache:
                cache[index] = Local()
            return type(cache[index]) is Local

    cache, method = SharedCache(), Local.kind
    cache[0] = Local()
    loader = DataLoader(Boxes(), None, shuffle=True, num_workers=2, pickling="quiet")
    assert all([*loader, *loader]) and loader.stats().cache_hits == 4
    assert {type(value) for value in cache.values()} == {Local} and Local.kind is method


# ---- A full cache ----


def test_a_full_cache_keeps_what_it_has_and_the_setter_can_read_back():
    cache = SharedCache(10_000)
    for key in range(20):
        cache[key] = bytes(1000)
        assert cache[key] == cache.get(key) == bytes(1000)
    assert list(cache) == list(range(9)) and cache.nbytes <= 10_000
    assert 19 not in cache and in_thread(cache.get, 19) is None
    with pytest.raises(KeyError) as caught:
        cache[18]
    assert "is full" in str(caught.value.__cause__)
    cache[0] = bytes(2000)
    assert cache[0] == bytes(2000) and in_thread(cache.get, 0) is None and len(cache) == 8
    del cache[0], cache[1]
    assert cache.get(0) is None and len(cache) == 7


def test_pop_raises_only_for_a_missing_key_with_no_default():
    cache = SharedCache()
    cache[0] = "found"
    assert 0 in cache
    in_thread(cache.clear)
    assert [cache.pop(0, None), cache.pop(0, None)] == ["found", None]
    with pytest.raises(KeyError):
        cache.pop(0)


def test_a_cache_with_no_room_at_all():
    loader = DataLoader(Decoded(SharedCache(0)), 4, num_workers=1)
    assert misses(loader) == misses(loader) == 24 and loader.stats().cache_full


def test_an_equal_value_is_not_stored_again():
    cache = SharedCache()
    cache[0] = np.arange(100)
    size = cache.nbytes
    cache[0] = np.arange(100)
    assert cache.nbytes == size


def test_a_read_that_in_has_promised_survives_a_clear_and_no_other_does():
    cache = SharedCache()
    assert 0 not in cache
    cache[0] = "set"
    in_thread(cache.clear)
    assert cache[0] == "set" and cache.get(0) is None and 0 not in cache
    with pytest.raises(KeyError):
        cache[0]
    in_thread(cache.__setitem__, 1, "found")
    assert 1 in cache
    in_thread(cache.clear)
    assert cache[1] == "found"
    cache[2] = "unasked"
    in_thread(cache.__delitem__, 2)
    with pytest.raises(KeyError):
        cache[2]


@posix
def test_a_limit_on_the_size_of_files_makes_it_full(tmp_path):
    source = """
        import resource
        from safeloader import SharedCache

        before = SharedCache()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        for cache in before, SharedCache():
            for key in range(30):
                cache[key] = bytes([key]) * 100_000
                assert cache[key][-1] == key
            assert 0 < len(cache) <= 10 and all(v[-1] == k for k, v in cache.items())
        print("OK")
    """
    run_script(tmp_path, source)


# ---- Pickles and copies ----


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_is_public_and_steady_and_shares_the_entries(protocol):
    cache = SharedCache()
    empty = pickle.dumps(cache, protocol)
    cache[0] = bytes(10_000)
    assert pickle.dumps(cache, protocol) == empty != pickle.dumps(SharedCache(), protocol)
    assert not [x for _, x, _ in pickletools.genops(empty) if "safeloader._" in str(x)]
    pickle.loads(empty)[1] = 2
    assert cache[1] == 2


def test_a_pickle_keeps_a_subclass():
    cache = Named("photos")
    loaded = pickle.loads(cloudpickle.dumps(cache))
    cache[0] = loaded.name
    del cache
    assert loaded == {0: "photos"}
    assert misses(DataLoader(Decoded(Named("sent")), 4, num_workers=1)) == 24


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_cache_of_its_own(duplicate):
    cache = Named(["photos"])
    cache["before"], cache.itself = 1, cache
    twin = duplicate(cache)
    assert twin == {"before": 1} and twin.name == ["photos"]
    assert twin.itself is (cache if duplicate is copy.copy else twin)
    for each in cache, twin:
        assert misses(DataLoader(Decoded(each), 4, num_workers=1)) == 24
    cache.clear()
    assert len(twin) == 25 and duplicate(SharedCache(5000)).max_bytes == 5000


def test_a_pickle_that_outlives_its_cache_is_a_new_and_empty_cache():
    cache = SharedCache(5000)
    cache[0] = 1
    stored = pickle.dumps(cache)
    del cache
    other = SharedCache(5000)  # this may well get the same descriptor
    other[0] = 2
    first, second = pickle.loads(stored), pickle.loads(stored)
    first[1] = 3
    assert first == {1: 3} and second == {} and first.max_bytes == 5000


def test_a_pickle_from_a_later_release_says_so():
    with pytest.raises(pickle.UnpicklingError, match=r"version 2.*upgrade"):
        SharedCache().__setstate__((2, "anything"))


def test_the_check_finds_nothing():
    assert not safeloader.check_picklable(Decoded(SharedCache())).findings


# ---- Loaders ----


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "fetch_threads": 4},
        {"num_workers": "auto"},
    ],
    ids=str,
)
def test_epochs_and_their_stats(options):
    cache = Named("a subclass is sent by its own hooks too")
    loader = DataLoader(Decoded(cache), 4, shuffle=True, **options)
    for missed in (24, 0):
        assert 99 not in cache and misses(loader) == missed
        stats = loader.stats()
        assert (stats.cache_hits, stats.cache_misses) == (24 - missed, missed)
        assert (stats.cache_bytes, stats.cache_full) == (cache.nbytes, False)
    assert "SharedCache: 24 hits in 24 look-ups" in str(stats)
    cache.clear()
    assert misses(loader) == 24


def test_stats_say_when_it_is_full_and_nothing_of_an_unused_cache():
    loader = DataLoader(Decoded(SharedCache(50_000)), 4, num_workers=2)
    assert misses(loader) == 24 and "full: raise max_bytes" in str(loader.stats())
    plain = DataLoader(range(4), num_workers=1)
    assert len(list(plain)) == 4 and "SharedCache" not in str(plain.stats())


@pytest.mark.parametrize("method", METHODS)
def test_torchs_own_loaders(method):
    cache = SharedCache()
    dataset = Decoded(cache)
    assert misses(DataLoader(data.Subset(dataset, range(8)), 4)) == 8
    assert misses(data.DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method)) == 16
    assert len(cache) == 24


@linux
def test_the_channel_of_windows(monkeypatch):
    monkeypatch.setenv("SAFELOADER_CHANNEL", "tcp")
    loader = DataLoader(Decoded(SharedCache()), 4, num_workers=1)
    assert [misses(loader), misses(loader)] == [24, 0]


# ---- Many writers, some of which die ----


def value_of(key):
    return bytes([key % 251]) * (key % 7 * 3000)


def fill(cache, keys):
    for key in keys:
        if key not in cache:
            cache[key] = value_of(key)
        assert cache[key] == value_of(key)


def fill_on_threads(cache, first):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(fill, [cache] * 3, [range(first + n, 3000, 6) for n in range(3)]))


def test_threads_of_several_processes_lose_nothing():
    cache = SharedCache()
    other = multiprocessing.get_context(METHODS[0]).Process(target=fill_on_threads, args=(cache, 3))
    other.start()
    while 3 not in cache and other.is_alive():
        time.sleep(0.001)
    fill_on_threads(cache, 0)
    other.join()
    assert other.exitcode == 0 and len(cache) == 3000
    assert cache == {key: value_of(key) for key in range(3000)}


@posix
@pytest.mark.parametrize("size", [50_000, None])
def test_the_usual_three_lines_work_while_others_clear_and_overflow(size):
    cache, context = SharedCache(size), multiprocessing.get_context("fork")
    keys = [key % 23 for key in range(5000)]
    readers = [context.Process(target=fill, args=(cache, keys)) for _ in range(2)]
    for reader in readers:
        reader.start()
    while any(reader.is_alive() for reader in readers):
        cache.clear()
        assert set(cache) <= set(keys)
    assert [reader.exitcode for reader in readers] == [0, 0]


def test_writers_that_are_killed_at_random_moments():
    cache, context, kept = SharedCache(), multiprocessing.get_context(METHODS[0]), set()
    for turn in range(15 if METHODS[0] == "fork" else 2):
        firsts = [(2 * turn + n) * 1_000_000 for n in range(2)]
        jobs = [(cache, range(first, first + 1000)) for first in firsts]
        writers = [context.Process(target=fill, args=job) for job in jobs]
        for writer in writers:
            writer.start()
        for writer, first in zip(writers, firsts, strict=True):
            last = first + random.Random(first).randrange(100)
            while last not in cache and writer.exitcode in (None, 0):
                time.sleep(0)
            writer.kill()
            kept.update(range(first, last + 1))
        for writer in writers:
            writer.join()
        fill(cache, [-turn - 1])
        keys = list(cache)
        assert kept <= set(keys) and len(keys) == len(cache)
    assert all(cache[key] == value_of(key) for key in keys)


def hold_the_lock(cache, has_it):
    cache._link.table.file.exclusively(lambda: (has_it.set(), time.sleep(600)))


def test_a_writer_keeps_other_writers_out_until_it_dies_and_never_a_reader():
    cache, context = SharedCache(), multiprocessing.get_context(METHODS[0])
    cache[0], has_it = "before", context.Event()
    holder = context.Process(target=hold_the_lock, args=(cache, has_it), daemon=True)
    holder.start()
    assert has_it.wait(120) and in_thread(cache.get, 0) == "before"
    writer = threading.Thread(target=cache.__setitem__, args=(1, "after"), daemon=True)
    writer.start()
    writer.join(0.2)
    assert writer.is_alive() and 1 not in cache
    holder.kill()
    writer.join()
    assert cache[1] == "after"


# ---- Nothing is left behind ----


def holders(pin, pids):
    """Those of these processes that have the file open or mapped, other than as `pin`."""
    found, inode = set(), str(os.fstat(pin).st_ino)
    for pid in pids:
        mapped = [line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
        links = set(Path(f"/proc/{pid}/fd").iterdir()) - {Path(f"/proc/{os.getpid()}/fd/{pin}")}
        if inode in mapped + [str(link.stat().st_ino) for link in links if link.exists()]:
            found.add(pid)
    return found


@pytest.mark.slow
@linux
def test_the_memory_goes_with_the_trainers_object():
    cache = SharedCache()
    pin = os.dup(cache._link.table.file.handle)  # or a later file could get the same inode
    assert misses(DataLoader(Decoded(cache), 4, num_workers=2)) == 24
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    assert os.getpid() in holders(pin, pids)
    del cache
    gc.collect()
    # Workers let go of one dataset before they load the next.
    assert len(list(DataLoader(range(4), num_workers=2))) == 4
    assert not holders(pin, pids)
    os.close(pin)


@pytest.mark.slow
def test_a_killed_trainer_leaves_nothing_and_its_pickle_loads_empty(tmp_path):
    source = """
        import os, pickle
        from safeloader import DataLoader, SharedCache

        class Filling:
            def __len__(self):
                return 10**6

            def __getitem__(self, index):
                self.cache[index] = bytes(1000)
                return os.getpid()

        if __name__ == "__main__":
            dataset = Filling()
            dataset.cache = SharedCache()
            batches = iter(DataLoader(dataset, None, num_workers=1))
            print(next(batches), pickle.dumps(dataset.cache).hex(), flush=True)
            for _ in batches:
                pass
    """
    (temporary := tmp_path / "temporary").mkdir()
    env = os.environ | dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(temporary))
    command = [sys.executable, write(tmp_path / "train.py", source)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            worker, stored = trainer.stdout.readline().split()
        finally:
            trainer.kill()
    assert gone([int(worker)], 60)
    assert [path for path in temporary.rglob("*") if path.is_file()] == []
    assert pickle.loads(bytes.fromhex(stored)) == {}
