"""A worker's second run of a top level changes no file."""

import importlib
import itertools
import os
import sqlite3
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from programs import run_script, write

import safeloader
from safeloader import DataLoader, SafeLoaderWarning, check_picklable
from safeloader._snapshot.program.file_guard import ImportStopped, unchanged_files

# A sample says whether the worker's import came to its end: nothing but the import carries it.
MODULE = """import json, logging, os, pathlib, shutil, subprocess, sys, tempfile
import numpy as np, torch
{}
vars(sys)[__name__] = os.getpid()

class Rows:
    def __len__(self): return 1
    def __getitem__(self, index): return vars(sys).get(__name__) == os.getpid()
"""
NUMBERS = itertools.count()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The run's folder, which is the working directory. Modules go beside it."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    before = {*sys.modules}
    yield tmp_path / "run"
    for name in sys.modules.keys() - before:
        if name.startswith("top_level_"):
            del sys.modules[name]


def imported(run, top_level):
    name = f"top_level_{next(NUMBERS)}"
    write(run.parent / f"{name}.py", MODULE.format(top_level))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def contents(folder):
    return {x: x.is_file() and (x.read_bytes(), x.stat().st_mtime_ns) for x in folder.rglob("*")}


def load(run, dataset, overwrite=True, make=DataLoader, **options):
    """Change every file as a run would, load an epoch, and return it with its warnings."""
    for path in [run / "best.pt", *run.rglob("*")] if overwrite else ():
        if not path.is_dir():
            path.write_bytes(b"a result of the run")
    before = contents(run)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = list(make(dataset, batch_size=None, num_workers=1, **options))
    assert contents(run) == before
    return batches, [str(x.message) for x in caught if x.category is SafeLoaderWarning]


HARMLESS = [
    "[path.unlink() for path in pathlib.Path().glob('*.pt')]",
    "shutil.rmtree('out', ignore_errors=True); os.makedirs('out/logs'); open('out/a', 'x').close()",
    "pathlib.Path(f'run-{os.getpid()}').mkdir(); pathlib.Path(f'run-{os.getpid()}/a').touch()",
    "pathlib.Path('a').touch(); os.chmod('a', 0o600); os.truncate('a', 0)",
    "shutil.copy(__file__, 'code'); shutil.move('code', 'moved')",
    "pathlib.Path('a').write_text('1'); os.replace('a', 'b'); assert open('b').read() == '1'",
    "with open('a', 'a') as file: print('started', file=file)",
    "os.close(os.open('a', os.O_WRONLY | os.O_CREAT | os.O_TRUNC))",
    "with tempfile.NamedTemporaryFile(dir='.', delete=False) as f: pass\nos.replace(f.name, 'a')",
    "with tempfile.TemporaryDirectory() as t: torch.save(1, t + '/a'); torch.load(t + '/a')",
    "import gzip, bz2, lzma\nfor m in gzip, bz2, lzma: m.open(m.__name__, 'wb').close()",
    "import zipfile\nwith zipfile.ZipFile('a', 'w') as archive: archive.writestr('b', 'c')",
    "np.arange(3).tofile('a'); np.savetxt('b', [1])",
    "from torch import save\nsave(1, 'a'); __import__('safeloader').save(1, 'b')",
    "from concurrent.futures import ThreadPoolExecutor\n"
    "with ThreadPoolExecutor() as pool: pool.submit(pathlib.Path('a').write_text, '').result()",
    "subprocess.run('echo 1 > a', shell=True, capture_output=True)",
    "import logging.handlers as h\nh.RotatingFileHandler('a', backupCount=1).doRollover()",
    "from PIL import Image\nImage.new('L', (1, 1)).save('a.png')",
    "import cv2\nassert cv2.imwrite('a.png', np.zeros((1, 1), 'u1'))",
    "import pandas\nt = pandas.DataFrame(dict(a=[1])); t.to_csv('a'); t.to_parquet('b'); del t",
    "from safetensors.torch import save_file\nsave_file(dict(a=torch.ones(1)), 'a')",
    "import pyarrow as pa, pyarrow.parquet as pq\npq.write_table(pa.table(dict(a=[1])), 'a')",
]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("top_level", HARMLESS)
def test_the_import_goes_on(run, top_level):
    try:
        module = imported(run, top_level)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    assert load(run, module.Rows()) == ([True], [])


