"""`safeloader run`."""

import json
import os
import signal
import sys

import pytest
from programs import python, run_script, write

from safeloader._cli.cli import main, split_run_arguments
from safeloader._cli.launcher import command_for
from safeloader._cli.target import BadCall

FACTS = """
    import json, os, sys
    import sitecustomize

    main = sys.modules["__main__"]
    spec = __spec__ and __spec__.name
    facts = [sys.argv, __name__, __file__, spec, sys.path, vars(main) is globals()]
    print(json.dumps([*facts, sitecustomize.MARK, sys.flags.optimize, "torch" in sys.modules]))
    sys.exit(7)
"""
ROWS = """
    import os, sys
    import torch
    from torch.utils.data import DataLoader

    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 3 and "--bad" in sys.argv:
                raise OSError("unreadable")
            return os.getpid(), "VECLIB_MAXIMUM_THREADS" in os.environ

    class Loader(DataLoader):
        def __init__(self, workers):
            super().__init__(Rows(), None, num_workers=workers)
"""


def safeloader_run(folder, *arguments, **options):
    return python("-m", "safeloader", "run", *arguments, cwd=folder, **options)


@pytest.mark.parametrize("program", [["src/facts.py"], ["-m", "src.facts"]])
def test_the_script_sees_what_python_would_show_it(tmp_path, monkeypatch, program):
    write(tmp_path / "src/facts.py", FACTS)
    write(tmp_path / "site/sitecustomize.py", "MARK = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    words = [*program, "--quiet", "--", "-m", "--max", "-h", ""]
    plain = python("-O", *words, cwd=tmp_path)
    done = python("-Om", "safeloader", "run", "--max-skipped", "1", *words, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 7 and "No loader ran on safeloader in facts.py" in line
    assert json.loads(done.stdout) == json.loads(plain.stdout)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
def test_a_signal_ends_it_as_it_would_the_script(tmp_path):
    write(tmp_path / "train.py", "import signal; signal.raise_signal(signal.SIGTERM)")
    assert safeloader_run(tmp_path, "train.py").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("train.py --quiet", 0),
        ("--quiet --no-reuse-workers -m train --device cpu", 2),
        ("--device=cpu --max-skipped 3 train.py -- x", 3),
    ],
)
def test_the_options_end_at_the_program(line, own):
    assert split_run_arguments(line.split()) == (line.split()[:own], line.split()[own:])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["missing.py"], "no file missing.py"),
        (["--max-skipped", "-1", "missing.py"], "0 or more"),
        (["--fetch-threads", "0", "missing.py"], "1 or more"),
        (["--resume", "maybe", "missing.py"], "exact"),
        (["--batch-size", "2", "missing.py"], "unrecognized"),
        (["--device", "abacus", __file__], "abacus"),
    ],
)
def test_a_bad_call_is_one_line(capsys, arguments, words):
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("safeloader: error: ") and words in line


