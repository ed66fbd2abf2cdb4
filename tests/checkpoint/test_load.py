"""`load` opens every format, builds only what is safe, and says what a file is."""

import bz2
import collections
import copyreg
import gc
import gzip
import io
import itertools
import lzma
import os
import pickle
import sys
import tarfile
import tracemalloc
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tensor_samples import WRITERS, as_if_on, describe, tensors, torch_bytes

from safeloader import load

every_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
every_trust = pytest.mark.parametrize("trusted", [False, True])


def loads(data, **options):
    return load(io.BytesIO(data), **options)


@dataclass
class Config:
    rate: float


class Call:
    """Unpickles as `function(*args)`, which is then given `state`."""

    def __init__(self, function, *args, state=None):
        self.recipe = function, args, state

    def __reduce__(self):
        return self.recipe


@every_format
@every_trust
def test_every_tensor_comes_back_from_a_gpu(write, trusted):
    saved = tensors()
    with as_if_on("cuda:3"):
        data = write(saved)
    loaded = loads(data, trusted=trusted)
    assert {name: describe(each) for name, each in loaded.items()} == {
        name: describe(each) for name, each in saved.items()
    }
    assert all(each.is_cpu for each in loaded.values())


@every_format
def test_plain_containers(write):
    saved = [
        {1: (None, True, 2**80, 1.5, 2j), "text": "é", b"": b"\xff\x00"},
        {frozenset({1}), 2},
        bytearray(b"ab"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.deque([1, 2], maxlen=3),
        range(3),
        slice(1, None),
        torch.Size([1, 2]),
        torch.device("cuda:1"),
        torch.half,
    ]
    loaded = loads(write(saved))
    assert repr(loaded[2:]) == repr(saved[2:])
    assert loaded == saved


@every_format
def test_arrays(write):
    record = np.dtype([("a", "u1"), (("title", "b"), "f8", (2,)), ("c", "O")], align=True)
    saved = [
        np.arange(6.0).reshape(2, 3),
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0),
        np.arange(8, dtype=">i4")[::2],
        np.array(["a", "bcd"]),
        np.array([b"x"]),
        np.array([[1], "a", None], dtype=object),
        np.array(["2020-01-02"], "M8[2D]"),
        np.array([3], "m8[ms]"),
        np.array([(1, (2.0, 3.0), "x")], record),
        np.empty((0, 2), np.dtype("f4", metadata={"unit": "m"})),
        np.array(True),
        *(np.float32(1.5), np.str_("ab"), np.str_(""), np.datetime64("2020"), np.bool_(True)),
        np.zeros(1, "i2,f4")[0],
        np.dtype("c8"),
    ]
    if hasattr(getattr(np, "dtypes", None), "StringDType"):
        saved.append(np.array(["a", None], np.dtypes.StringDType(na_object=None)))
    data = write(saved)
    assert repr(loads(data)) == repr(loads(data, trusted=True))
    assert [np.asarray(each).tolist() for each in loads(data)[:9]] == [
        each.tolist() for each in saved[:9]
    ]
    assert loads(data)[0].flags.writeable and loads(data)[10].dtype.metadata == {"unit": "m"}


def test_arrays_from_python_2():
    data = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x02\xfe\x01tb."
    )
    assert loads(data).tolist() == [254, 1]


@pytest.mark.parametrize("name", ["zip", "legacy"])
def test_a_state_dict_keeps_its_ties_and_versions(name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    loaded = loads(WRITERS[name](model.state_dict()))
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()
    assert loaded._metadata == model.state_dict()._metadata


@every_format
def test_parameters_and_attributes(write):
    tagged = torch.ones(2)
    tagged.unit = "m"
    parameter, tensor = loads(write([torch.nn.Parameter(torch.ones(2)), tagged]))
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
    assert tensor.unit == "m"


@every_format
@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_compression_is_told_by_content(write, codec, tmp_path):
    path = tmp_path / "misnamed.safetensors"
    path.write_bytes(codec.compress(write(torch.arange(5))))
    assert load(path).tolist() == load(str(path)).tolist() == [0, 1, 2, 3, 4]
    with codec.open(path) as file:
        assert load(file).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_large_data_compressed_in_pieces(codec):
    saved = torch.full((20 << 20,), 3, dtype=torch.uint8)
    data = torch_bytes(saved)
    assert loads(codec.compress(data[:1000]) + codec.compress(data[1000:])).equal(saved)


class Trickle(io.RawIOBase):
    """Returns less than it is asked for, as a socket does, and a file past 2 GiB."""

    def __init__(self, data, can_seek):
        self.source = io.BytesIO(data)
        if can_seek:
            self.seek, self.tell = self.source.seek, self.source.tell

    def read(self, count):
        return self.source.read(min(count, 7))


@every_format
@pytest.mark.parametrize("can_seek", [True, False])
def test_file_objects_are_read_from_their_position(write, can_seek):
    file = Trickle(b"head" + write(torch.arange(100)), can_seek)
    file.read(4)
    assert load(file).equal(torch.arange(100))
    assert not file.closed


def test_a_member_of_a_tar_archive():
    data, bundle = torch_bytes(torch.ones(3)), io.BytesIO()
    with tarfile.open(fileobj=bundle, mode="w") as tar:
        info = tarfile.TarInfo("x.pt")
        info.size = len(data)
        tar.addfile(info, io.BytesIO(data))
    with tarfile.open(fileobj=io.BytesIO(bundle.getvalue())) as tar:
        assert load(tar.extractfile("x.pt")).tolist() == [1, 1, 1]


def rezipped(data, changes):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition("/")[2], old.read(name)))
    return result.getvalue()


