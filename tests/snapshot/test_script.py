"""When workers import the main script, and what its top level may do."""

import ast

import pytest
from programs import run_script, write

from safeloader._snapshot.program.hazards import find_hazard, guarded_lines


@pytest.mark.parametrize(
    ("source", "action"),
    [
        ("from getpass import getpass as ask; ask()", "waits for input"),
        ("def start(): mlflow.start_run()\nstart()", "starts a tracker"),
        ("class Run:\n def __init__(self): wandb.init()\nRun()", "starts a tracker"),
        ("import torch.distributed as d; d.init_process_group()", "starts a process group"),
        ("import multiprocessing as mp; shared = mp.Manager().dict()", "starts processes"),
        ("model = Net().cuda()", "uses CUDA"),
        ("model = Net().to(device)", "uses CUDA"),
        ("mean = torch.zeros(3, device=f'cuda:{rank}')", "uses CUDA"),
        ("if __name__ == '__main__': pass\nelse: input()", "waits for input"),
        ("shutil.rmtree('out'); log = open('log', 'w'); os.system('make')", None),
        ("def start(): wandb.init()", None),
        ("if __name__ == '__main__': wandb.init()", None),
        ("if __name__ == '__main__':\n if input('Go?'): pass", None),
        ("def main(): Net().cuda()\nif __name__ == '__main__':\n if main(): pass", None),
        ("has_gpu = torch.cuda.is_available(); model.to('cpu')", None),
    ],
)
def test_hazards(source, action):
    hazard = find_hazard(ast.parse(source), {"device": "cuda:0"})
    assert (hazard and hazard.action) == action


@pytest.mark.parametrize(
    ("test", "lines"),
    [
        ("__name__ == '__main__'", {2}),
        ("'__main__' == __name__ and ready", {2}),
        ("__name__ != '__main__'", {4}),
        ("__name__ in ('__main__', '__mp_main__')", set()),
        ("__name__ == '__main__' or ready", set()),
    ],
)
def test_guards(test, lines):
    assert guarded_lines(ast.parse(f"if {test}:\n a()\nelse:\n b()")) == lines


@pytest.mark.slow
def test_import_script_decides_by_hand(tmp_path):
    run_script(
        tmp_path,
        """
        import getpass, os, sys, warnings
        import safeloader

        vars(sys)["has_run"] = True
        if "PASSWORD_NEEDED" in os.environ:
            getpass.getpass()

        class Numbers:
            def __len__(self): return 2
            def __getitem__(self, index): return index * GAIN, "has_run" in vars(sys)

        def imports_script(**options):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                loader = safeloader.DataLoader(data, None, num_workers=1, **options)
                (first, imported), (second, _) = loader
                assert (first, second) == (0, 3)
            return imported, [str(each.message) for each in caught]

        if __name__ == "__main__":
            GAIN, data = 3, Numbers()
            del vars(sys)["has_run"]
            imported, (warning,) = imports_script()
            assert not imported and "train.py:6 waits for input" in warning, warning
            assert imports_script(import_script=False) == (False, [])
            assert imports_script(import_script=True) == (True, [])
            print("OK")
        """,
    )


@pytest.mark.slow
def test_top_level_that_was_written_for_one_run(tmp_path):
    write(tmp_path / "data" / "names", "ada")
    done = run_script(
        tmp_path,
        """
        import logging, multiprocessing, os, warnings
        import safeloader

        multiprocessing.set_start_method("spawn")
        os.chdir("data")
        NAME = open("names").read()
        logging.warning("logged on import")
        warnings.warn("warned on import")

        class Names:
            def __len__(self): return 1
            def __getitem__(self, index): return NAME, os.getcwd()

        if __name__ == "__main__":
            assert list(safeloader.DataLoader(Names(), None, num_workers=1)) == [[*Names()[0]]]
            print("OK")
        """,
    )
    assert done.stderr.count(":logged on import") == done.stderr.count(": warned on import") == 1


@pytest.mark.slow
def test_a_trainer_that_was_itself_spawned(tmp_path):
    run_script(
        tmp_path,
        """
        import os, threading
        import safeloader, torch.multiprocessing

        GAIN, LOCK = 1, threading.Lock()

        class Numbers:
            def __len__(self): return 1
            def __getitem__(self, index):
                with LOCK:
                    return GAIN, hash("word")

        def train(rank):
            global GAIN
            loader = safeloader.DataLoader(Numbers(), None, num_workers=1, reuse_workers=False)
            samples = []
            for GAIN in (2, 3):
                os.environ["PYTHONHASHSEED"] = str(GAIN)
                samples += loader
            assert samples == [[2, samples[0][1]], [3, samples[0][1]]], samples

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train)
            print("OK")
        """,
    )


@pytest.mark.slow
def test_absl_flags(tmp_path):
    pytest.importorskip("absl")
    run_script(
        tmp_path,
        """
        import safeloader
        from absl import flags

        GAIN = flags.DEFINE_integer("gain", 1, "")

        class Numbers:
            def __len__(self): return 1
            def __getitem__(self, index): return GAIN.value, flags.FLAGS.gain

        if __name__ == "__main__":
            flags.FLAGS(["train.py", "--gain=5"])
            assert list(safeloader.DataLoader(Numbers(), None, num_workers=1)) == [[5, 5]]
            print("OK")
        """,
    )