@pytest.mark.parametrize(
    "top_level",
    [
        "np.memmap('a', mode='w+', shape=4)[:] = 1",
        "np.lib.format.open_memmap('a.npy', 'w+', 'u1', (4,)).flush()",
    ],
)
def test_a_map_that_is_dropped_stops_the_import_only_on_windows(run, top_level):
    batches, caught = load(run, imported(run, top_level).Rows())
    assert (batches, len(caught)) == (([False], 1) if sys.platform == "win32" else ([True], 0))


@pytest.mark.parametrize(
    ("library", "top_level"),
    [
        ("h5py", "try: h5py.File('a', 'w').close()\nexcept BaseException: pass"),
        ("lmdb", "lmdb.open('a').close()"),
        ("shelve", "shelve.open('a', 'n').close()"),
        ("numpy", "TABLE = np.memmap('a', mode='w+', shape=4)"),
        ("os", "os.mkdir(name := str(os.getpid())); os.listdir(name)"),
        ("os", "assert os.getpid() == TRAINER"),
    ],
)
def test_an_import_that_cannot_go_on_is_named(run, library, top_level):
    pytest.importorskip(library)
    top_level = top_level.replace("TRAINER", str(os.getpid()))
    module = imported(run, f"import {library}\n{top_level}")
    batches, (warning,) = load(run, module.Rows(), overwrite=library != "numpy")
    assert len(batches) == 1
    assert f"the module {module.__name__}" in warning and f"{module.__name__}.py:4" in warning


def test_a_database_and_a_map_that_are_only_read_need_no_warning(run):
    with sqlite3.connect("rows.db") as connection:
        connection.execute("create table rows(value)")
    connection.close()
    Path("tokens").write_bytes(b"abcd")
    top_level = (
        "import sqlite3\nDB, TOKENS = sqlite3.connect('rows.db'), np.memmap('tokens')\n"
        "DB.execute('create table if not exists rows(value)')"
    )
    module = imported(run, top_level)
    assert load(run, module.Rows(), overwrite=False) == ([True], [])
    module.DB.close()


def test_a_backup_does_not_overwrite_a_database(run):
    top_level = """import contextlib, sqlite3
opened = lambda name: contextlib.closing(sqlite3.connect(name))
with opened(':memory:') as new, contextlib.closing(sqlite3.connect('a')) as old: new.backup(old)"""
    module = imported(run, top_level)
    with module.opened("a") as connection:
        connection.execute("create table scores(value)")
    _, (warning,) = load(run, module.Rows(), overwrite=False)
    assert "readonly database" in warning


def test_a_log_that_the_import_opens_is_appended_to(run):
    module = imported(run, "LOG = open('log', 'a', buffering=1); LOG.write('started ')")
    with module.LOG:
        module.LOG.flush()

        def note(index):
            return module.LOG.write("sample\n")

        list(DataLoader([0], batch_size=None, num_workers=1, collate_fn=note, pickling="quiet"))
    assert Path("log").read_text() == "started sample\n"


@pytest.mark.skipif(sys.platform == "win32", reason="descriptors are not inherited")
@pytest.mark.parametrize(("mode", "shared"), [("w", False), ("w+", False), ("w", True)])
def test_the_trainer_does_not_write_over_a_workers_lines(run, mode, shared):
    module = imported(run, f"LOG = open('log', {mode!r}, buffering=1)")
    options = {"batch_size": None, "num_workers": 1, "pickling": "quiet", "share_imports": shared}
    with module.LOG:
        for _ in range(2):
            module.LOG.write("trainer\n")
            list(DataLoader([0], collate_fn=lambda _: module.LOG.write("worker\n"), **options))
    assert Path("log").read_text().split() == ["trainer", "worker"] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="descriptors are not inherited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_nor_over_the_rows_of_a_writer_that_alone_holds_the_file(run):
    module = imported(run, "import csv; ROWS = csv.DictWriter(open('log', 'w', 1), ['by'])")
    options = {"batch_size": None, "num_workers": 1, "pickling": "quiet"}
    for _ in range(2):
        module.ROWS.writerow({"by": "trainer"})
        list(DataLoader([0], collate_fn=lambda _: module.ROWS.writerow({"by": "w"}), **options))
    del module.ROWS
    assert Path("log").read_text().split() == ["trainer", "w"] * 2