def test_the_command_starts_without_torch(tmp_path):
    source = """
        import sys
        from safeloader._cli.cli import main

        assert main(["run", "missing.py"]) == 2
        assert "torch" not in sys.modules
        print("OK")
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_options_hold_and_the_summary_names_each_line(tmp_path):
    write(tmp_path / "rows.py", ROWS)
    source = """
        import safeloader
        from rows import Loader, Rows

        safeloader.install().uninstall()
        seen = []
        for epoch in range(3):
            seen += Loader(1)
        unused = Loader(1)
        plain = list(Loader(0))
        own = list(safeloader.DataLoader(Rows()))
        print(len(seen), len({pid for pid, _ in seen}), all(hidden for _, hidden in seen))
        raise SystemExit(3)
    """
    write(tmp_path / "train.py", source)
    done = safeloader_run(tmp_path, "--max-skipped=1", "train.py", "--bad")
    assert (done.returncode, done.stdout) == (3, "9 1 True\n"), done.stderr
    looped, plain, own = done.stderr.split("\nsafeloader: ")[1:]
    assert looped.startswith("train.py:7: rows's Loader of Rows, the longest of 3 epochs")
    assert "3 epochs of 3 loaders" in looped and "s starting workers" in looped
    assert plain.startswith("train.py:9") and own.startswith("train.py:10")
    assert all("the bottleneck" in part for part in (looped, plain, own))


@pytest.mark.slow
def test_the_summary_of_a_sweep_has_ten_entries_and_a_count(tmp_path):
    write(tmp_path / "rows.py", ROWS)
    source = "from rows import Loader\nkept = [Loader(0) for _ in range(40)]\n"
    source += "for batches in zip(*kept): pass\n" + "list(Loader(0))\n" * 30 + "list(Loader(1))"
    write(tmp_path / "train.py", source)
    done = safeloader_run(tmp_path, "train.py")
    assert done.returncode == 0 and done.stderr.count("In all:") == 10, done.stderr
    assert "train.py:34: rows's Loader of Rows, 1 epoch\n" in done.stderr, done.stderr
    assert "22 more lines" in done.stderr and done.stderr.count("train.py:2:") <= 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="verify= forks only on Linux")
def test_the_summary_says_what_was_verified(tmp_path):
    source = """
        import torch
        loader = torch.utils.data.DataLoader(range(6), 2, num_workers=1)
        print(len([*loader, *loader]))
    """
    write(tmp_path / "train.py", source)
    done = safeloader_run(tmp_path, "--verify", "3", "train.py")
    assert (done.stdout, done.stderr.count("safeloader: ")) == ("6\n", 1), done.stderr
    assert "of 2 epochs\n" in done.stderr and "Verified: the first 3 samples" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="verify= forks only on Linux")
def test_the_summary_counts_the_loaders_that_were_verified(tmp_path):
    source = """
        import time, torch

        class Clock(list):
            def __getitem__(self, index):
                return time.perf_counter_ns()

        for rows in (Clock([0]), [1, 2]):
            list(torch.utils.data.DataLoader(rows, num_workers=1))
    """
    write(tmp_path / "train.py", source)
    summary = safeloader_run(tmp_path, "--verify", "1", "train.py").stderr.split("safeloader: ")[-1]
    assert "s verifying (1 of 2 verified)" in summary, summary
    assert "Not verified" in summary and "Verified" not in summary


@pytest.mark.parametrize(
    ("name", "text", "runs"),
    [
        ("train.v2", "import torch", False),
        ("app.pyz", "", True),
        ("empty.py", "", True),
        ("config.yaml", "lr: 0.1", False),
        ("rows.json", '{"a": [1, 2]}', False),
        ("job.sh", "#!/bin/sh\npython train.py", False),
        ("weights.bin", "\0\1", False),
    ],
)
def test_what_counts_as_a_script(tmp_path, name, text, runs):
    path = str(write(tmp_path / name, text))
    if runs:
        assert command_for([path])[0] == sys.executable
    else:
        with pytest.raises(BadCall, match=rf"{name} is not a Python script\. Fix"):
            command_for([path])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no executable bit")
def test_any_other_file_is_executed(tmp_path):
    write(tmp_path / "job", "#!/bin/sh\necho ran").chmod(0o755)
    assert safeloader_run(tmp_path, "job").stdout == "ran\n"
    write(tmp_path / "rows.csv", "1,2").chmod(0o755)
    (line,) = safeloader_run(tmp_path, "rows.csv").stderr.splitlines()
    assert "rows.csv is not a Python script. Fix" in line


@pytest.mark.slow
def test_the_job_has_one_hash_seed_though_the_script_assigns_another(tmp_path):
    script = """
        import os, torch
        os.environ["PYTHONHASHSEED"] = "42"
        loader = torch.utils.data.DataLoader(["word"], None, num_workers=1, collate_fn=hash)
        assert list(loader) == [hash("word")]
    """
    write(tmp_path / "train.py", script)
    done = safeloader_run(tmp_path, "train.py")
    assert done.returncode == 0, done.stderr


def test_quiet(tmp_path):
    write(tmp_path / "train.py", "import torch; print(*torch.utils.data.DataLoader([1], None))")
    done = safeloader_run(tmp_path, "--quiet", "train.py")
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


@pytest.mark.slow
def test_it_holds_in_spawned_ranks_and_only_the_first_prints(tmp_path):
    write(tmp_path / "rows.py", ROWS)
    source = """
        import torch
        from rows import Loader

        def rank(number):
            loader = Loader(1)
            ((_, hidden),) = {tuple(row) for row in [*loader, *loader]}
            assert hidden

        if __name__ == "__main__":
            torch.multiprocessing.spawn(rank, nprocs=2)
    """
    write(tmp_path / "train.py", source)
    done = safeloader_run(tmp_path, "train.py")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("safeloader: train.py:5") == done.stderr.count("bottleneck") == 1
    assert "in 1 rank besides rank 0" in done.stderr and "No loader" not in done.stderr


def test_loaders_from_one_function_or_one_loop_have_their_own_entries(tmp_path):
    source = """
        from torch.utils.data import DataLoader

        def make(count, size=2):
            return DataLoader(range(count), size)

        train = make(4)
        validation = make(4)
        splits = [DataLoader(range(count), 2) for count in (6, 8)]
        for loader in 2 * [train, validation, *splits, make(5, None)]:
            list(loader)
    """
    write(tmp_path / "train.py", source)
    entries = safeloader_run(tmp_path, "train.py").stderr.split("safeloader: ")[1:]
    places = [entry.partition(": torch's")[0] for entry in entries]
    assert places[:2] == [f"train.py:4, called from train.py:{line}" for line in (6, 7)]
    assert places[2:4] == ["train.py:8"] * 2 and "the longest of 2 epochs\n" in entries[0]
    assert "3 batches, 6 samples" in entries[2] and "4 batches, 8 samples" in entries[3]
    assert "5 batches in " in entries[4], "with batch_size=None, an item may be a whole batch"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_children_that_end_without_a_summary_are_spoken_for(tmp_path):
    source = """
        import multiprocessing, os
        from torch.utils.data import DataLoader

        def trial(count):
            return sum(1 for _ in DataLoader(range(count), num_workers=0))

        def crash():
            for _ in DataLoader(range(5)):
                os._exit(1)

        context = multiprocessing.get_context("fork")
        with context.Pool(1) as pool:  # which kills its worker
            pool.map(trial, [3])
        for child in context.Process(target=crash), context.Process(target=trial, args=[7]):
            child.start()
            child.join()
    """
    write(tmp_path / "train.py", source)
    (temporary := tmp_path / "temporary").mkdir()
    said = safeloader_run(tmp_path, "train.py", env={"TMPDIR": str(temporary)}).stderr
    assert said.count("3 batches") == said.count("7 batches") == 1, said
    assert said.count("without a summary") == 1 and "train.py:8: This loader" in said
    assert "No loader" not in said and not [*temporary.glob("safeloader*")]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import sys; sys.modules['ray'] = sys", "worker_process_setup_hook"),
        ("import torch; torch.utils.data.DataLoader([1])", "If it iterated a DataLoader"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-m', 'this'])", "in train.py"),
        ("raise ValueError('the news')", None),
    ],
)
def test_it_says_once_that_no_loader_ran_unless_the_script_has_failed(tmp_path, source, words):
    write(tmp_path / "train.py", source)
    said = safeloader_run(tmp_path, "train.py").stderr
    assert said.count("No loader ran on safeloader") == bool(words) and (words or "news") in said


@pytest.mark.skipif(sys.platform == "win32", reason="it has no sh")
def test_a_job_script_is_told_of_its_programs_but_not_of_its_tools(tmp_path):
    write(tmp_path / "driver.py", "")
    write(tmp_path / "train.py", "import torch; list(torch.utils.data.DataLoader([1]))")
    lines = [f'"{sys.executable}" {words}' for words in ("-c 1", "driver.py", "train.py")]
    write(tmp_path / "job.sh", "\n".join(["#!/bin/sh", *lines])).chmod(0o755)
    said = safeloader_run(tmp_path, "./job.sh").stderr
    assert said.count("No loader ran") == 1 and "in driver.py" in said and "1 batch" in said
    assert safeloader_run(tmp_path, "--quiet", sys.executable, "driver.py").stderr == ""
