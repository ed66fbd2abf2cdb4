"""Read-only handles and idle locks reach workers, and what would not be exact is refused."""

import datetime
import glob
import gzip
import importlib
import io
import lzma
import mmap
import multiprocessing
import os
import pathlib
import pickle
import queue
import socket
import sqlite3
import sys
import tarfile
import threading
import zipfile
from multiprocessing import context, reduction

import numpy as np
import pytest
import torch
from sending import Holder, check, in_worker

from safeloader import PicklabilityError, check_picklable
from safeloader._snapshot.arrays import origins
from safeloader._snapshot.handles import databases, files
from safeloader._snapshot.handles import reducers as handles
from safeloader._snapshot.pickling import unpacking
from safeloader._snapshot.pickling.pickler import pack
from safeloader._snapshot.pickling.store import PayloadCache

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="finds the file through /proc")
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(handles, "_LOCK_WAIT", 0.01)


def hdf5(mode="r", **options):
    h5py = pytest.importorskip("h5py")
    with h5py.File("a.h5", "w") as file:
        file["group/x"] = [1, 2, 3]
    return h5py.File("a.h5", mode, **options)


def lmdb_environment(name="a", value=b"1", **options):
    lmdb = pytest.importorskip("lmdb")
    name = os.path.abspath(name)
    with lmdb.open(name, max_dbs=2, subdir=options.get("subdir", True)) as environment:
        databases = [environment.open_db(key) for key in (None, b"images", b"labels")]
        with environment.begin(write=True) as transaction:
            for number, database in enumerate(databases):
                transaction.put(b"k", value * (number + 1), db=database)
    return lmdb.open(name, max_dbs=2, **options)


def lmdb_parts():
    environment = lmdb_environment(readonly=True)
    labels, images = environment.open_db(b"labels"), environment.open_db(b"images")
    return environment, labels, environment.begin(), environment.begin(images, buffers=True)


def read_lmdb_parts(parts):
    _, labels, main, images = parts
    return main.get(b"k"), main.get(b"k", db=labels), images.get(b"k").tobytes()


def database(path="a.db", **options):
    connection = sqlite3.connect(path, **options)
    connection.executescript("create table t (x day); insert into t values (738000), (738001);")
    return connection


def converting_database():
    connection = database(detect_types=sqlite3.PARSE_DECLTYPES)
    sqlite3.register_converter("day", lambda text: datetime.date.fromordinal(int(text)))
    connection.row_factory = sqlite3.Row
    database("b.db").close()
    connection.execute("attach 'b.db' as b")
    return connection


def zip_archive(mode="r"):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x", "one")
    return zipfile.ZipFile("a.zip", mode)


def tar_archive(compression):
    with tarfile.open("a.tar", f"w:{compression}") as archive:
        member = tarfile.TarInfo("x")
        member.size = 3
        archive.addfile(member, io.BytesIO(b"one"))
    return tarfile.open("a.tar")


def npz():
    np.savez_compressed("a.npz", x=np.array([{}], object))
    return np.load("a.npz", allow_pickle=True)


def mapping(access=mmap.ACCESS_READ):
    with open("a.bin", "w+b") as file:
        file.write(bytes(mmap.ALLOCATIONGRANULARITY) + b"one\ntwo\n")
        file.flush()
        mapped = mmap.mmap(file.fileno(), 7, access=access, offset=mmap.ALLOCATIONGRANULARITY)
    mapped.seek(4)
    return mapped


@pytest.fixture(autouse=True)
def released():
    """Some tests unpack a payload in this process, which must not keep a worker's state."""
    yield
    end_epoch()


def end_epoch():
    if unpacking._overlays:
        with unpacking.released():
            unpacking._overlay.drop()


def reopened(handle):
    """What a worker would get for this handle, but in this process."""
    stored = PayloadCache().store(pack(handle))
    return unpacking.unpack(stored.ref)


def hooked(module):
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    module.register_forward_hook(lambda _, inputs, output: 10 * output)
    return module


def double(x: torch.Tensor):
    return 2 * x


def acquires(lock):
    with lock:
        return True


def read_tar(archive):
    return archive.extractfile("x").read()