class Late:
    """Imports a module under a name that no search of its code can find."""

    def __init__(self, name):
        self.name = name[::-1]

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return importlib.import_module(self.name[::-1]).Rows()[0]


RESET = "pathlib.Path('best.pt').write_text('')"


@pytest.mark.parametrize("way", ["late", "shared", "context"])
def test_each_way_to_a_module(run, way):
    module = imported(run, RESET)
    context = {"make": torch.utils.data.DataLoader}
    context["multiprocessing_context"] = safeloader.get_context()
    options = {"late": {}, "shared": {"share_imports": True}, "context": context}[way]
    dataset = Late(module.__name__) if way == "late" else module.Rows()
    is_imported = way != "late"  # in mid-epoch, a module is built from the trainer's values
    assert load(run, dataset, **options) == ([is_imported], [])


def test_a_handler_of_a_late_import_logs_each_record_once(run):
    top_level = """log = logging.getLogger(__name__)
log.addHandler(logging.FileHandler("log", "w", delay=True))"""
    module = imported(run, top_level)
    write(run.parent / "top_level_new.py", f"from {module.__name__} import *; log.error('worker')")
    module.log.error("trainer")
    list(DataLoader(Late("top_level_new"), batch_size=None, num_workers=1))
    module.log.handlers.pop().close()
    assert Path("log").read_text().split() == ["trainer", "worker"]


def test_the_probe(run):
    dataset = imported(run, RESET).Rows()
    Path("best.pt").write_text("weights")
    check_picklable(dataset, probe=True)
    assert Path("best.pt").read_text() == "weights"


def test_a_module_that_only_workers_import_writes_as_under_fork(run):
    write(run.parent / "top_level_new.py", MODULE.format("os.mkdir('cache')"))
    assert list(DataLoader(Late("top_level_new"), batch_size=None, num_workers=1)) == [True]
    assert os.listdir() == ["cache"]


def test_a_map_that_is_kept_leaves_no_temporary_file(run, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(run))
    tables = []
    with pytest.raises(ImportStopped, match=r"guard\.py:\d+ would"), unchanged_files():
        tables.append(np.memmap("a", mode="w+", shape=4))
    assert os.listdir() == []


def test_any_block_can_be_guarded_and_the_functions_come_back(run):
    real = open, os.remove, torch.save
    Path("a").write_text("kept")
    with pytest.raises(ImportStopped, match=r"guard\.py:\d+ would open"), unchanged_files():
        os.remove("a")
        sqlite3.connect("new.db")
    assert os.listdir() == ["a"]
    assert all(x is y for x, y in zip(real, (open, os.remove, torch.save), strict=True))


@pytest.mark.slow
def test_a_script_that_is_stopped_half_way_still_loads(tmp_path):
    pytest.importorskip("loguru")
    done = run_script(
        tmp_path,
        """
        import os, safeloader
        from loguru import logger

        logger.add("train.log", compression="zip")
        os.mkdir(RUN := f"run-{os.getpid()}")
        os.listdir(RUN)
        GAIN = 3

        def scale(index): return index * GAIN

        class Numbers:
            def __len__(self): return 2
            def __getitem__(self, index): return scale(index)

        if __name__ == "__main__":
            loader = safeloader.DataLoader(Numbers(), None, num_workers=1)
            assert list(loader) == list(loader) == [0, 3]
            loader.close()
            assert {*os.listdir()} == {"train.py", "train.log", RUN}, os.listdir()
            print("OK")
        """,
    )
    assert "could not import the script" in done.stderr and "train.py:6 raised" in done.stderr