def test_a_deflated_archive_from_a_big_endian_machine():
    changes = {"byteorder": b"big", "data/0": np.arange(3, dtype=">i8").tobytes()}
    assert loads(rezipped(torch_bytes(torch.arange(3)), changes)).tolist() == [0, 1, 2]


def test_a_checkpoint_that_was_unpacked_and_perhaps_packed_again():
    def packed(*folders):
        result = io.BytesIO()
        with zipfile.ZipFile(result, "w") as new:
            new.writestr("__MACOSX/run/._data.pkl", b"")
            for folder, name in itertools.product(folders, records):
                new.writestr(folder + name, records[name])
        return result.getvalue()

    with zipfile.ZipFile(io.BytesIO(torch_bytes(torch.arange(3)))) as old:
        records = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
    for folder in ("", "run/", "Downloads/run/"):
        assert loads(packed(folder)).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="several checkpoints"):
        loads(packed("best/", "last/"))
    for trusted in (False, True):
        with pytest.raises(ValueError, match=r"only the data\.pkl"):
            loads(records["data.pkl"], trusted=trusted)
    records = {"data.pkl": pickle.dumps([1]), "labels.pkl": pickle.dumps([2])}
    with pytest.raises(ValueError, match="other files"):
        loads(packed("dataset/"))


def test_an_archive_written_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        data = torch_bytes(torch.arange(3))
    finally:
        torch.serialization.set_crc32_options(True)
    assert loads(data).tolist() == [0, 1, 2]


@every_format
def test_device(write):
    assert loads(write({"x": torch.ones(2)}), device="meta")["x"].is_meta
    with torch.device("meta"):
        assert loads(write(torch.ones(2, device="cpu"))).tolist() == [1, 1]


def test_a_tensor_from_a_device_without_storage():
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    loaded = loads(torch_bytes(Call(rebuild, torch.ones(2), torch.half, "xla:0", False)))
    assert describe(loaded) == describe(torch.ones(2).half())


@every_format
def test_other_objects_need_trust(write, tmp_path):
    path = tmp_path / "run.bin"
    path.write_bytes(write({"config": Config(0.1)}))
    with pytest.raises(pickle.UnpicklingError) as caught:
        load(path)
    for word in ("test_load.Config", "trusted=True", str(path), f"{__file__}:"):
        assert word in str(caught.value)
    assert load(path, trusted=True) == {"config": Config(0.1)}
    with torch.serialization.safe_globals([Config]):
        assert load(path) == {"config": Config(0.1)}


@every_format
@pytest.mark.parametrize("hiding_place", ["top", "tensor", "array"])
def test_no_code_runs_without_trust(write, hiding_place, tmp_path):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    saved = {
        "top": call,
        "tensor": Call(torch.storage._load_from_bytes, WRITERS["legacy"](call)),
        "array": np.array([call], dtype=object),
    }[hiding_place]
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        loads(write(saved))
    assert not (tmp_path / "ran").exists()


class Tracked:
    """Notes each of its instances that `load` builds."""

    built = weakref.WeakSet()

    def __reduce__(self):
        return Tracked, (), {"any": "state"}

    def __setstate__(self, state):
        Tracked.built.add(self)


def test_a_refusal_keeps_nothing_that_was_built():
    with torch.serialization.safe_globals([Tracked]):
        with pytest.raises(pickle.UnpicklingError) as caught:
            loads(torch_bytes([Tracked(), Config(0.1), Tracked()]))
        assert caught.value.__context__ and not Tracked.built