REOPENED = {
    "h5py.File": (hdf5, lambda file: file["group/x"][:].tolist()),
    "h5py.Group": (lambda: hdf5()["group"], lambda group: group["x"][1]),
    "h5py.Dataset": (lambda: hdf5(locking=False)["group/x"], lambda x: x[::2].tolist()),
    "lmdb": (lambda: lmdb_environment(readonly=True, lock=False), lambda x: x.begin().get(b"k")),
    "lmdb file": (lambda: lmdb_environment(subdir=False), lambda x: x.begin().get(b"k")),
    "lmdb parts": (lmdb_parts, read_lmdb_parts),
    "sqlite": (database, lambda x: x.execute("select * from t").fetchall()),
    "sqlite options": (
        converting_database,
        lambda x: x.execute("select x from b.t").fetchone()["x"],
    ),
    "sqlite cursor": (
        lambda: database().execute("select 1"),
        lambda x: list(x.execute("select * from t")),
    ),
    "zip": (zip_archive, lambda archive: archive.read("x")),
    **{f"tar {x}": (lambda x=x: tar_archive(x), read_tar) for x in ("", "gz", "bz2", "xz")},
    "npz": (npz, lambda archive: archive["x"].tolist()),
    "lock": (threading.Lock, acquires),
    "rlock": (threading.RLock, lambda lock: lock.acquire() and acquires(lock)),
    "condition": (threading.Condition, acquires),
    "script function": (lambda: torch.jit.script(double), lambda f: f(torch.ones(1)).item()),
    "script module": (lambda: torch.jit.script(torch.nn.ReLU()), lambda f: f(torch.ones(1)).item()),
    "traced module with hooks": (
        lambda: hooked(torch.jit.trace(torch.nn.ReLU(), torch.ones(1))),
        lambda f: f(torch.ones(1)).item(),
    ),
    "traced module": (
        lambda: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)),
        lambda f: f(torch.ones(1)).item(),
    ),
}
if sys.platform == "linux":
    REOPENED["mmap"] = mapping, lambda mapped: (mapped[:], mapped.read())
    REOPENED["lmdb transactions"] = (
        lambda: [lmdb_environment(x, x.encode(), readonly=True).begin() for x in "ab"],
        lambda transactions: [each.get(b"k") for each in transactions],
    )


@pytest.mark.parametrize("kind", REOPENED)
def test_a_handle_works_in_a_worker_and_is_named(box, kind):
    if kind.startswith(("script", "traced")) and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    make, use = REOPENED[kind]
    dataset = Holder(make())
    assert "dataset.part" in check(dataset)[1][0]
    with pytest.raises(PicklabilityError, match=r"dataset\.part"):
        check(dataset, pickling="strict")
    assert not check_picklable(dataset, raise_exception=False)
    assert in_worker(box, use, dataset.part) == use(dataset.part)


def after(handle, action):
    action(handle)
    return handle


def writing_transaction():
    environment = lmdb_environment()
    return environment, environment.begin(write=True)


class Shouting(io.BufferedReader):
    def read(self, size=-1):
        return super().read(size).upper()


