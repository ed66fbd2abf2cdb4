"""Seeing what happens in a worker: its traceback, its output, breakpoints and coverage."""

import contextlib
import gzip
import os
import pdb
import re
import sys

import pytest
import toys
from programs import python, write
from torch.utils.data import Subset


def damaged(index):
    raise ValueError("damaged")


def exhausted(index):
    return next(iter(()))


def functions_in(error):
    return re.findall(r'File ".+", line \d+, in (\S+)', str(error))


def test_a_traceback_starts_at_the_users_first_frame(box):
    (error,) = toys.outcomes(toys.loader(Subset(box.fill(damaged), [0]), num_workers=1))
    assert functions_in(error) == ["__getitem__", "damaged"]


def test_so_does_that_of_a_cause(box):
    (error,) = toys.outcomes(toys.loader(box.fill(exhausted, 1), num_workers=1))
    assert functions_in(error)[:2] == ["__getitem__", "exhausted"]


def test_without_a_frame_of_the_users_it_starts_in_the_library():
    (error,) = toys.outcomes(toys.loader([[1], [1, 2]], batch_size=2, num_workers=1))
    assert functions_in(error)[0] == "default_collate"


def talking(word):
    def read(index):
        print(word)
        os.write(2, f"{word}!\n".encode())
        return os.getpid()

    return read


@pytest.mark.parametrize("word", ["first", "second"])
def test_capfd_sees_a_warm_workers_output(box, capfd, word):
    list(toys.loader(box.fill(talking(word), 1), num_workers=1))
    out, err = capfd.readouterr()
    assert (out.split(), err.split()) == ([word], [f"{word}!"])


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_each_epoch_follows_a_redirection(box, tmp_path, persistent):
    loader = toys.loader(box.fill(talking("é"), 1), num_workers=1, persistent_workers=persistent)
    pids = set()
    for name, encoding in [("a", "utf-8"), ("b", "latin-1"), ("a", "utf-8")]:
        with open(tmp_path / name, "w", encoding=encoding) as f, contextlib.redirect_stdout(f):
            print("before", flush=True)
            pids |= {int(batch) for batch in loader}
            print("after")
        assert (tmp_path / name).read_text(encoding).split() == ["before", "é", "after"]
    assert len(pids) == 1 or not persistent


def test_a_compressed_stream_is_not_written_to(box, tmp_path, capfd):
    with gzip.open(tmp_path / "log.gz", "wt") as file, contextlib.redirect_stdout(file):
        list(toys.loader(box.fill(talking("word"), 1), num_workers=1))
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b""
    assert capfd.readouterr().out.split() == ["word"]


def test_an_idle_worker_holds_no_pipe_open(box):
    loader = toys.loader(box.fill(talking("word"), 1), num_workers=1)
    list(loader)
    reader, writer = os.pipe()
    with open(writer, "w") as file, contextlib.redirect_stdout(file):
        list(loader)
    with open(reader) as file:
        assert file.read().split() == ["word"]


def test_a_trainer_without_standard_output(box, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "__stdout__", None)
    assert len(list(toys.loader(box.fill(talking("word"), 1), num_workers=1))) == 1


def stopping(index):
    breakpoint()
    return index


def tracing(index):
    pdb.set_trace()
    return index


def test_a_breakpoint_says_what_to_do(box, capfd):
    (error,) = toys.outcomes(toys.loader(box.fill(stopping, 1), num_workers=1))
    assert type(error) is RuntimeError and "num_workers=0" in str(error)
    assert f"{__file__}:{stopping.__code__.co_firstlineno + 1}" in str(error)
    assert "(Pdb)" not in capfd.readouterr().out


def test_a_breakpoint_is_not_skipped_as_a_bad_sample(box):
    (error,) = toys.outcomes(toys.loader(box.fill(stopping, 1), num_workers=1, max_skipped=5))
    assert "num_workers=0" in str(error)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its pdb may end the process instead")
def test_so_does_pdb(box):
    (error,) = toys.outcomes(toys.loader(box.fill(tracing, 1), num_workers=1))
    assert "num_workers=0" in str(error)


@pytest.mark.parametrize("hook", ["0", "builtins.int"])
def test_pythonbreakpoint_is_obeyed(box, monkeypatch, hook):
    monkeypatch.setenv("PYTHONBREAKPOINT", hook)
    assert toys.outcomes(toys.loader(box.fill(stopping, 1), num_workers=1)) == [[0]]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["concurrency = multiprocessing", "patch = subprocess"])
def test_coverage_is_written_while_the_worker_is_still_warm(tmp_path, setting):
    """pytest-cov makes its report before the trainer exits."""
    pytest.importorskip("coverage", "7.10")
    write(tmp_path / ".coveragerc", f"[run]\n{setting}\nparallel = true\nsource = .\n")
    write(tmp_path / "steps.py", "def first(rows):\n    return 1\ndef second(rows):\n    return 2")
    source = """
        import coverage, glob, multiprocessing, steps
        from safeloader import DataLoader

        for step, line in [(steps.first, 2), (steps.second, 4)]:
            list(DataLoader([0], num_workers=1, collate_fn=step))
            lines = set()
            for name in glob.glob(".coverage.*"):
                data = coverage.CoverageData(name)
                data.read()
                lines.update(data.lines(steps.__file__) or ())
            assert line in lines, lines
        assert multiprocessing.get_start_method(allow_none=True) is None
        coverage.Coverage().combine()
    """
    done = python("-m", "coverage", "run", write(tmp_path / "train.py", source), cwd=tmp_path)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