def test_a_pickle_cannot_change_an_allowed_class():
    with pytest.raises(pickle.UnpicklingError, match=r"state for a builtins\.type"):
        loads(b"\x80\x02ccollections\nCounter\nN}X\x01\x00\x00\x00xK\x01s\x86b.")
    assert not hasattr(collections.Counter, "x")


def test_bytes_never_become_objects():
    denial = Call(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))
    blank, arguments, _ = np.empty(0).__reduce__()
    for saved in (
        Call(blank, *arguments, state=(1, (1,), denial, False, bytes(8))),
        Call(blank, *arguments, state=(1, (2,), np.dtype("O"), False, [1])),
        Call(np.ndarray, (1,), "O", bytes(8)),
    ):
        with pytest.raises(pickle.UnpicklingError, match="could not be built"):
            loads(torch_bytes(saved))


def test_an_error_in_trusted_code_is_not_called_damage():
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        loads(b"\x80\x02cnot_installed\nThing\n.", trusted=True)


@every_format
@every_trust
def test_several_objects_are_not_cut_to_one(write, trusted):
    data = write(torch.ones(1)) + write(torch.zeros(1))
    for content in (data, gzip.compress(data)):
        with pytest.raises(ValueError, match="several objects"):
            loads(content, trusted=trusted)


def written(save, *args):
    file = io.BytesIO()
    save(file, *args)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (written(np.save, np.ones(2)), "numpy.load"),
        (written(np.savez, np.ones(2)), ".npz"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b'\x40\0\0\0\0\0\0\0{"w":{"dtype":"F32"', "safetensors"),
        (b"label,path\n0,cat.png\n", "unknown kind"),
        (gzip.compress(b"label,path\n"), "unknown kind"),
        (b"0.5,1.5\n", "unknown kind"),
        (b"N.B. not a model\n", "unknown kind"),
        (b"cat\ndog\nbird\n", "unknown kind"),
        (b'\x80\x02\0\0\0\0\0\0{"w":', "safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_file_are_told_so(content, words):
    with pytest.raises(ValueError, match=words):
        loads(content)


def test_wrong_arguments(tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "missing.pt")
    for file in (io.StringIO("text"), b"\x80\x02N.", None):
        with pytest.raises(TypeError, match="binary file object"):
            load(file)
    with pytest.raises(RuntimeError, match="cuda:99"):
        loads(pickle.dumps(1), device="cuda:99")
    with pytest.raises(TypeError, match=r"test_load.py:\d+: .*map_location\. Fix: pass device="):
        loads(pickle.dumps(1), map_location="cpu")


def test_threads_do_not_affect_each_other_or_torch():
    saved = tensors()
    files = [write(saved) for write in WRITERS.values()] * 3
    before = torch.serialization.get_safe_globals(), list(torch.serialization._package_registry)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda i: loads(files[i], trusted=i % 2), range(len(files))))
    finally:
        sys.setswitchinterval(interval)
    expected = list(map(describe, saved.values()))
    assert all(list(map(describe, each.values())) == expected for each in results)
    assert before == (torch.serialization.get_safe_globals(), torch.serialization._package_registry)
    assert not torch.sparse.check_sparse_tensor_invariants.is_enabled()


@every_format
def test_memory_is_freed_without_a_collection(write):
    data = write(torch.ones(3))
    gc.disable()
    try:
        tensor = loads(data)
        storage = weakref.ref(tensor.untyped_storage())
        del tensor
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, gzip.compress])
def test_a_small_file_is_unpacked_in_little_memory(compress):
    data = compress(bytes(16 << 20)) * 8
    tracemalloc.start()
    try:
        with pytest.raises(OSError, match="starts with"):
            loads(data)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_a_refused_extension_code_is_refused_again_and_spoils_no_other_load():
    copyreg.add_extension("tarfile", "TarInfo", 240)
    try:
        data = pickle.dumps(tarfile.TarInfo, 2)
        for _ in range(2):
            with pytest.raises(pickle.UnpicklingError, match="TarInfo"):
                loads(data)
            assert pickle.loads(data) is tarfile.TarInfo
    finally:
        copyreg.remove_extension("tarfile", "TarInfo", 240)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_zip_checkpoint_with_the_bytes_of_python_2(trusted):
    date = b"\x80\x02cdatetime\ndate\nU\x04\x07\xe4\x01\x02\x85R."
    data = rezipped(written(lambda file: torch.save(1, file)), {"data.pkl": date})
    assert str(loads(data, trusted=trusted)) == "2020-01-02"