REFUSED = {
    "subclass of a file": lambda: Shouting(io.FileIO(__file__)),
    "text over a subclass": lambda: io.TextIOWrapper(Shouting(io.FileIO(__file__))),
    "writable h5py": lambda: hdf5("r+")["group"],
    "h5py in memory": lambda: hdf5(driver="core"),
    "closed h5py": lambda: after(hdf5(), lambda file: file.close()),
    "lmdb that writes": writing_transaction,
    "sqlite with changes": lambda: after(database(), lambda x: x.execute("delete from t")),
    "sqlite temporary table": lambda: after(
        database(), lambda x: x.execute("create temp table u (x)")
    ),
    "sqlite that locks others out": lambda: after(
        database(),
        lambda x: x.executescript("pragma locking_mode=exclusive; pragma journal_mode=wal"),
    ),
    "sqlite in memory that hides its changes": lambda: after(
        database("file:a.db?vfs=memdb", uri=True), lambda x: x.execute("delete from t")
    ),
    "sqlite collation in place of a built-in": lambda: after(
        database(), lambda x: x.create_collation("nocase", lambda a, b: a.lower() != b.lower())
    ),
    "sqlite with a case-sensitive like": lambda: after(
        database(), lambda x: x.execute("pragma case_sensitive_like=1")
    ),
    "sqlite function": lambda: after(database(), lambda x: x.create_function("f", 1, abs)),
    "tar stream": lambda: tarfile.open(tar_archive("").name, "r|"),
    "writable zip": lambda: zip_archive("a"),
    "writable mmap": lambda: mapping(mmap.ACCESS_WRITE),
    "private mmap": lambda: mapping(mmap.ACCESS_COPY),
    "held lock": lambda: after(threading.Lock(), lambda lock: lock.acquire()),
    "held rlock": lambda: after(threading.RLock(), lambda lock: lock.acquire()),
    "queue": queue.Queue,
    "thread": threading.Thread,
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_handle_that_would_differ_is_refused(kind):
    with pytest.raises(PicklabilityError, match=r"dataset\.part"):
        check(Holder(REFUSED[kind]()), pickling="quiet")


@linux_only
@pytest.mark.parametrize("make", [hdf5, database, zip_archive, npz, mapping])
def test_a_handle_on_a_replaced_file_is_refused(make):
    handle = make()
    (name,) = os.listdir()
    os.rename(name, "old")
    os.remove("old")
    open(name, "wb").close()
    with pytest.raises(PicklabilityError, match=r"dataset\.part"):
        check(Holder(handle), pickling="quiet")


@linux_only
@pytest.mark.parametrize(
    "kind", ["h5py.Dataset", "lmdb", "sqlite", "zip", "tar gz", "npz", "mmap", "lmdb transactions"]
)
def test_a_file_that_is_replaced_before_a_worker_opens_it_is_refused(kind):
    handle = REOPENED[kind][0]()
    stored = PayloadCache().store(pack(handle))
    for path in [path for path in pathlib.Path().rglob("*") if path.is_file()]:
        path.write_bytes(path.rename(f"{path}.old").read_bytes())
    with pytest.raises(pickle.PicklingError, match=r"replaced.*Fix:"):
        unpacking.unpack(stored.ref)


@linux_only
def test_a_relative_path_survives_a_change_of_directory(box):
    file = hdf5()
    os.mkdir("run")
    os.chdir("run")
    assert in_worker(box, lambda file: file["group/x"][0], file) == 1


@linux_only
def test_hdf5_files_of_one_relative_name_stay_apart():
    h5py, opened = pytest.importorskip("h5py"), []
    for number in range(2):
        os.mkdir("next")
        os.chdir("next")
        with h5py.File("a.h5", "w") as file:
            file["x"] = number
        opened.append(h5py.File("a.h5"))
    assert [file["x"][()] for file in reopened(opened)] == [0, 1]


@linux_only
def test_an_mmap_is_found_with_the_portable_back_end(monkeypatch):
    monkeypatch.setenv("SAFELOADER_MEMORY", "files")
    assert reopened(mapping()).read() == b"two"


@linux_only
def test_a_virtual_dataset_finds_its_sources_beside_a_link(box):
    h5py = pytest.importorskip("h5py")
    os.mkdir("blobs")
    os.mkdir("data")
    layout = h5py.VirtualLayout((2,), int)
    layout[:] = h5py.VirtualSource("part.h5", "x", (2,))
    with h5py.File("data/part.h5", "w") as part, h5py.File("blobs/1", "w") as whole:
        part["x"] = [1, 2]
        whole.create_virtual_dataset("x", layout, fillvalue=-1)
    os.symlink("../blobs/1", "data/whole.h5")
    assert in_worker(box, lambda file: file["x"][:].tolist(), h5py.File("data/whole.h5")) == [1, 2]


@linux_only
def test_a_name_that_means_a_descriptor_means_the_trainer_s(box):
    pathlib.Path("a").write_text("one")
    with open("a") as first, open(f"/proc/self/fd/{first.fileno()}") as second:
        assert in_worker(box, lambda file: file.read(), second) == "one"


@pytest.mark.parametrize("name", ["pixels", "alias", "train/pixels", "group/pixels", "external"])
def test_an_hdf5_link_into_another_file_leads_to_the_same_dataset(name):
    h5py = pytest.importorskip("h5py")
    with h5py.File("part.h5", "w") as part, h5py.File("index.h5", "w") as index:
        part["train/pixels"], part["pixels"], part["group/pixels"] = [1, 2], [-1, -2], [-3, -4]
        index["train"] = h5py.ExternalLink("part.h5", "/train")
        index["external"] = h5py.ExternalLink("part.h5", "/train/pixels")
        index["pixels"] = h5py.SoftLink("/train/pixels")
        index["alias"], index["group"] = h5py.SoftLink("/pixels"), h5py.SoftLink("/train")
    index = h5py.File("index.h5")
    dataset, group = reopened([index[name], index["group"]])
    assert dataset[:].tolist() == group["pixels"][:].tolist() == [1, 2]


def test_a_dataset_of_a_mounted_hdf5_file_is_not_the_one_that_it_hides(box):
    h5py = pytest.importorskip("h5py")
    with h5py.File("b.h5", "w") as file:
        file["x"] = [4, 5, 6]
    parent, child = hdf5(), h5py.File("b.h5")
    h5py.h5f.mount(parent.id, b"group", child.id)
    with pytest.raises(PicklabilityError, match="mounted"):
        check(Holder(parent["group/x"]), pickling="quiet")


@pytest.mark.parametrize("option", ["efile_prefix", "virtual_prefix"])
def test_an_hdf5_dataset_keeps_the_folder_of_its_sources(box, option):
    h5py = pytest.importorskip("h5py")
    os.mkdir("sources")
    for folder, values in ("sources", [1, 2]), (".", [3, 4]):
        pathlib.Path(folder, "raw").write_bytes(bytes(values))
        with h5py.File(f"{folder}/part.h5", "w") as part:
            part["x"] = values
    layout = h5py.VirtualLayout((2,), int)
    layout[:] = h5py.VirtualSource("part.h5", "x", (2,))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("efile_prefix", (2,), "u1", external="raw")
        file.create_virtual_dataset("virtual_prefix", layout)
    dataset = h5py.File("a.h5").require_dataset(option, (2,), "u1", **{option: "sources"})
    assert in_worker(box, lambda x: x[:].tolist(), dataset) == dataset[:].tolist() == [1, 2]


@pytest.mark.parametrize("position", [0, 3, 8190, 20_000])
def test_a_compressed_file_keeps_its_position(position):
    data = np.random.default_rng(0).bytes(20_000)
    pathlib.Path("a.gz").write_bytes(gzip.compress(data))
    with gzip.open("a.gz") as file:
        file.read(position)
        assert reopened(file).read() == file.read() == data[position:]


def test_a_compressed_stream_inside_a_file_is_not_read_from_the_file_s_start():
    first = gzip.compress(b"one")
    pathlib.Path("a.gz").write_bytes(first + gzip.compress(b"two"))
    with open("a.gz", "rb") as file:
        file.seek(len(first))
        with pytest.raises(pickle.PicklingError, match=r"a\.gz.*next bytes.*Fix:"):
            reopened(gzip.GzipFile(fileobj=file))


def test_a_raw_lzma_stream_is_refused_as_it_is_opened():
    options = {"format": lzma.FORMAT_RAW, "filters": [{"id": lzma.FILTER_LZMA2}]}
    pathlib.Path("a.raw").write_bytes(lzma.compress(b"one" * 100, **options))
    with pytest.raises(pickle.PicklingError, match=r"a\.raw.*Fix:"):
        reopened(lzma.open("a.raw", **options))


@pytest.mark.parametrize("main, attached", [(1, 0), (0, 1)])
def test_each_sqlite_database_stays_immutable_or_not(main, attached):
    writers = [database(name, isolation_level=None) for name in ("a.db", "b.db")]
    for writer in writers:  # an immutable reader ignores the log, and so finds both rows
        writer.executescript("pragma journal_mode=wal; delete from t")
    connection = sqlite3.connect(f"file:a.db?immutable={main}", uri=True)
    connection.execute(f"""attach 'file:b.db?immutable={attached}' as 'b"'""")
    query = 'select count(*), (select count(*) from "b""".t) from main.t'
    for each in reopened(connection), connection:
        assert each.execute(query).fetchone() == (2 * main, 2 * attached)


def test_an_exclusive_sqlite_connection_is_not_taken_for_immutable():
    database().close()
    connection = sqlite3.connect("a.db")
    connection.execute("pragma locking_mode=exclusive")
    assert reopened(connection).execute("pragma main.locking_mode").fetchone() == ("normal",)
    assert connection.execute("pragma main.locking_mode").fetchone() == ("exclusive",)


@pytest.mark.parametrize("query", ["mode=ro", "cache=shared", "nolock=1", "psow=0"])
def test_other_sqlite_parameters_give_the_same_rows(query):
    rows = database().execute("select * from t").fetchall()
    connection = sqlite3.connect(f"file:a.db?{query}", uri=True)
    assert reopened(connection).execute("select * from t").fetchall() == rows


def test_sqlite_adapters_reach_workers_for_one_epoch(box, monkeypatch):
    def day_of(connection):
        return connection.execute("select x from t where x = ?", [np.int64(738001)]).fetchall()

    connection, key = database(), (np.int64, sqlite3.PrepareProtocol)
    with monkeypatch.context() as patch:
        patch.setitem(sqlite3.adapters, key, int)  # without it, the number is bound as its bytes
        assert in_worker(box, day_of, connection) == [(738001,)]
    assert in_worker(box, day_of, connection) == day_of(connection) == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs serialize()")
@pytest.mark.parametrize("address", [":memory:", "", "file:a.db?mode=memory"])
def test_a_sqlite_database_in_memory_is_copied_with_its_newest_rows(box, address):
    def change_and_read(connection):
        connection.execute("insert into t values (7)")
        return connection.execute("select x from t union all select y from extra.u").fetchall()

    database().close()  # a file that only shares the name
    connection = database(address, uri=True)
    connection.executescript("attach ':memory:' as extra; attach ':memory:' as empty")
    connection.executescript("create table extra.u (y); insert into u values (9)")
    for newest in 1, 2:
        connection.execute("update t set x = ?", [newest])  # not committed
        assert in_worker(box, change_and_read, connection) == [(newest,), (newest,), (7,), (9,)]
    assert connection.in_transaction


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs serialize()")
def test_sqlite_databases_in_memory_and_on_disk_keep_their_order():
    database().close()
    connection = sqlite3.connect(":memory:")
    connection.executescript("attach ':memory:' as a; create table a.t (x); attach 'a.db' as b")
    query = "select (select count(*) from t), count(*) from b.t"
    assert reopened(connection).execute(query).fetchall() == [(0, 2)]


@pytest.mark.parametrize("has_authorizer", [True, False])
def test_a_sqlite_authorizer_travels_and_other_callbacks_stay(box, has_authorizer):
    def hide(*asked):
        return sqlite3.SQLITE_IGNORE if asked[2] == "x" else sqlite3.SQLITE_OK

    def read(connection):
        return connection.execute("select x from t").fetchone()

    connection, traced = database(), []
    connection.set_trace_callback(traced.append)
    connection.set_progress_handler(lambda *_: 0, 5)
    if has_authorizer:
        connection.set_authorizer(hide)
    expected = (None if has_authorizer else 738000,)
    assert in_worker(box, read, connection) == read(connection) == expected
    assert traced[-1] == "select x from t"


@linux_only
@pytest.mark.parametrize("subdir", [True, False])
def test_lmdb_environments_of_one_relative_name_stay_apart(box, subdir):
    lmdb, opened = pytest.importorskip("lmdb"), []
    for value in b"train", b"test":
        os.mkdir("next")
        os.chdir("next")
        opened.append(lmdb.open("images", subdir=subdir))
        with opened[-1].begin(write=True) as transaction:
            transaction.put(b"k", value)
    assert in_worker(box, lambda x: [e.begin().get(b"k") for e in x], opened) == [b"train", b"test"]


@linux_only
def test_a_relative_name_that_fits_two_open_files_is_refused():
    os.mkdir("masks")
    with open("a.tif", "w"), open("masks/a.tif", "w"):
        assert files.OpenFiles().path("masks/a.tif").path == os.path.realpath("masks/a.tif")
        with pytest.raises(pickle.PicklingError, match="absolute path"):
            files.OpenFiles().path("a.tif")


@linux_only
def test_idle_objects_of_the_fork_context_stay_shared(box):
    def use(parts):
        jobs, joinable, simple, is_set, unset, permits, condition, values = parts
        for each in jobs, joinable, simple:
            each.put("made")
        unset.set()
        for lock in condition, *values:
            assert lock.acquire(False)
            lock.release()
        values[0].get_lock().acquire()
        return is_set.is_set(), [permits.acquire(False) for _ in range(3)]

    fork = multiprocessing.get_context("fork")
    queues, lock = (fork.Queue(), fork.JoinableQueue(), fork.SimpleQueue()), fork.Lock()
    is_set, unset, values = fork.Event(), fork.Event(), [fork.Value("i", lock=lock) for _ in "ab"]
    is_set.set()
    parts = *queues, is_set, unset, fork.BoundedSemaphore(2), fork.Condition(), values
    assert in_worker(box, use, parts) == (True, [True, True, False])
    assert [each.get() for each in queues] == ["made"] * 3 and unset.is_set()
    assert not any(value.acquire(False) for value in values)


@linux_only
def test_objects_of_the_fork_context_that_are_in_use_are_refused():
    fork = multiprocessing.get_context("fork")
    filled, awaited = fork.Queue(), fork.Event()
    filled.put(1)
    waiter = threading.Thread(target=awaited.wait, daemon=True)
    waiter.start()
    while not awaited._cond._sleeping_count.get_value():
        waiter.join(0.01)
    for each in filled, awaited, fork.Semaphore(0):
        with pytest.raises(PicklabilityError, match=r"dataset\.part.*fork context"):
            check(Holder(each), pickling="quiet")
    awaited.set()
    waiter.join()
    assert filled.get() == 1


def test_a_read_only_mapping_of_a_deleted_file_is_copied_without_a_word(monkeypatch):
    monkeypatch.setattr(origins, "_mapped_file", lambda *_: None)  # no path leads to it
    np.arange(2000).tofile("a.bin")
    for mode, lost in ("r", 0), ("r+", 1):
        assert len(pack(np.memmap("a.bin", int, mode)).arrays.lost_sharing) == lost


def test_sqlite_types_reach_a_connection_that_a_worker_opens(box, monkeypatch):
    def read(path):
        connection = sqlite3.connect(path, detect_types=sqlite3.PARSE_DECLTYPES)
        return connection.execute("select x from t where x = ?", [np.int64(738001)]).fetchall()

    database().close()
    with monkeypatch.context() as patch:
        patch.setitem(sqlite3.adapters, (np.int64, sqlite3.PrepareProtocol), int)
        patch.setitem(sqlite3.converters, "DAY", bytes.decode)
        assert in_worker(box, read, "a.db") == [("738001",)]
    assert in_worker(box, read, "a.db") == []


def test_sqlite_converts_when_all_tables_are_attached(box, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "DAY", bytes.decode)
    database("b.db").close()
    connection = sqlite3.connect("a.db", detect_types=sqlite3.PARSE_DECLTYPES)
    connection.execute("attach 'b.db' as b")
    first = in_worker(box, lambda x: x.execute("select x from t").fetchone(), connection)
    assert first == ("738000",)


def test_sqlite_keeps_the_pragmas_that_shape_its_results():
    connection = database(timeout=60)
    for pragma in "reverse_unordered_selects=1", "full_column_names=1", "short_column_names=0":
        connection.execute(f"pragma {pragma}")
    copy = reopened(connection)
    cursor = copy.execute("select x from t")
    assert (cursor.description[0][0], cursor.fetchall()) == ("t.x", [(738001,), (738000,)])
    assert copy.execute("pragma busy_timeout").fetchone() == (60_000,)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs autocommit=")
def test_a_table_that_is_altered_but_not_committed_is_refused():
    database().close()
    connection = sqlite3.connect("a.db", autocommit=False)
    assert len(reopened(connection).execute("select * from t").fetchall()) == 2
    connection.execute("alter table t add column y")
    with pytest.raises(pickle.PicklingError, match=r"a\.db.*tables.*Fix:"):
        reopened(connection)


@pytest.mark.parametrize("holder", ["ENV", "{'train': (ENV,)}", "lambda env=ENV: env"])
def test_an_lmdb_environment_that_a_module_has_opened_is_used(monkeypatch, tmp_path, holder):
    lmdb_environment().close()
    source = f"import lmdb; ENV = lmdb.open('a', readonly=True, max_dbs=2); KEPT = {holder}"
    pathlib.Path("records.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    environment = vars(importlib.import_module("records")).pop("ENV")
    try:
        labels, images = environment.open_db(b"labels"), environment.open_db(b"images")
        parts = environment, labels, environment.begin(), environment.begin(images, buffers=True)
        for _ in range(2):  # the module's environment outlives an epoch
            assert read_lmdb_parts(reopened(parts)) == (b"1", b"111", b"11")
            end_epoch()
    finally:
        del sys.modules["records"]


def test_an_lmdb_environment_keeps_its_room_to_grow(box):
    lmdb_environment().close()
    environment = pytest.importorskip("lmdb").open("a", readonly=True, map_size=1 << 26)
    assert in_worker(box, lambda x: x.info()["map_size"], environment) == 1 << 26


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memmap_keeps_its_layout_and_its_edits(mode):
    np.arange(5000, dtype=">u2").tofile("a.bin")
    mapped = np.memmap("a.bin", ">u2", mode, offset=4098, shape=(3, 4), order="F")
    if mode != "r":
        mapped[1, 1] = 7
    copy = reopened(mapped[1:, ::-1])
    assert (copy.tolist(), copy.flags.writeable) == (mapped[1:, ::-1].tolist(), mode != "r")


def test_a_cursor_does_not_pass_for_exhausted(box):
    with pytest.raises(Exception, match="Fix: run the query"):
        in_worker(box, list, database().execute("select * from t"))


@linux_only
def test_a_worker_lets_go_of_the_files_when_the_epoch_ends(box, tmp_path):
    def held(pid):
        names = [os.path.realpath(link) for link in glob.glob(f"/proc/{pid}/fd/*")]
        return {name for name in names if name.startswith(str(tmp_path))}

    parts = [hdf5()["group"], database(), zip_archive(), tar_archive("gz"), npz(), mapping()]
    parts.append(lmdb_parts())
    pid, during = in_worker(box, lambda _: (os.getpid(), held(os.getpid())), parts)
    assert len(during) >= 7 and held(pid) == set()
    assert in_worker(box, lambda _: os.getpid(), None) == pid


class Reader:
    def __init__(self, descriptor):
        self.descriptor, self.rows = descriptor, (n for n in ())


def rebuild_reader(duplicate):
    return Reader(duplicate.detach())


reduction.register(Reader, lambda x: (rebuild_reader, (reduction.DupFd(x.descriptor),)))


@pytest.mark.skipif(sys.platform == "win32", reason="passes a descriptor")
def test_a_registered_reducer_can_pass_a_descriptor(box):
    def read(reader):
        with open(reader.descriptor, "rb", buffering=0) as file:
            return file.read(3)

    with open("a", "w+b", buffering=0) as file:
        file.write(b"onetwo")
        file.seek(3)
        assert check(Holder(Reader(file.fileno())), pickling="strict")[1] == []
        assert in_worker(box, read, Reader(file.fileno())) == b"two"
    near, far = socket.socketpair()
    with near, far:
        near.send(b"six")
        assert in_worker(box, read, Reader(far.fileno())) == b"six"


class Asking:
    def __init__(self, refuses):
        self.refuses = refuses

    def __getstate__(self):
        spawning = context.get_spawning_popen() is not None
        if spawning and self.refuses:
            raise RuntimeError("cannot be shared")
        return {"spawning": spawning}


def test_a_hook_that_asks_is_told_of_a_new_process_unless_it_refuses_one(box):
    answers = in_worker(box, lambda x: [each.spawning for each in x], [Asking(False), Asking(True)])
    assert answers == [True, False] and context.get_spawning_popen() is None


def test_wrapt_decorators_keep_their_effect(box):
    wrapt = pytest.importorskip("wrapt")
    offset = 10

    @wrapt.decorator
    def shifted(wrapped, instance, args, kwargs):
        return wrapped(*args, **kwargs) + offset

    class Scale:
        factor = 3

        @shifted
        def apply(self, x):
            return self.factor * x

    assert in_worker(box, lambda x: [f(1) for f in x], [shifted(lambda x: x), Scale().apply]) == [
        11,
        13,
    ]


@pytest.mark.parametrize(
    ("path", "address"),
    [
        (pathlib.PurePosixPath("/data/a b?.db"), "/data/a%20b%3F.db"),
        (pathlib.PureWindowsPath(r"C:\data\a.db"), "/C:/data/a.db"),
        (pathlib.PureWindowsPath(r"\\server\share\a.db"), "//server/share/a.db"),
    ],
)
def test_sqlite_is_given_no_host(path, address):
    assert databases.read_only_uri(path) == f"file://{address}?mode=ro"
