"""A notebook session in a real kernel."""

import json
import sys
import textwrap

import pytest
from programs import write

pytest.importorskip("ipykernel")
jupyter_client = pytest.importorskip("jupyter_client")


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def run(self, cell, interrupt_at=None):
        """What the cell printed, and the name of the error that ended it."""
        printed, errors = [], []

        def hear(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                printed.append(content["text"])
                if interrupt_at and interrupt_at in content["text"]:
                    self.manager.interrupt_kernel()
            elif message["msg_type"] == "error":
                errors.append(content["ename"])
                if not interrupt_at:
                    printed.append(content["evalue"])

        self.client.execute_interactive(
            textwrap.dedent(cell), output_hook=hear, timeout=200, stop_on_error=False
        )
        return " ".join(["".join(printed).strip(), *errors]).strip()


@pytest.fixture
def notebook(tmp_path):
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    write(tmp_path / "kernels" / "own" / "kernel.json", json.dumps({"argv": argv}))
    specs = jupyter_client.kernelspec.KernelSpecManager(kernel_dirs=[str(tmp_path / "kernels")])
    manager = jupyter_client.KernelManager(kernel_name="own", kernel_spec_manager=specs)
    manager.start_kernel(cwd=tmp_path)
    try:
        notebook = Notebook(manager)
        yield notebook
        notebook.client.stop_channels()
    finally:
        manager.shutdown_kernel()


def test_redefine_reload_and_interrupt(notebook, tmp_path):
    write(tmp_path / "offsets.py", "def offset():\n    return 100\n")
    epoch = "print([batch.tolist() for batch in loader])"
    notebook.run("import calendar, importlib, time, offsets, safeloader")
    notebook.run("calendar.MONDAY = 1000")
    notebook.run("""
        PAUSE = 0

        def helper(index):
            return index

        class Numbers:
            def __len__(self):
                return 4

            def __getitem__(self, index):
                time.sleep(PAUSE * (index > 1))
                return helper(index) + offsets.offset() + calendar.MONDAY

        loader = safeloader.DataLoader(Numbers(), batch_size=2, num_workers=1)
    """)
    assert notebook.run(epoch) == "[[1100, 1101], [1102, 1103]]"

    notebook.run("def helper(index):\n    return -index")
    assert notebook.run(epoch) == "[[1100, 1099], [1098, 1097]]"

    write(tmp_path / "offsets.py", "def offset():\n    return 2 * 100\n")
    printed = notebook.run(epoch)
    assert "offsets.py has changed" in printed and "[[1100, 1099], [1098, 1097]]" in printed
    notebook.run("importlib.reload(offsets)")
    assert notebook.run(epoch) == "[[1200, 1199], [1198, 1197]]"

    stuck = "PAUSE = 600\nfor batch in loader:\n    print('waiting', flush=True)"
    assert notebook.run(stuck, interrupt_at="waiting") == "waiting KeyboardInterrupt"
    assert notebook.run("PAUSE = 0\n" + epoch) == "[[1200, 1199], [1198, 1197]]"
