"""What users have stored with an earlier release still opens, and new pickles name public paths."""

import importlib.util
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from programs import run_script
from released import store_objects

import safeloader

RELEASED = Path(__file__).parent / "released"
# The pickles that each release made of its public objects, by the release's version or commit.
STORED = {
    path.stem.removeprefix("objects-"): pickle.loads(path.read_bytes())
    for path in sorted(RELEASED.glob("objects-*.pickle"))
}
PAIRS = [[0, 1], [2, 3], [4, 5]]
reads_numpy_2 = pytest.mark.skipif(
    importlib.util.find_spec("numpy._core") is None, reason="the stored arrays are NumPy 2's"
)


every_release = pytest.mark.parametrize("release", STORED)


def stored(release, name):
    return pickle.loads(STORED[release][name])


def names_with(part):
    return [(release, name) for release in STORED for name in STORED[release] if part in name]


@reads_numpy_2
@every_release
def test_each_pickle_opens_in_a_process_that_has_not_imported_safeloader(tmp_path, release):
    source = f"""
        import pickle

        with open({str(RELEASED / f"objects-{release}.pickle")!r}, "rb") as file:
            pickles = pickle.load(file)
        assert len([pickle.loads(data) for data in pickles.values()]) > 10
        print("OK")
    """
    run_script(tmp_path, source)


@reads_numpy_2
@every_release
def test_a_shared_list(release):
    first, second, *rest = items = stored(release, "SharedList")
    assert type(items) is safeloader.SharedList and rest == [None, Path]
    assert first == ("a", 1) and second["x"].equal(torch.arange(3))


def test_a_shared_cache_in_version_1_of_its_format():
    cache = pickle.loads((RELEASED / "shared-cache-v1.pickle").read_bytes())
    assert type(cache) is safeloader.SharedCache and cache.max_bytes == 5000 and not cache
    cache[1] = 2
    assert cache == {1: 2}


@pytest.mark.parametrize(("release", "name"), names_with("named SharedCache"))
def test_a_shared_cache_keeps_its_name(release, name):
    cache = stored(release, name)
    safeloader.SharedCache(name="stored photos")[1] = 2
    assert cache == {1: 2} and cache.max_bytes == 5000


def test_load_allows_a_class_under_its_old_name():
    old = b"csafeloader._payload.shared_list\nSharedList\n."
    with torch.serialization.safe_globals([safeloader.SharedList]):
        assert safeloader.load(io.BytesIO(b"\x80\x02" + old)) is safeloader.SharedList


@pytest.mark.parametrize(("release", "name"), names_with("oader"))
def test_a_loader(release, name):
    assert [batch.tolist() for batch in stored(release, name)] == PAIRS


@every_release
def test_a_loader_keeps_its_options(release):
    own, auto = stored(release, "DataLoader"), stored(release, "auto DataLoader")
    assert (own.max_skipped, own.pickling, own.num_workers) == (7, "quiet", 1)
    assert len(list(auto)) == 3 and auto.stats().workers_reason
    assert stored(release, "rebuilt loader").pin_memory_device.options["max_skipped"] == 7
    assert stored(release, "context") is safeloader.get_context()


@every_release
def test_results(release):
    stats = stored(release, "Stats")
    assert stats.samples == 6 and "3 batches, 6 samples" in str(stats)
    assert [finding.kind for finding in stored(release, "Report").findings] == ["lock"]
    assert str(stored(release, "PicklabilityError")) == str(stored(release, "Report"))
    assert stored(release, "BenchmarkResult").to_dict()["rows"][0]["workers"] == 0


@pytest.mark.filterwarnings(
    "error::safeloader.SafeLoaderWarning", "ignore:Stream has no state_dict"
)
@pytest.mark.parametrize(("release", "name"), names_with(" state"))
def test_a_saved_state(release, name):
    state, rest = stored(release, name)
    loader = store_objects.LOADERS[name]()
    loader.load_state_dict(state)
    assert [batch.tolist() for batch in loader] == rest
    assert store_objects.resumable(name)[1] == rest


@pytest.mark.parametrize(
    "old",
    [
        "_bench.sweep.benchmark",
        "_context.get_context",
        "_files.loading.load",
        "_files.saving.save",
        "_install.install",
        "_probe.api.check_picklable",
    ],
)
def test_a_public_function_that_a_dataset_held(old):
    module, _, name = old.rpartition(".")
    function = pickle.loads(f"csafeloader.{module}\n{name}\n.".encode())
    assert function is getattr(safeloader, name)
    assert pickle.dumps(function, 0).startswith(f"csafeloader\n{name}\n".encode())


def test_new_pickles_have_a_sample_and_name_no_private_module():
    for name, obj in store_objects.objects().items():
        assert names_with(name), f"run store_objects.py, to keep a sample of {name}"
        words = [argument for _, argument, _ in pickletools.genops(pickle.dumps(obj))]
        assert not [x for x in words if type(x) is str and x.startswith("safeloader._")], name
        assert type(pickle.loads(pickle.dumps(obj))) is type(obj)
